"""Races and odd orders that the real program produces only by chance, in the shapes that it prints."""

from unittest.mock import create_autospec

import pytest

from sandlot import v1 as pb
from sandlot_server.agents.contract import Output, Prompt, Setup
from sandlot_server.agents.pi import ADAPTER


class Pi:
    def __init__(self):
        self.out = create_autospec(Output, instance=True)
        self.translator = ADAPTER.translator(Setup(pb.Session(cwd="/ws"), ["pi"], "/home", None), self.out)
        self.translator.start()
        self.accepts("set_thinking_level")
        self.accepts("get_state", sessionFile="/home/s.jsonl")

    def sent(self, kind):
        return [call.args[0] for call in self.out.send.call_args_list if call.args[0]["type"] == kind]

    def says(self, kind, **fields):
        self.translator.receive({"type": kind, **fields})

    def accepts(self, kind, **data):
        self.says("response", id=self.sent(kind)[-1]["id"], success=True, data=data)

    def rejects(self, kind, error):
        self.says("response", id=self.sent(kind)[-1]["id"], success=False, error=error)

    def begins(self):
        self.accepts("prompt", disposition="started")
        self.says("agent_start")

    def prompt(self):
        self.translator.prompt(Prompt("go"))
        self.begins()

    def writes(self, text):
        self.says(
            "message_update", assistantMessageEvent={"type": "text_delta", "contentIndex": 0, "delta": text}
        )

    def replied(self, stop_reason, **fields):
        usage = {"input": 10, "cacheRead": 20, "cacheWrite": 30, "output": 5, "cost": {"total": 0}}
        reply = {"role": "assistant", "model": "m", "usage": usage, "stopReason": stop_reason}
        self.says("message_end", message=reply | fields)


@pytest.fixture
def pi():
    pi = Pi()
    yield pi
    pi.out.unmapped.assert_not_called()


def test_steering_that_misses_the_run_is_waited_for(pi):
    pi.prompt()
    pi.translator.steer(Prompt("also"))
    pi.says("agent_settled")
    pi.begins()
    pi.out.finish.assert_not_called()
    pi.says("agent_settled")
    pi.out.finish.assert_called_once_with(pb.Turn.COMPLETED, None)


def test_steering_during_a_compaction_is_sent_again_after_it(pi):
    pi.prompt()
    pi.says("compaction_start")
    pi.translator.steer(Prompt("also"))
    pi.rejects("prompt", "Cannot submit a prompt while compaction is in progress.")
    assert [command["message"] for command in pi.sent("prompt")] == ["go", "also"]
    pi.says("compaction_end", result={"tokensBefore": 900, "estimatedTokensAfter": 100})
    assert [command["message"] for command in pi.sent("prompt")] == ["go", "also", "also"]
    assert pi.out.complete_item.call_args.args[1].compaction == pb.Compaction(
        tokens_before=900, tokens_after=100
    )


def test_an_interrupt_is_repeated_once_the_run_has_begun(pi):
    pi.translator.prompt(Prompt("go"))
    pi.translator.interrupt()
    pi.accepts("prompt", disposition="started")
    before = len(pi.sent("abort"))
    pi.says("agent_start")
    assert len(pi.sent("abort")) == before + 1
    pi.says("extension_ui_request", id="late", method="input", title="{}")
    assert pi.sent("extension_ui_response") == [
        {"type": "extension_ui_response", "id": "late", "cancelled": True}
    ]
    pi.says("agent_settled")
    pi.out.finish.assert_called_once_with(pb.Turn.CANCELLED, None)


def test_a_prompt_that_is_turned_down_ends_the_turn(pi):
    pi.translator.prompt(Prompt("go"))
    pi.rejects("prompt", "No API key found for anthropic.")
    stop_reason, error = pi.out.finish.call_args.args
    assert (stop_reason, error.kind) == (pb.Turn.FAILED, pb.TurnError.AUTH)


def test_a_retry_after_half_a_message_is_a_new_message_and_a_success(pi):
    pi.prompt()
    pi.writes("Hal")
    pi.replied("error", errorMessage="terminated")
    pi.writes("Whole")
    pi.replied("stop")
    pi.says("agent_settled")
    assert len({call.args[0] for call in pi.out.complete_item.call_args_list}) == 2
    pi.out.add_usage.assert_called_with(
        pb.Usage(input_tokens=60, cached_input_tokens=20, output_tokens=5), "m"
    )
    pi.out.finish.assert_called_once_with(pb.Turn.COMPLETED, None)


@pytest.mark.parametrize(
    ("message", "kind", "retryable"),
    [
        ('401 {"type":"error"}', pb.TurnError.AUTH, False),
        ('OpenAI API error (429): {"message":"slow down"}', pb.TurnError.RATE_LIMIT, True),
        ('{"error":{"code":403,"message":"no"}}', pb.TurnError.AUTH, False),
        ("connect ECONNREFUSED 127.0.0.1:401", pb.TurnError.PROVIDER, True),
    ],
)
def test_the_status_is_read_from_each_apis_error(pi, message, kind, retryable):
    pi.prompt()
    pi.replied("error", errorMessage=message)
    pi.says("agent_settled")
    error = pb.TurnError(kind=kind, message=message, retryable=retryable)
    pi.out.finish.assert_called_once_with(pb.Turn.FAILED, error)


@pytest.mark.parametrize("reason", ["refusal", "incomplete.content_filter", "content_filter", "SAFETY"])
def test_a_refusal_is_no_failure_to_retry(pi, reason):
    pi.prompt()
    pi.replied("error", errorMessage="No.", rawStopReason=reason)
    pi.says("agent_settled")
    pi.out.finish.assert_called_once_with(pb.Turn.REFUSED, None)


def test_long_output_keeps_streaming_when_only_its_tail_is_shown(pi):
    call = {"toolCallId": "a", "toolName": "bash", "args": {"command": "make"}}
    pi.says("tool_execution_start", **call)
    for tail, details in (("é\n", {}), ("é\nb\n", {}), ("b\nc\n", {"truncation": {"totalBytes": 7}})):
        partial = {"content": [{"type": "text", "text": tail}], "details": details}
        pi.says("tool_execution_update", **call, partialResult=partial)
    assert [call.args[1] for call in pi.out.append.call_args_list] == ["é\n", "b\n", "c\n"]


def test_a_dialog_that_is_not_ours_is_dismissed(pi):
    with pytest.raises(ValueError):
        pi.says("extension_ui_request", id="other", method="select", title="MCP server")
    assert pi.sent("extension_ui_response")[0]["cancelled"]
