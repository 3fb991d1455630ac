"""Orders of events that the real program produces only by chance, in the shapes that it prints."""

from unittest.mock import create_autospec

import pytest

from sandlot import v1 as pb
from sandlot_server.agents.claude.launch import launch
from sandlot_server.agents.claude.translator import ClaudeTranslator
from sandlot_server.agents.contract import Output, Prompt, Setup
from sandlot_server.config import AgentConfig


class Claude:
    def __init__(self):
        self.out = create_autospec(Output, instance=True)
        self.translator = ClaudeTranslator(Setup(pb.Session(cwd="/ws"), ["claude"], "/home", None), self.out)
        self.translator.start()
        self.acknowledge()

    @property
    def sent(self):
        return self.out.send.call_args.args[0]

    def says(self, type, **fields):
        self.translator.receive({"type": type, **fields})

    def acknowledge(self):
        self.says("control_response", response={"subtype": "success", "request_id": self.sent["request_id"]})

    def prompt(self, *, taken_up=True, steering=False):
        (self.translator.steer if steering else self.translator.prompt)(Prompt("go"))
        prompt_id = self.sent["uuid"]
        self.moves(prompt_id, "queued")
        if taken_up:
            self.moves(prompt_id, "started")
        return prompt_id

    def moves(self, prompt_id, state):
        self.says("command_lifecycle", command_uuid=prompt_id, state=state)

    def result(self, **fields):
        self.says("result", **{"subtype": "success", "terminal_reason": "completed", **fields})

    def asks(self, name, arguments, **fields):
        request = {"subtype": "can_use_tool", "tool_name": name, "input": arguments, "tool_use_id": "child"}
        self.says("control_request", request_id="request", request=request | fields)

    def starts_background_agent(self):
        block = {"type": "tool_use", "id": "agent", "name": "Agent", "input": {}}
        self.says("assistant", message={"content": [block]})
        self.says("system", subtype="task_started", task_id="task", tool_use_id="agent", is_backgrounded=True)
        self.says("user", message={"content": [{"type": "tool_result", "tool_use_id": "agent"}]})


@pytest.fixture
def claude():
    return Claude()


def test_a_turn_that_it_began_by_itself_does_not_answer_a_prompt(claude):
    prompt_id = claude.prompt(taken_up=False)
    claude.result(origin={"kind": "task-notification"})
    claude.out.finish.assert_not_called()
    claude.moves(prompt_id, "started")
    claude.result()
    claude.out.finish.assert_called_once_with(pb.Turn.COMPLETED, None, [])


def test_steering_that_comes_too_late_to_be_folded_in_keeps_the_turn_open(claude):
    claude.prompt()
    steering_id = claude.prompt(taken_up=False, steering=True)
    claude.result()
    claude.out.finish.assert_not_called()
    claude.moves(steering_id, "started")
    claude.result()
    claude.out.finish.assert_called_once()


def test_a_prompt_cancelled_in_its_queue_ends_with_no_result(claude):
    prompt_id = claude.prompt(taken_up=False)
    claude.translator.interrupt()
    claude.moves(prompt_id, "cancelled")
    claude.acknowledge()
    claude.out.finish.assert_called_once_with(pb.Turn.CANCELLED, None, [])


@pytest.mark.parametrize("release", ["resolve", "withdraw", "interrupt"])
def test_the_turn_waits_for_the_request_of_a_background_agent(claude, release):
    claude.prompt()
    claude.starts_background_agent()
    claude.asks("Bash", {"command": "make"}, agent_id="task")
    claude.result()
    claude.out.finish.assert_not_called()
    if release == "resolve":
        claude.translator.resolve("request", True, "")
    elif release == "withdraw":
        claude.says("control_cancel_request", request_id="request")
    else:
        claude.translator.interrupt()
        claude.acknowledge()
    claude.out.finish.assert_called_once_with(pb.Turn.COMPLETED, None, ["agent", "child"])


@pytest.mark.parametrize(
    ("path", "asks"),
    [("/home/.claude/plans/a.md", False), ("/home/.claude/plans/../settings.json", True), ("a.md", True)],
)
def test_only_the_draft_of_a_plan_is_written_unasked(claude, path, asks):
    claude.asks("Write", {"file_path": path, "content": "x"})
    assert claude.out.ask_permission.called == asks


@pytest.mark.parametrize("request_", [{"subtype": "elicitation"}, {"subtype": "can_use_tool"}])
def test_a_request_that_we_cannot_serve_is_refused_so_that_it_does_not_hang(claude, request_):
    claude.says("control_request", request_id="request", request=request_)
    assert claude.sent["response"]["subtype"] == "error"
    claude.out.unmapped.assert_called_once()


@pytest.mark.parametrize(
    ("result", "stop_reason", "kind"),
    [
        ({"api_error_status": 429}, pb.Turn.FAILED, pb.TurnError.RATE_LIMIT),
        ({"terminal_reason": "prompt_too_long"}, pb.Turn.FAILED, pb.TurnError.CONTEXT_OVERFLOW),
        ({"terminal_reason": "max_turns"}, pb.Turn.LIMIT_REACHED, pb.TurnError.LIMIT),
        ({"terminal_reason": "model_error"}, pb.Turn.FAILED, pb.TurnError.AGENT_ERROR),
        ({"stop_reason": "refusal"}, pb.Turn.REFUSED, None),
    ],
)
def test_failures_are_typed(claude, result, stop_reason, kind):
    claude.prompt()
    claude.result(**{"is_error": True, "terminal_reason": "api_error", "result": "why"} | result)
    reason, error, _ = claude.out.finish.call_args.args
    assert (reason, error and (error.kind, error.message)) == (stop_reason, kind and (kind, "why"))


def test_the_config_file_can_set_its_retries():
    config = AgentConfig(env={"CLAUDE_CODE_MAX_RETRIES": "9"})
    setup = Setup(pb.Session(cwd="/ws"), ["claude"], "/home", None, config=config)
    assert launch(setup).env["CLAUDE_CODE_MAX_RETRIES"] == "9"
