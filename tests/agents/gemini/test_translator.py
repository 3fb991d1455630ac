"""What the real program does only slowly, or only with Google's models. The messages have its shapes."""

import json

import pytest

from sandlot import v1 as pb
from sandlot_server.agents.contract import Setup
from sandlot_server.agents.gemini import ADAPTER
from tests.agents.acp.driver import Driver

THOUGHT = "agent_thought_chunk"


@pytest.fixture
def agent():
    return Driver(ADAPTER).in_turn()


def provider_says(words):
    return json.dumps({"error": {"code": 500, "message": words}})


def test_a_retry_is_a_notice_and_not_a_thought(agent):
    agent.chunk("**Look**\nfirst", THOUGHT)
    agent.chunk("**Fix**\nthen", THOUGHT)
    agent.chunk(f"[Retry 1/3] {provider_says('Busy')}. Retrying in 4s...", THOUGHT)
    assert [item.reasoning.text for item in agent.items.values()] == ["**Look**\nfirst\n\n**Fix**\nthen"]
    assert agent.all("notice") == [(pb.Notice.RETRY, "[Retry 1/3] Busy. Retrying in 4s...")]


@pytest.mark.parametrize(
    ("status", "words", "kind"),
    [(500, "Busy", "PROVIDER"), (400, "API key not valid. Please pass a valid API key.", "AUTH")],
)
def test_a_failure_has_the_providers_words(agent, status, words, kind):
    agent.reply(error={"code": status, "message": provider_says(provider_says(words))})
    [(_, error, _)] = agent.all("finish")
    assert (pb.TurnError.Kind.Name(error.kind), error.message) == (kind, words)


@pytest.mark.parametrize("recovers", [True, False])
def test_replies_that_all_broke_off_fail_the_turn(agent, recovers):
    agent.chunk("[Retry 2/3] NO_FINISH_REASON. Retrying in 2s...", THOUGHT)
    agent.chunk("Half an")
    if recovers:
        agent.update("usage_update", used=120)
    agent.reply({"stopReason": "end_turn"})
    [(stop_reason, error, _)] = agent.all("finish")
    assert stop_reason == (pb.Turn.COMPLETED if recovers else pb.Turn.FAILED)
    assert recovers or (error.retryable and error.message.endswith("NO_FINISH_REASON"))


def test_thinking_counts_as_output_of_the_model_that_did_the_work(agent):
    models = [{"model": name, "token_count": {"input_tokens": n}} for name, n in [("lite", 1), ("pro", 99)]]
    usage = {"inputTokens": 100, "outputTokens": 15, "thoughtTokens": 5, "totalTokens": 115}
    agent.reply({"usage": usage, "_meta": {"quota": {"model_usage": models}}})
    [(total, model)] = agent.all("settle_usage")
    assert (total.input_tokens, total.output_tokens, model) == (100, 20, "pro")


@pytest.mark.parametrize(
    ("result", "output", "code"),
    [
        ("(empty)\nBackground PIDs: 5, 6", "", 0),
        ("a\nb\nExit Code: 3", "a\nb", 3),
        ("a\nSignal: 9", "a", 137),
    ],
)
def test_how_a_command_ended(agent, result, output, code):
    content = [{"content": {"text": f"Output: {result}\nProcess Group PGID: 4"}}]
    agent.update(
        "tool_call", toolCallId="c", kind="execute", title="`x`", status="completed", content=content
    )
    [item] = agent.items.values()
    assert (item.tool_call.output, item.tool_call.command) == (output, pb.Command(line="`x`", exit_code=code))


def test_a_cancelled_turn_settles_the_tokens_it_used(agent):
    agent.update("usage_update", used=120)
    agent.update("usage_update", used=130)
    agent.reply({"stopReason": "cancelled"})
    assert [usage for usage, _ in agent.all("settle_usage")] == [pb.Usage(input_tokens=250)]


def test_no_comma_in_the_data_folder_gets_into_its_list_of_folders():
    argv = ADAPTER.launch(Setup(pb.Session(cwd="/ws"), ["gemini"], "/data, old/home", None)).argv
    [folders] = [word for word in argv if word.startswith("--include-directories")]
    assert "," not in folders
