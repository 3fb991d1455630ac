"""Races and odd orders that the real program produces only by chance, in the shapes that it prints."""

import tomllib
from unittest.mock import create_autospec

import pytest

from sandlot import v1 as pb
from sandlot_server.agents.codex import ADAPTER
from sandlot_server.agents.codex.failures import ending_of
from sandlot_server.agents.codex.items import command_line, tool_call
from sandlot_server.agents.contract import Output, Prompt, Setup
from sandlot_server.models.endpoint import Endpoint


class Codex:
    def __init__(self):
        self.out = create_autospec(Output, instance=True)
        self.translator = ADAPTER.translator(Setup(pb.Session(cwd="/ws"), ["codex"], "/home", None), self.out)
        self.translator.start()
        self.replies("initialize", result={})
        self.replies("thread/start", result={"thread": {"id": "root"}, "model": "m"})

    def sent(self, method):
        return [call.args[0] for call in self.out.send.call_args_list if call.args[0].get("method") == method]

    def replies(self, method, **reply):
        self.translator.receive({"id": self.sent(method)[-1]["id"], **reply})

    def says(self, method, thread="root", **params):
        self.translator.receive({"method": method, "params": {"threadId": thread, **params}})

    def asks(self, request_id, method, **params):
        self.translator.receive(
            {"id": request_id, "method": method, "params": {"threadId": "root", **params}}
        )

    def begins(self, turn="t1", thread="root"):
        self.says("turn/started", thread, turn={"id": turn})

    def ends(self, status="completed", thread="root"):
        self.says("turn/completed", thread, turn={"status": status})

    def prompt(self, turn="t1"):
        self.translator.prompt(Prompt("go"))
        self.begins(turn)

    def runs(self, item_id):
        self.says("item/started", item={"type": "commandExecution", "id": item_id, "command": "sleep 9"})

    def spawns(self, child):
        item = {"type": "subAgentActivity", "id": "spawn", "kind": "started", "model": None}
        self.says("item/completed", item=item | {"agentThreadId": child, "agentPath": "/root/kid"})

    def counts(self, calls, turn):
        last = {"inputTokens": 100, "cachedInputTokens": 40, "outputTokens": 20}
        usage = {"last": last, "total": {name: calls * count for name, count in last.items()}}
        self.says("thread/tokenUsage/updated", turnId=turn, tokenUsage=usage)


@pytest.fixture
def codex():
    codex = Codex()
    yield codex
    codex.out.unmapped.assert_not_called()


@pytest.mark.parametrize("refused_first", [True, False])
def test_steering_that_misses_the_turn_starts_another(codex, refused_first):
    codex.prompt()
    codex.translator.steer(Prompt("also"))
    steps = [codex.ends, lambda: codex.replies("turn/steer", error={"message": "no active turn"})]
    for step in reversed(steps) if refused_first else steps:
        step()
    assert len(codex.sent("turn/steer")) == 1
    assert codex.sent("turn/start")[1]["params"]["input"] == [{"type": "text", "text": "also"}]
    codex.out.finish.assert_not_called()
    codex.begins("t2")
    codex.ends()
    codex.out.finish.assert_called_once_with(pb.Turn.COMPLETED, None, detached=[])


def test_an_interrupt_waits_for_the_turns_id_and_drops_unsent_steering(codex):
    codex.translator.prompt(Prompt("go"))
    codex.translator.steer(Prompt("also"))
    codex.translator.interrupt()
    codex.begins()
    assert codex.sent("turn/interrupt")[0]["params"] == {"threadId": "root", "turnId": "t1"}
    codex.ends("interrupted")
    codex.prompt("t2")
    assert codex.sent("turn/start")[1]["params"]["input"] == [{"type": "text", "text": "go"}]
    assert not codex.sent("turn/steer")


def test_an_interrupt_kills_only_the_commands_of_its_own_turn(codex):
    codex.prompt()
    codex.runs("server")
    codex.ends()
    detached = codex.out.finish.call_args.kwargs["detached"]
    codex.prompt("t2")
    codex.runs("build")
    codex.translator.interrupt()
    codex.ends("interrupted")
    terminals = [{"itemId": "server", "processId": "1"}, {"itemId": "build", "processId": "2"}]
    codex.replies("thread/backgroundTerminals/list", result={"data": terminals})
    assert [it["params"]["processId"] for it in codex.sent("thread/backgroundTerminals/terminate")] == ["2"]
    assert codex.out.finish.call_count == 1

    codex.says("item/completed", item={"type": "commandExecution", "id": "build", "command": "sleep 9"})
    codex.replies("thread/backgroundTerminals/terminate", result={})
    codex.out.finish.assert_called_with(pb.Turn.CANCELLED, None, detached=detached)
    assert len(detached) == 1
    codex.out.complete_item.assert_not_called()


def test_an_interrupt_reaches_a_sub_agent_that_has_not_begun(codex):
    codex.prompt()
    codex.spawns("child")
    codex.translator.interrupt()
    codex.ends("interrupted")
    codex.out.finish.assert_not_called()
    codex.begins("c1", "child")
    assert codex.sent("turn/interrupt")[-1]["params"] == {"threadId": "child", "turnId": "c1"}
    codex.ends("interrupted", "child")
    assert codex.out.complete_item.call_args.args[1].status == pb.Item.CANCELLED
    codex.out.finish.assert_called_once_with(pb.Turn.CANCELLED, None, detached=[])


def test_a_sub_agent_that_ends_before_it_is_announced_leaves_nothing_open(codex):
    codex.prompt()
    codex.begins("c1", "child")
    codex.ends(thread="child")
    codex.spawns("child")
    codex.ends()
    codex.out.finish.assert_called_once_with(pb.Turn.COMPLETED, None, detached=[])


def test_repeated_usage_counts_once(codex):
    codex.counts(5, "before the restart")
    codex.prompt()
    codex.counts(6, "t1")
    codex.counts(6, "t1")
    used = pb.Usage(input_tokens=100, cached_input_tokens=40, output_tokens=20)
    codex.out.add_usage.assert_called_once_with(used, "m")


def test_a_message_that_is_cut_short_ends_before_the_next(codex):
    codex.prompt()
    for item_id in ("cut", "retried"):
        codex.says("item/started", item={"type": "agentMessage", "id": item_id})
    first = codex.out.put_item.call_args_list[0].args[0]
    codex.out.complete_item.assert_called_once_with(first, None, "")


def test_parallel_mcp_calls_each_get_their_own_request(codex):
    codex.prompt()
    for item_id, path in (("a", "x"), ("b", "x"), ("c", "y")):
        item = {"type": "mcpToolCall", "id": item_id, "server": "s", "tool": "t", "arguments": {"path": path}}
        codex.says("item/started", item=item)
    for request_id, path in enumerate("yxx"):
        meta = {"codex_approval_kind": "mcp_tool_call", "tool_name": "t", "tool_params": {"path": path}}
        codex.asks(request_id, "mcpServer/elicitation/request", serverName="s", _meta=meta)
    a, b, c = (call.args[0] for call in codex.out.put_item.call_args_list)
    assert [call.args[1] for call in codex.out.ask_permission.call_args_list] == [c, a, b]


@pytest.mark.parametrize(
    "arguments", [{}, {"questions": []}, {"questions": ["?"]}, {"questions": [{"question": 1}]}, "?"]
)
def test_a_malformed_question_goes_back_to_the_model(codex, arguments):
    codex.asks(7, "item/tool/call", tool="ask_user", callId="a", arguments=arguments)
    assert codex.out.send.call_args.args[0]["result"]["success"] is False
    codex.out.ask_question.assert_not_called()


def test_a_request_about_an_unknown_call_is_denied():
    codex = Codex()
    codex.asks(7, "item/fileChange/requestApproval", itemId="unknown")
    assert codex.out.send.call_args.args[0]["result"] == {"decision": "decline"}
    codex.out.unmapped.assert_called_once()


@pytest.mark.parametrize(
    ("command", "line"),
    [
        ("""/bin/bash -c "echo 'a b'" """, "echo 'a b'"),
        ("/ws/bash -c 'git status'", "/ws/bash -c 'git status'"),
    ],
)
def test_only_a_system_shell_is_left_out_of_a_command_line(command, line):
    assert command_line(command) == line


def test_a_move_names_both_paths():
    hunk = "@@ -1 +1 @@\n-one\n+two\n"
    kind = {"type": "update", "move_path": "/etc/b"}
    change = {"path": "/ws/a", "kind": kind, "diff": f"{hunk}\n\nMoved to: /etc/b"}
    call = tool_call({"type": "fileChange", "changes": [change]}, "/ws")
    assert call.paths == ["a", "/etc/b"]
    assert call.file_changes[0].diff.endswith(hunk)


@pytest.mark.parametrize(
    ("info", "message", "kind", "retryable"),
    [
        ("contextWindowExceeded", "Out of room", pb.TurnError.CONTEXT_OVERFLOW, False),
        ("projectSpendLimitExceeded", "Spent", pb.TurnError.RATE_LIMIT, False),
        ({"httpConnectionFailed": {"httpStatusCode": None}}, "Refused", pb.TurnError.PROVIDER, True),
        ("other", "stream disconnected before completion", pb.TurnError.PROVIDER, True),
        ("other", "Unknown parameter", pb.TurnError.PROVIDER, False),
    ],
)
def test_failures_have_their_kind(info, message, kind, retryable):
    ending = ending_of({"status": "failed", "error": {"message": message, "codexErrorInfo": info}})
    assert ending == (pb.Turn.FAILED, pb.TurnError(kind=kind, message=message, retryable=retryable))


@pytest.mark.parametrize(
    ("reason", "stop_reason"),
    [("max_output_tokens", pb.Turn.LIMIT_REACHED), ("content_filter", pb.Turn.REFUSED)],
)
def test_a_reply_that_was_stopped_is_no_failure_of_the_provider(reason, stop_reason):
    error = {"message": f"Incomplete response returned, reason: {reason}", "codexErrorInfo": "other"}
    assert ending_of({"status": "failed", "error": error})[0] == stop_reason


def test_the_config_file_holds_any_endpoint_name_and_no_key():
    endpoint = Endpoint('a"\\\n\x7f😀', "openai-responses", "http://127.0.0.1:1/v1", "sk-secret")
    config = ADAPTER.launch(Setup(pb.Session(cwd="/ws"), ["codex"], "/home", endpoint)).files[
        ".codex/config.toml"
    ]
    assert tomllib.loads(config)["model_providers"]["sandlot"]["name"] == endpoint.name
    assert "sk-secret" not in config
