"""Cursor needs an account, so the scripted agent and these messages stand in for it."""

import json

import pytest

from sandlot import v1 as pb
from sandlot_server.agents.cursor import ADAPTER
from tests.agents.acp.driver import Driver, scripted

QUESTION = {
    "id": "q",
    "prompt": "Which?",
    "allowMultiple": True,
    "options": [{"id": "r", "label": "Red"}, {"id": "b", "label": "Blue"}],
}


def test_it_logs_in_when_asked_to(tmp_path):
    with scripted(tmp_path, "login", adapter=ADAPTER) as agent:
        assert agent.started == ("ready",)
    assert agent.sent[2]["params"] == {"methodId": "cursor_login"}


@pytest.mark.parametrize(
    ("answers", "outcome"),
    [
        (
            [pb.Question.Answer(choices=["Blue"])],
            {"outcome": "answered", "answers": [{"questionId": "q", "selectedOptionIds": ["b"]}]},
        ),
        (None, {"outcome": "skipped"}),
    ],
)
def test_questions(tmp_path, answers, outcome):
    with scripted(tmp_path, adapter=ADAPTER) as agent:
        _, key, _, [part] = agent.run("REQUEST cursor/ask_question " + json.dumps({"questions": [QUESTION]}))
        agent.translator.answer(key, answers)
        agent.until("finish")
    assert (part.text, part.multiple, [c.label for c in part.choices]) == ("Which?", True, ["Red", "Blue"])
    assert json.loads(agent.said()[0]) == {"outcome": outcome}


@pytest.mark.parametrize(
    ("allowed", "outcome", "modes"),
    [
        (True, {"outcome": "accepted"}, ["plan", "agent"]),
        (False, {"outcome": "rejected", "reason": "shorter"}, ["plan"]),
    ],
)
def test_only_an_approved_plan_is_carried_out(tmp_path, allowed, outcome, modes):
    with scripted(tmp_path, adapter=ADAPTER, mode=pb.Session.PLAN) as agent:
        _, key, _, plan = agent.run('REQUEST cursor/create_plan {"toolCallId": "c", "plan": "Do it"}')
        agent.translator.resolve(key, allowed, "shorter")
        assert agent.until("finish")[1] == pb.Turn.COMPLETED
    assert plan == "Do it" and json.loads(agent.said()[0]) == {"outcome": outcome}
    assert [
        sent["params"]["modeId"] for sent in agent.sent if sent.get("method") == "session/set_mode"
    ] == modes
    assert ("Carry it out" in agent.said()[-1]) == allowed


def test_to_do_lists_merge_whether_sent_as_requests_or_notifications():
    agent = Driver(ADAPTER).in_turn()
    todos = [{"id": name, "content": name, "status": "pending"} for name in "abc"]
    agent.request("cursor/update_todos", todos=todos)
    assert agent.sent[-1]["result"] == {}
    changes = [{"id": "a", "status": "completed"}, {"id": "b", "status": "cancelled"}]
    agent.translator.receive({"method": "cursor/update_todos", "params": {"merge": True, "todos": changes}})
    [item] = agent.items.values()
    assert [(step.text, step.status) for step in item.plan.steps] == [
        ("a", pb.Plan.Step.COMPLETED),
        ("c", pb.Plan.Step.PENDING),
    ]


def test_mcp_tools_get_the_common_name():
    agent = Driver(ADAPTER).in_turn()
    agent.update("tool_call", toolCallId="c", rawInput={"providerIdentifier": "docs", "toolName": "find"})
    [item] = agent.items.values()
    assert (item.tool_call.name, item.tool_call.category) == ("mcp__docs__find", pb.ToolCall.MCP)
