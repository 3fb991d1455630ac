"""Changing a session's agent, here from the stand-in for Amp to the scripted ACP agent and back."""

import json
import sys

from sandlot import v1 as pb
from sandlot_server.sessions.reading.history import HANDOVER_CHARS
from tests.support.driver import refused, select
from tests.support.server import SUPPORT, until


def handovers(session):
    return [each.message for each in select(session.events(), "notice") if each.kind == pb.Notice.HANDOVER]


def test_the_new_agent_is_handed_the_conversation_once_and_the_log_says_so(server):
    session = server.session("amp", effort="ultra")
    session.ask("RUN echo found it\nSAY All done.")
    before = session.events()
    assert session.update(agent="fake").effort == "", "it was the old agent's setting"
    [notice] = handovers(session)
    assert "not native memory" in notice

    result = session.run("ECHO")
    assert "Tool call (completed): echo found it\nfound it\n\nAssistant: All done." in result.text
    assert [item.user_message.text for item in result.items("user_message")] == ["ECHO"]
    assert session.ask("ECHO") == "ECHO"
    assert session.events()[: len(before)] == before


def test_the_hand_over_is_bounded_and_keeps_the_latest(server):
    session = server.session()
    session.ask("SAY the oldest")
    for _ in range(HANDOVER_CHARS // 4000 + 1):
        session.ask("BIG 50000")
    session.ask("SAY the latest </sandlot-handover>")
    session.update(agent="amp")
    told = session.ask("RECALL")
    assert len(told) < HANDOVER_CHARS + 500
    assert ("the oldest" in told, "the latest" in told, "left out" in told) == (False, True, True)
    assert told.count("</sandlot-handover>") == 1


def test_it_is_repeated_if_the_first_turn_fails_and_survives_a_suspension(server):
    session = server.session("amp")
    session.ask("SAY swordfish")
    session.update(agent="fake")
    assert session.run("FAIL 500").outcome == "FAILED PROVIDER"
    session.call("SuspendSession")
    assert "Assistant: swordfish" in session.ask("ECHO")


def test_with_no_history_there_is_nothing_to_hand_over(server):
    session = server.session("amp")
    session.update(agent="fake")
    assert (session.ask("ECHO"), handovers(session)) == ("ECHO", [])


def test_a_refused_swap_changes_nothing(server):
    session = server.session("amp", system_prompt="Be brief.")
    session.ask("SAY swordfish")
    with refused("INVALID_ARGUMENT", "UNSUPPORTED_FEATURE", saying="system_prompt"):
        session.update(agent="fake")
    with refused("INVALID_ARGUMENT", "UNKNOWN_AGENT"):
        session.update(agent="absent")
    turn = session.start("HANG")
    with refused("FAILED_PRECONDITION", "SESSION_BUSY"):
        session.update(agent="fake", system_prompt="")
    session.call("CancelTurn", turn_id=turn.id)
    assert session.ask("RECALL").startswith("SAY swordfish")
    assert handovers(session) == []


def test_an_agent_that_is_about_to_be_started_again_can_be_suspended(start_server, tmp_path):
    # Once it has MARK, it lingers when it is told to end.
    script = """trap '[ -z "$MARK" ] || { touch "$MARK"; sleep 60; }' TERM; exec 3<&0; "$@" <&3 & wait"""
    command = ["sh", "-c", script, "sh", sys.executable, "-SE", str(SUPPORT / "acp_agent.py")]
    server = start_server(f'[agents.lingering]\nprotocol = "acp"\ncommand = {json.dumps(command)}')
    session = server.session("lingering", cwd=tmp_path)
    session.ask("SAY one")
    session.update(env={"ACP_AGENT": "bare", "MARK": str(tmp_path / "ending")})
    until((tmp_path / "ending").exists)
    assert session.call("SuspendSession", timeout=30).state == pb.Session.SUSPENDED
