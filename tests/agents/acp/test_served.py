"""What the ACP adapter and its Cursor preset declare, through a server, on the scripted agent."""

import json
import sys

import pytest

from sandlot import v1 as pb
from tests.conformance.agents.test_inputs import PNG
from tests.support.awkward_mcp import stdio
from tests.support.driver import select
from tests.support.server import SUPPORT

CURSOR = f"""
[agents.cursor]
command = {json.dumps([sys.executable, "-SE", str(SUPPORT / "acp_agent.py")])}
env = {{ CURSOR_API_KEY = "dummy" }}
"""
both = pytest.mark.parametrize("agent", ["fake", "cursor"])


@pytest.fixture
def server(server_with):
    return server_with(CURSOR)


@both
def test_a_turn_with_reasoning_to_dos_and_a_permission(server, agent):
    result = server.session(agent).run("THINK hm\nTODO\nPERMIT echo ran", "ALLOW_ONCE")
    assert [item.reasoning.text for item in result.items("reasoning")] == ["hm"]
    assert [len(item.plan.steps) for item in result.items("plan")] == [2]
    assert [item.tool_call.output for item in result.items("tool_call")] == ["ran\n"]
    assert (result.text, result.all("unmapped")) == ("allowed", [])


@both
def test_settings_reach_the_agent_and_its_memory_outlives_the_change(server, agent):
    session = server.session(agent)
    session.ask("SAY first")
    session.update(model="large", mcp_servers=[stdio("near")])
    settings = json.loads(session.ask("SETTINGS", attachments=[{"data": PNG}]))
    assert (settings["model"], settings["images"]) == ("large", ["image/png"])
    assert [each["name"] for each in settings["mcp_servers"]] == ["near"]
    assert session.ask("RECALL") == "SAY first\nSETTINGS"
    models = server.stub.ListModels(pb.ListModelsRequest(agent_id=agent)).models
    assert [model.id for model in models] == ["small", "large"]


def test_an_effort_that_the_agent_lacks_fails_the_turn_and_names_those_it_has(server):
    session = server.session(effort="high")
    assert json.loads(session.ask("SETTINGS"))["effort"] == "high"
    session.update(effort="hihg")
    result = session.run("SAY hello")
    assert result.outcome == "FAILED START_FAILED"
    assert "Did you mean high" in result.turn.error.message


@both
def test_a_cancel_keeps_the_process_and_steering_follows_within_the_turn(server, agent):
    session = server.session(agent)
    turn = session.start("PID\nHANG")
    pid = session.wait_for("item_delta", turn=turn).text
    session.call("CancelTurn", turn_id=turn.id)
    assert session.finish(turn).outcome == "CANCELLED"
    turn = session.start("PERMIT")
    request = session.wait_for("permission_requested", turn=turn)
    session.call("SteerTurn", turn_id=turn.id, prompt="PID")
    session.resolve(request, "DENY")
    assert session.finish(turn).turn.output_text == pid


@pytest.mark.parametrize(
    ("style", "answer", "heard"),
    [
        ("", {"choices": ["blue"]}, "blue"),
        ("multi", {"choices": ["red", "blue"]}, ["red", "blue"]),
        ("text", {"text": "teal"}, "teal"),
        ("", None, None),
    ],
)
def test_a_form_is_a_question(server, style, answer, heard):
    session = server.session()
    turn = session.start(f"ASK {style}")
    question = session.wait_for("question_asked", turn=turn)
    session.call("AnswerQuestion", id=question.id, answers=[answer] if answer else [], decline=not answer)
    assert session.finish(turn).text == f"answer {json.dumps(heard)}"


def test_sub_agents_nest_and_ask_permission(server):
    result = server.session().run("AGENT AGENT PERMIT echo deep", "ALLOW_ONCE")
    command, inner, outer = result.items("tool_call")
    assert [item.parent_item_id for item in (command, inner, outer)] == [inner.id, outer.id, ""]
    assert [request.item_id for request in result.all("permission_requested")] == [command.id]


def test_cursors_own_plan_is_approved_and_carried_out_in_one_turn(server):
    session = server.session("cursor", mode="PLAN")
    result = session.run('REQUEST cursor/create_plan {"toolCallId": "c", "plan": "Do it"}', "ALLOW_ONCE")
    assert [request.plan for request in result.all("permission_requested")] == ["Do it"]
    assert "Carry it out" in result.turn.output_text
    assert json.loads(session.ask("SETTINGS"))["mode"] == "agent"
    assert (session.get().mode, select(session.events(), "unmapped")) == (pb.Session.DEFAULT, [])


def test_a_chunk_just_after_the_end_does_not_join_the_next_turn(start_server):
    command = json.dumps([sys.executable, "-SE", str(SUPPORT / "acp_agent.py")])
    server = start_server(f'[agents.late]\nprotocol = "acp"\ncommand = {command}\nlate_output_seconds = 1\n')
    session = server.session("late")
    session.start("SAY first\nLATER 0.05 SAY late")
    result = session.run("SLEEP 0.1\nSAY second")
    assert (result.text, result.turn.output_text) == ("second", "second")
    assert "late" in [item.agent_message.text for item in select(session.events(), "item_completed")]


@pytest.mark.parametrize(
    "settings",
    [{"mode": "PLAN"}, {"permission_policy": {"rules": [{"action": "ASK", "command": "touch *"}]}}],
)
def test_a_call_that_should_have_asked_stops_the_turn(server, settings):
    session = server.session(**settings)
    result = session.run("RUN ls\nRUN touch unasked\nHANG")
    assert result.outcome == "FAILED AGENT_ERROR"
    assert "touch unasked' without asking" in result.turn.error.message
