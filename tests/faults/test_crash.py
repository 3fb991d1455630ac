"""What survives a kill -9 of the server, in the log and in the agent's memory."""

import shutil
import signal
import sqlite3
from contextlib import closing

import pytest

from sandlot import v1 as pb
from tests.support.driver import select


def notices(session):
    return [notice.kind for notice in select(session.events(), "notice")]


def test_a_crash_in_mid_turn(start_server, tmp_path):
    server = start_server()
    streaming, asking, idle = server.session(), server.session(cwd=tmp_path), server.session()
    idle.ask("SAY remembered")
    cut = streaming.start("ONCE USAGE 0 0 0 0.5\nONCE PACE 100000 200\nSAY done")
    queued = [streaming.start(f"SAY queued {number}") for number in range(3)]
    asked = asking.start("ONCE LATER 0 ASK\nPERMIT touch made")
    request, question = asking.wait_for("permission_requested"), asking.wait_for("question_asked")
    streaming.wait_for("item_delta")
    seen = {session: session.events() for session in (streaming, asking, idle)}

    server.restart()

    for session, events in seen.items():
        assert session.events()[: len(events)] == events
    result = streaming.finish(cut)
    assert result.outcome == "COMPLETED"
    assert result.text.startswith("0 ") and result.turn.output_text == "done"
    assert result.turn.usage.cost_usd == streaming.get().usage.cost_usd == 0.5
    assert [streaming.finish(turn).text for turn in queued] == ["queued 0", "queued 1", "queued 2"]
    assert not (tmp_path / "made").exists()
    asking.resolve(request, "ALLOW_ONCE")
    asking.call("AnswerQuestion", id=question.id, decline=True)
    assert asking.finish(asked).outcome == "COMPLETED"
    assert (tmp_path / "made").exists()
    assert idle.get().state == pb.Session.SUSPENDED
    assert idle.ask("RECALL") == "SAY remembered"
    assert not notices(idle)


def test_a_session_whose_agent_has_left_the_config_can_be_read_and_mended(start_server):
    server = start_server()
    fake = server.folder.joinpath("config.toml").read_text().partition("[agents.amp]")[0]
    server.config = fake.replace("agents.fake", "agents.leaving")
    session = server.restart().session("leaving")
    cut, queued = session.start("SAY before\nHANG"), session.start("SAY queued")
    session.wait_for("item_delta")
    server.config = ""
    server.restart()

    assert session.finish(cut).outcome == "FAILED START_FAILED"
    result = session.finish(queued)
    assert result.outcome == "FAILED START_FAILED"
    assert "leaving" in result.turn.error.message
    session.update(agent="fake")
    assert "Assistant: before" in session.ask("ECHO")


def test_a_damaged_session_does_not_stop_the_server_and_can_be_deleted(start_server):
    server = start_server()
    damaged = server.session()
    server.stop(signal.SIGKILL)
    with closing(sqlite3.connect(server.data_dir / "sandlot.db")) as db, db:
        db.execute("UPDATE notes SET value = x'00'")
    assert server.start().session().ask("SAY hi") == "hi"
    assert "could not be recovered" in server.log
    damaged.call("DeleteSession")


@pytest.mark.parametrize("quirk", ["amnesia", "bare"])
def test_an_agent_that_has_forgotten_is_told_and_so_is_the_caller(server, quirk):
    session = server.session(env={"ACP_AGENT": quirk})
    session.ask("SAY swordfish")
    session.call("SuspendSession")
    assert "Assistant: swordfish" in session.ask("ECHO")
    assert notices(session) == [pb.Notice.CONTEXT_LOST]
    assert session.ask("ECHO") == "ECHO"


def test_a_home_that_was_lost_is_noticed(server):
    session = server.session()
    home = session.ask("ENV HOME")
    session.call("SuspendSession")
    assert home.startswith(str(server.data_dir))
    shutil.rmtree(home)
    assert "User: ENV HOME" in session.ask("ECHO")
    assert notices(session) == [pb.Notice.CONTEXT_LOST]


def test_history_that_a_resuming_agent_replays_is_not_logged_twice(server):
    session = server.session()
    session.ask("SAY once")
    session.call("SuspendSession")
    session.ask("SAY twice")
    assert [delta.text for delta in select(session.events(), "item_delta")] == ["once", "twice"]
