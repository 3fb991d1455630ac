"""Each limit is met in full, and what passes it is refused at once, by name."""

import base64
import json
import os
from contextlib import suppress

import grpc
import psutil
import pytest

from sandlot import v1 as pb
from sandlot_server.config.schema import MIB, Limits
from tests.support import archives
from tests.support.driver import refused
from tests.support.server import until

TIGHT = """
[limits]
max_request_bytes = 100_000
max_live_agents = 2
max_queued_turns = 2
max_watchers = 2
max_line_bytes = 10_000
max_archive_bytes = 50_000
heartbeat_seconds = 0.1
"""


@pytest.fixture
def tight(server_with):
    return server_with(TIGHT)


@pytest.mark.parametrize("via", ["grpc", "http"])
def test_a_16_mib_image_passes(server, via):
    session, image = server.session(via=via), b"\x89PNG" + os.urandom(16 * MIB)
    result = session.run("SETTINGS", attachments=[{"data": image}])
    assert json.loads(result.text)["images"] == ["image/png"]
    assert session.content(result.turn.attachments[0].content_id) == image


def test_a_larger_request_is_refused(tight):
    session = tight.session()
    with refused("RESOURCE_EXHAUSTED", saying="100000"):
        session.start("x" * 100_000)
    assert session.ask("x" * 99_000 + "\nSAY fits") == "fits"


def test_a_larger_body_is_refused_over_http(server):
    session, data = server.session(), base64.b64encode(bytes(Limits().max_request_bytes + MIB)).decode()
    body = {"prompt": "SAY hi", "attachments": [{"data": data}]}
    response = server.http_stub.client.post(f"/v1/sessions/{session.id}/turns", json=body)
    assert (response.status_code, response.json()["details"][0]["reason"]) == (413, "REQUEST_TOO_LARGE")


def test_a_line_of_64_mib_passes(server):
    session, size = server.session(), 64 * MIB - 300  # the rest is the JSON around it
    turn = session.start(f"BIG {size}")
    *_, last = session.watch(turn_id=turn.id, skip_deltas=True)
    assert (last.turn_ended.stop_reason, last.turn_ended.truncated[0].size_bytes) == (pb.Turn.COMPLETED, size)


def test_a_longer_line_is_skipped_and_reported(tight):
    result = tight.session().run("SAY a\nBIG 3000000\nSAY b")
    assert (result.outcome, result.text) == ("COMPLETED", "ab")
    assert ["limits.max_line_bytes" in each.reason for each in result.all("unmapped")] == [True]


def test_live_agents(tight):
    first, second = tight.session(), tight.session()
    with refused("RESOURCE_EXHAUSTED", "TOO_MANY_AGENTS", "limits.max_live_agents"):
        tight.session()
    assert first.ask("SAY hi") == "hi"
    first.call("SuspendSession")
    tight.session()
    with refused("RESOURCE_EXHAUSTED", "TOO_MANY_AGENTS"):
        first.start("SAY waking counts too")
    second.call("DeleteSession")
    assert first.ask("RECALL") == "SAY hi"


def test_queued_turns(tight):
    session = tight.session()
    session.wait_for("turn_started", turn=session.start("HANG"))
    first, _ = session.start("SAY 1"), session.start("SAY 2", id="second")
    with refused("RESOURCE_EXHAUSTED", "QUEUE_FULL", "limits.max_queued_turns"):
        session.start("SAY 3")
    assert session.start("SAY 2", id="second").state == pb.Turn.QUEUED, "a retry takes no new place"
    session.call("CancelTurn", turn_id=first.id)
    assert session.start("SAY 3").state == pb.Turn.QUEUED


def can_watch(session):
    with suppress(grpc.RpcError):
        return next(session.watch())


def test_watchers(tight):
    session = tight.session()
    streams = [session.call("WatchEvents") for _ in range(2)]
    list(map(next, streams))
    for method, fields in (("WatchEvents", {}), ("RunTurn", {"turn": {"prompt": "SAY hi"}})):
        with refused("RESOURCE_EXHAUSTED", "TOO_MANY_WATCHERS", "limits.max_watchers"):
            next(session.call(method, **fields))
    assert not session.call("ListTurns").turns

    for stream in streams:
        stream.cancel()
    until(lambda: can_watch(session))


def test_heartbeats_carry_the_cursor(tight):
    session = tight.session()
    head = session.wait_for_state("IDLE").last_sequence
    stream = session.call("WatchEvents", after_sequence=head, timeout=10)
    assert [next(stream) for _ in range(3)] == [pb.EventBatch(cursor=head)] * 3
    stream.cancel()


def test_archives(tight):
    with refused("RESOURCE_EXHAUSTED", "ARCHIVE_TOO_LARGE", "limits.max_archive_bytes"):
        archives.upload(tight, bytes(60_000))


def test_an_idle_agent_is_suspended_but_not_one_that_waits(start_server):
    server = start_server("[limits]\nidle_seconds = 0.5\n")
    asking, silent, idle = server.session(), server.session(), server.session()
    asking.wait_for("permission_requested", turn=asking.start("PERMIT"))
    silent.wait_for("item_delta", turn=silent.start("SAY hi\nHANG"))
    pid = int(idle.ask("PID"))

    assert not idle.wait_for_state("SUSPENDED").HasField("error")
    assert not psutil.pid_exists(pid)
    assert (asking.get().state, silent.get().state) == (pb.Session.WAITING, pb.Session.RUNNING)
    assert idle.ask("RECALL") == "PID"


def test_what_is_cut_from_an_event_can_be_fetched_whole(server):
    session, line = server.session(), "true " + "é" * 600_000
    turn = session.start(f"RUN seq 400000\nPERMIT {line}")
    request = session.wait_for("permission_requested", turn=turn)
    marks = {mark.field: mark for mark in request.truncated}
    assert line.startswith(request.tool_call.command.line)
    assert session.content(marks["tool_call.command.line"].content_id) == line.encode()

    [mark] = session.finish(turn, "DENY").items("tool_call")[0].truncated
    whole = "".join(f"{number}\n" for number in range(1, 400_001)).encode()
    assert (mark.field, mark.size_bytes) == ("tool_call.output", len(whole))
    assert session.content(mark.content_id) == whole
    with refused("NOT_FOUND", "CONTENT_NOT_FOUND"):
        server.session().content(mark.content_id)
