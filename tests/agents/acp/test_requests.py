import pytest

from sandlot import v1 as pb
from tests.agents.acp.driver import Driver, scripted

CANCELLED = {"outcome": {"outcome": "cancelled"}}
Answer = pb.Question.Answer


def ask(agent, *options, **params):
    choices = [{"optionId": option_id, "kind": kind} for option_id, kind in options]
    agent.request("session/request_permission", toolCall={"toolCallId": "c"}, options=choices, **params)


def test_only_the_allowed_one_of_two_commands_runs(tmp_path):
    with scripted(tmp_path) as agent:
        _, first, _, call = agent.run("PERMIT touch a ;; touch b")
        _, second, _, _ = agent.until("ask_permission")
        agent.translator.resolve(second, True, "")
        agent.translator.resolve(first, False, "")
        agent.until("finish")
    assert (call.category, call.command.line) == (pb.ToolCall.COMMAND, "touch a")
    assert [(tmp_path / name).exists() for name in "ab"] == [False, True]


@pytest.mark.parametrize(
    ("options", "allowed", "chosen"),
    [
        ([("a", "allow_always"), ("b", "allow_once"), ("c", "allow_once")], True, "b"),
        ([("always-approve", "allow_once"), ("b", "allow_once")], True, "b"),
        ([("a", "allow_always"), ("r", "reject_once")], True, "r"),
        ([("n", "reject_always"), ("r", "reject_once")], False, "r"),
        ([("a", "allow_once"), ("n", "reject_always")], False, None),
    ],
)
def test_options_are_chosen_by_kind_and_never_for_always(options, allowed, chosen):
    agent = Driver().in_turn()
    ask(agent, *options)
    agent.translator.resolve(agent.all("ask_permission")[0][0], allowed, "")
    assert agent.sent[-1]["result"]["outcome"].get("optionId") == chosen
    assert bool(agent.all("notice")) == (allowed and chosen == "r")


def test_a_cancel_answers_open_requests_and_those_that_cross_it():
    agent = Driver().in_turn()
    ask(agent, request_id=1)
    agent.request("elicitation/create", request_id=2)
    agent.translator.interrupt()
    ask(agent, request_id=3)
    assert agent.sent[-4]["method"] == "session/cancel"
    assert [reply["result"] for reply in agent.sent[-3:]] == [CANCELLED, {"action": "cancel"}, CANCELLED]
    agent.reply({"stopReason": "cancelled"})
    ask(agent, request_id=4)
    assert len(agent.all("ask_permission")) == 2


def test_a_request_left_open_by_its_turn_is_answered():
    agent = Driver().in_turn()
    ask(agent)
    agent.reply({"stopReason": "end_turn"})
    assert agent.sent[-1] == {"jsonrpc": "2.0", "id": 7, "result": CANCELLED}


def test_the_agent_can_withdraw_a_request():
    agent = Driver().in_turn()
    ask(agent, request_id=0)
    agent.translator.receive({"method": "$/cancel_request", "params": {"requestId": 0}})
    assert agent.all("withdraw") == [agent.all("ask_permission")[0][:1]]


def test_an_unknown_request_is_refused():
    agent = Driver().in_turn()
    agent.request("fs/read_text_file", path="notes.txt")
    assert agent.sent[-1]["error"]["code"] == -32601 and agent.all("unmapped")


@pytest.mark.parametrize(
    ("style", "answers", "said"),
    [
        ("", [Answer(choices=["blue"])], '"blue"'),
        ("multi", [Answer(choices=["red", "blue"])], '["red", "blue"]'),
        ("text", [Answer(text="teal")], '"teal"'),
        ("", None, "null"),
    ],
)
def test_questions(tmp_path, style, answers, said):
    with scripted(tmp_path) as agent:
        _, key, _, [part] = agent.run(f"ASK {style}")
        agent.translator.answer(key, answers)
        agent.until("finish")
    assert (part.text, part.multiple, part.free_text) == ("Which colour?", style == "multi", style == "text")
    assert agent.said() == [f"answer {said}"]


@pytest.mark.parametrize(
    ("count", "result"),
    [
        ("3", {"action": "accept", "content": {"size": "s", "sure": False, "count": 3}}),
        ("three", {"action": "decline"}),
    ],
)
def test_a_form_gets_values_of_its_own_types(count, result):
    fields = {
        "size": {"type": "string", "oneOf": [{"const": "s", "title": "Small"}]},
        "sure": {"type": "boolean"},
        "count": {"type": "integer"},
    }
    agent = Driver().in_turn()
    agent.request("elicitation/create", message="Order", requestedSchema={"properties": fields})
    [(key, _, _)] = agent.all("ask_question")
    agent.translator.answer(key, [Answer(choices=["Small"]), Answer(choices=["No"]), Answer(text=count)])
    assert agent.sent[-1]["result"] == result
