import pytest

from sandlot import v1 as pb
from sandlot_server.agents.contract import Prompt
from tests.agents.acp.driver import Driver, scripted


@pytest.fixture
def agent():
    return Driver().in_turn()


def test_a_whole_turn(tmp_path):
    (tmp_path / "a.txt").write_text("old\n")
    with scripted(tmp_path) as agent:
        _, key, _, preview = agent.run("THINK hm\nFLOOD 3 4\nTODO\nRUN echo no; exit 3\nWRITE a.txt new")
        agent.translator.resolve(key, True, "")
        assert agent.until("finish")[1] == pb.Turn.COMPLETED
    thought, message, plan, command, edit, _ = agent.items.values()
    assert (thought.reasoning.text, message.agent_message.text) == ("hm", "0 xx1 xx2 xx")
    assert [step.status for step in plan.plan.steps] == [pb.Plan.Step.COMPLETED, pb.Plan.Step.IN_PROGRESS]
    assert (command.status, command.tool_call.output) == (pb.Item.FAILED, "no\n")
    assert command.tool_call.command == pb.Command(line="echo no; exit 3", exit_code=3)
    assert preview.file_changes[0].diff == "--- a/a.txt\n+++ b/a.txt\n@@ -1 +1 @@\n-old\n+new\n"
    assert (edit.tool_call, edit.tool_call.paths) == (preview, ["a.txt"])
    assert agent.spent == set(agent.items) and not agent.all("unmapped")


def test_a_new_message_id_starts_a_new_message(agent):
    for text, message_id in [("a", "1"), ("b", "1"), ("c", None), ("d", "2")]:
        agent.chunk(text, messageId=message_id)
    assert agent.said() == ["abc", "d"]


def test_text_for_another_session_stays_out(agent):
    agent.chunk("mine")
    agent.chunk("theirs", session="other")
    assert agent.said() == ["mine"] and agent.all("unmapped")


def test_output_that_grows_is_logged_as_deltas(agent):
    agent.update("tool_call", toolCallId="c", kind="execute", title="`make`")
    for output in "a", "ab", "ab":
        agent.update("tool_call_update", toolCallId="c", title=None, content=[{"content": {"text": output}}])
    [item] = agent.items.values()
    assert (item.tool_call.output, item.tool_call.command.line) == ("ab", "make")
    assert len(agent.all("put_item")) == 1


@pytest.mark.parametrize(
    ("command", "line"), [(["/bin/bash", "-lc", "ls | wc"], "ls | wc"), (["rm", "a b"], "rm 'a b'")]
)
def test_a_command_given_as_words(agent, command, line):
    agent.update("tool_call", toolCallId="c", kind="execute", rawInput={"command": command})
    assert agent.of_kind("tool_call")[0].tool_call.command.line == line


def test_tool_call_ids_out_of_order_and_reused(agent):
    agent.update("tool_call_update", toolCallId="c", status="completed", title="never started")
    agent.update("tool_call_update", toolCallId="c", status="failed")
    agent.update("tool_call", toolCallId="c", title="never ended")
    agent.reply({"stopReason": "end_turn"})
    assert [(item.tool_call.title, item.status) for item in agent.items.values()] == [
        ("never started", pb.Item.COMPLETED),
        ("never ended", pb.Item.CANCELLED),
    ]
    assert len(agent.all("unmapped")) == 1


def test_sub_agents_nest_and_can_outlive_the_turn(tmp_path):
    with scripted(tmp_path) as agent:
        agent.run("BACKGROUND AGENT PERMIT touch a")
        while not (agent.all("finish") and agent.all("ask_permission")):
            agent.until("finish", "ask_permission")
        child, grandchild, command = agent.items.values()
        assert child.id in agent.all("finish")[0][2]
        agent.translator.resolve(agent.all("ask_permission")[0][0], True, "")
        while agent.items[command.id].status != pb.Item.COMPLETED:
            agent.until("put_item")
    assert (grandchild.parent_item_id, command.parent_item_id) == (child.id, grandchild.id)
    assert (tmp_path / "a").exists()


@pytest.mark.parametrize(
    "usage",
    [
        {"inputTokens": 100, "outputTokens": 20, "totalTokens": 120},
        {"inputTokens": 60, "outputTokens": 20, "totalTokens": 120},
        {"inputTokens": 100, "outputTokens": 15, "totalTokens": 120},
        {"inputTokens": 60, "outputTokens": 15, "totalTokens": 120},
        {"inputTokens": 60, "outputTokens": 15},
    ],
)
def test_tokens_mean_the_same_however_the_agent_counts(agent, usage):
    agent.reply({"usage": usage | {"cachedReadTokens": 40, "thoughtTokens": 5}})
    assert agent.all("settle_usage")[0][0] == pb.Usage(
        input_tokens=100, cached_input_tokens=40, output_tokens=20
    )


def test_cost_counts_in_a_failed_turn_and_only_in_dollars(agent):
    for amount, currency in (0.25, "USD"), (0.75, "USD"), (9, "credits"):
        agent.update("usage_update", cost={"amount": amount, "currency": currency})
    agent.reply(error={"code": 500})
    assert [usage.cost_usd for usage, _ in agent.all("add_usage")] == [0.25, 0.5]
    assert agent.all("settle_usage")[0][0] == pb.Usage(cost_usd=0.75)


@pytest.mark.parametrize(
    ("error", "kind", "words"),
    [
        ({"code": -32000, "message": "Log in"}, "AUTH", "Log in"),
        ({"code": 429, "message": "Slow down"}, "RATE_LIMIT", "Slow down"),
        ({"code": -32603, "message": "Internal error: API Error: 401 bad key"}, "AUTH", "bad key"),
        ({"message": "Internal error", "data": {"status": 503, "details": "busy"}}, "PROVIDER", "busy"),
        ({"code": -32603, "data": "prompt is too long"}, "CONTEXT_OVERFLOW", "too long"),
        ({"code": -32603, "message": "line 401 is wrong"}, "AGENT_ERROR", "line 401"),
        ("just text", "AGENT_ERROR", "just text"),
    ],
)
def test_failures_are_typed(agent, error, kind, words):
    agent.reply(error=error)
    [(reason, failure, _)] = agent.all("finish")
    assert (reason, pb.TurnError.Kind.Name(failure.kind)) == (pb.Turn.FAILED, kind)
    assert words in failure.message


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        (None, "COMPLETED"),
        ({"stopReason": "refusal"}, "REFUSED"),
        ({"stopReason": "max_tokens"}, "LIMIT_REACHED"),
        ({"stopReason": "error"}, "FAILED"),
    ],
)
def test_stop_reasons(agent, result, reason):
    agent.reply(result)
    assert pb.Turn.StopReason.Name(agent.all("finish")[0][0]) == reason


def test_a_leading_slash_is_not_a_command(agent):
    agent.reply({})
    agent.translator.prompt(Prompt(" /logout"))
    assert agent.sent[-1]["params"]["prompt"] == [{"type": "text", "text": "\u200b /logout"}]
