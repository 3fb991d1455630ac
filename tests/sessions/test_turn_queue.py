"""Turns queue, and creates are safe to repeat."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from sandlot import v1 as pb
from tests.support.driver import refused, select


def states(session):
    return [pb.Turn.State.Name(turn.state) for turn in session.call("ListTurns").turns]


def test_turns_run_in_order_and_a_queued_one_can_be_cancelled(server, tmp_path):
    session = server.session(cwd=tmp_path)
    prompts = ["AWAIT gate", "SAY second", "SAY dropped", "RECALL"]
    first, _, dropped, last = map(session.start, prompts)
    session.wait_for("turn_started", turn=first)
    assert states(session) == ["RUNNING", "QUEUED", "QUEUED", "QUEUED"]
    with refused("FAILED_PRECONDITION", "SESSION_BUSY"):
        session.start("SAY now or never", fail_if_busy=True)
    assert session.call("CancelTurn", turn_id=dropped.id).stop_reason == pb.Turn.CANCELLED

    (tmp_path / "gate").touch()
    assert session.finish(last).text == "AWAIT gate\nSAY second"
    assert session.ask("SAY now", fail_if_busy=True) == "now"


def test_suspend_ends_every_turn_and_the_next_one_wakes_the_agent(server):
    session = server.session()
    running, queued = session.start("SAY begun\nHANG"), session.start("SAY never")
    session.wait_for("item_delta")
    suspended = session.call("SuspendSession")
    assert suspended.state == pb.Session.SUSPENDED
    assert session.call("SuspendSession") == suspended
    assert [session.finish(turn).outcome for turn in (running, queued)] == ["CANCELLED"] * 2
    assert session.ask("RECALL") == "SAY begun\nHANG"


@pytest.mark.parametrize("via", ["grpc", "http"])
def test_a_repeated_create_gives_the_same_resource_and_a_different_one_is_refused(server, via):
    fields = {"id": "mine", "via": via, "labels": {"a": "1", "b": "2"}, "secrets": {"KEY": "first secret"}}
    with ThreadPoolExecutor(4) as pool:
        session, *_ = pool.map(lambda _: server.session(**fields), range(4))
        list(pool.map(lambda _: session.start("SAY once", id="turn"), range(4)))
    ended = session.finish(pb.Turn(id="turn")).turn
    assert session.start("SAY once", id="turn") == ended
    assert len(select(session.events(), "turn_queued")) == 1
    assert len(server.stub.ListSessions(pb.ListSessionsRequest()).sessions) == 1

    for change in ({"labels": {}}, {"secrets": {"KEY": "second secret"}}):
        with refused("ALREADY_EXISTS", "SESSION_EXISTS"):
            server.session(**fields | change)
    with refused("ALREADY_EXISTS", "TURN_EXISTS"):
        session.start("SAY twice", id="turn")


def test_run_turn_reattaches_at_a_cursor(server):
    session, turn = server.session(), pb.Turn(id="turn", prompt="SAY a\nRUN true\nSAY b")

    def run(after):
        batches = session.call("RunTurn", turn=turn, after_sequence=after)
        return [event for batch in batches for event in batch.events]

    events = run(0)
    assert run(events[3].sequence) == events[4:]
    assert run(events[-1].sequence) == []


def test_settings_that_need_a_new_process_change_only_between_turns(server):
    session = server.session(env={"COLOUR": "red"})
    turn = session.start("HANG")
    with refused("FAILED_PRECONDITION", "SESSION_BUSY"):
        session.update(env={"COLOUR": "blue"})
    assert session.update(labels={"a": "b"}).labels == {"a": "b"}
    session.call("CancelTurn", turn_id=turn.id)
    session.finish(turn)
    session.update(env={"COLOUR": "blue"})
    assert session.ask("ENV COLOUR") == "blue"
