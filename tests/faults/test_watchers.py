import itertools
import json
from contextlib import ExitStack

import grpc
import psutil
import pytest

from sandlot import v1 as pb
from tests.support.driver import refused, select
from tests.support.server import Stubs

MB = 1_000_000


@pytest.fixture
def watch_slowly():
    """On a connection that takes in little more than is read from it."""

    def watch(server, request):
        channel = stack.enter_context(grpc.insecure_channel(server.address, [("grpc.http2.bdp_probe", 0)]))
        return Stubs(channel, server.token).WatchEvents(request)

    with ExitStack() as stack:
        yield watch


@pytest.mark.parametrize("via", ["grpc", "http"])
def test_a_watcher_that_returns_gets_every_event_once(server, via):
    session = server.session(via=via)
    session.ask("SAY before")
    seen = list(itertools.islice(session.watch(), 5))
    unknown = json.dumps({"method": "unknown"})
    session.run("\n".join([f"RAW {unknown}"] * 5000))  # unlike deltas, these are never merged
    head = session.wait_for_state("IDLE").last_sequence

    seen += itertools.islice(session.watch(after_sequence=5), head - 5)
    assert [event.sequence for event in seen] == list(range(1, head + 1))
    assert len(select(seen, "unmapped")) == 5000


def test_a_watcher_that_hops_between_connections_in_a_flood_misses_nothing(server):
    session = server.session()
    session.start("FLOOD 100000")
    seen = []
    while not select(seen[-2:], "turn_ended"):
        stream = session.call("WatchEvents", after_sequence=len(seen))
        seen += next(batch.events[:2] for batch in stream if batch.events)
        stream.cancel()
    text = "".join(delta.text for delta in select(seen, "item_delta"))
    assert text == "".join(f"{index} ".ljust(64, "x") for index in range(100000))


def test_a_watcher_that_never_reads_slows_nobody_and_later_gets_everything(start_server, watch_slowly):
    def streamed(batches):
        return sum(len(event.item_delta.text) for batch in batches for event in batch.events)

    server = start_server()
    session, process = server.session(), psutil.Process(server.process.pid)
    session.ask("FLOOD 2000 10000")  # fills the caches
    before = process.memory_info().rss
    turn = session.start("FLOOD 5000 10000")
    request = pb.WatchEventsRequest(session_id=session.id, turn_id=turn.id)
    slow = watch_slowly(server, request)

    assert streamed(server.stub.WatchEvents(request)) == 50 * MB
    assert process.memory_info().rss - before < 25 * MB
    assert streamed(slow) == 50 * MB


def test_a_cursor_that_cannot_be_served_is_an_error(server):
    session = server.session()
    with refused("OUT_OF_RANGE", "BAD_CURSOR"):
        next(session.watch(after_sequence=1000))
    with refused("OUT_OF_RANGE", "BAD_CURSOR"):
        next(session.watch(after_sequence=-1))
    with refused("OUT_OF_RANGE", "BAD_CURSOR"):
        next(session.call("RunTurn", turn={"prompt": "SAY hi"}, after_sequence=1000))
    assert not session.call("ListTurns").turns


def test_a_slow_watcher_never_slides_into_a_new_session_of_the_same_id(server, watch_slowly):
    session = server.session(id="reused")
    session.ask("FLOOD 500 10000")
    slow = watch_slowly(server, pb.WatchEventsRequest(session_id=session.id))
    next(batch for batch in slow if batch.events)
    session.call("DeleteSession")
    server.session(id="reused").ask("TODO\nRUN true\n" * 30 + "SAY anew")
    with refused("NOT_FOUND", "SESSION_NOT_FOUND"):
        assert not any(select(batch.events, "turn_ended") for batch in slow)
