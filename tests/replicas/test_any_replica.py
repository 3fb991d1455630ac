"""Any replica serves any call."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import grpc
import pytest

import sandlot
from sandlot import v1 as pb
from tests.gateway.certificates import self_signed
from tests.support import archives
from tests.support.box import Box, joined
from tests.support.cluster import AGENTS, PORTABLE
from tests.support.driver import Driver, refused
from tests.support.http import HttpStub
from tests.support.server import TOKEN, Server, Stubs, until

pytestmark = pytest.mark.system


def test_a_session_is_created_on_one_watched_on_another_and_approved_on_a_third(trio):
    first, second, third = trio.replicas
    session = first.session()
    turn = second.driver(session.id).start("PERMIT echo ran")
    request = second.driver(session.id).wait_for("permission_requested", turn=turn)
    third.driver(session.id).resolve(request, "ALLOW_ONCE")
    result = second.driver(session.id, "http").finish(turn)
    assert (result.text, result.items("tool_call")[0].tool_call.output) == ("allowed", "ran\n")
    assert trio.owner(session.id) is first
    session.call("SuspendSession")
    assert session.events() == second.driver(session.id).events() == third.driver(session.id).events()


@pytest.mark.parametrize("via", ["grpc", "http"])
def test_the_balancer_needs_no_stickiness(trio, via):
    with grpc.insecure_channel(trio.address) as channel:
        stub = Stubs(channel, TOKEN) if via == "grpc" else HttpStub(f"http://{trio.address}", TOKEN)

        by_owner = {}

        def each_replica_has_one():  # which Envoy's first health checks may delay
            session_id = stub.CreateSession(pb.CreateSessionRequest(session={"agent": PORTABLE})).id
            by_owner[trio.owner(session_id)] = Driver(lambda: stub, session_id)
            return set(by_owner) == set(trio.replicas)

        until(each_replica_has_one, 10)
        for session in by_owner.values():
            turn = session.start("PERMIT true")
            assert session.finish(turn, "ALLOW_ONCE").text == "allowed"
            batches = list(session.call("RunTurn", turn={"prompt": "SAY again"}))
            assert batches[-1].events[-1].turn_ended.output_text == "again"
            turn = session.start("HANG")
            session.call("CancelTurn", turn_id=turn.id)
            assert session.finish(turn).outcome == "CANCELLED"
            assert "PERMIT true" in session.fork().ask("RECALL")


def test_a_forwarded_call_keeps_its_caller_and_its_error(trio):
    owner, other, _ = trio.replicas
    session = owner.session()
    token = owner.stub.CreateToken(pb.CreateTokenRequest(token={"name": "ada", "session_id": session.id}))
    stub = other.connect(token.secret)
    scoped = Driver(lambda: stub, session.id)
    request = scoped.wait_for("permission_requested", turn=scoped.start("PERMIT true"))
    assert scoped.resolve(request, "DENY").decided_by == "ada"
    with refused("FAILED_PRECONDITION", "ALREADY_ANSWERED", "The first answer wins"):
        scoped.resolve(request, "ALLOW_ONCE")
    with refused("PERMISSION_DENIED", "TOKEN_SCOPE"):
        Driver(lambda: stub, owner.session().id).start("SAY no")
    with refused("NOT_FOUND", "SESSION_NOT_FOUND"):
        other.driver("absent").start("SAY no")


def test_a_call_is_forwarded_only_once(trio):
    owner, other, _ = trio.replicas
    request = pb.SuspendSessionRequest(session_id=owner.session().id)
    with refused("UNAVAILABLE", "REPLICA_UNAVAILABLE"):
        metadata = [("authorization", f"Bearer {TOKEN}"), ("x-sandlot-forwarded", "1")]
        other.stub.SuspendSession(request, metadata=metadata)


@pytest.mark.parametrize("via", ["grpc", "http"])
def test_a_sandbox_on_one_replica_is_used_through_the_others(trio, via):
    owner, second, third = trio.replicas
    box = Box.create(owner)
    near, far, data = Box(second, box.id, via), Box(third, box.id, via), os.urandom(3 << 20)
    near.write("data", data)
    assert (far.read("data"), far.state, far.folder) == (data, "RUNNING", box.folder)
    with refused("INVALID_ARGUMENT", "BAD_PATH"):
        near.write("", data)
    process = near.start("cat")
    far.type(process, b"typed", close=True)
    assert joined(near.finish(process)) == b"typed"
    session = third.session(sandbox_id=box.id)
    assert trio.owner(session.id) is owner
    second.driver(session.id).ask("RUN echo hello > said")
    assert far.exec("cat said").stdout == "hello\n"
    far.call("DeleteSandbox", force=True)
    with refused("NOT_FOUND"):
        session.get()


def test_one_create_sent_to_all_at_once_makes_one_session(trio):
    with ThreadPoolExecutor(3) as threads:
        for name in "abcde":
            list(threads.map(lambda server: server.session(id=name), trio.replicas))  # noqa: B023
    assert len(trio.replicas[0].stub.ListSandboxes(pb.ListSandboxesRequest()).sandboxes) == 5
    assert [trio.replicas[0].driver(name).ask("SAY one") for name in "abcde"] == ["one"] * 5


def test_a_replica_that_loses_a_create_clears_up_and_answers_like_the_winner(trio):
    stub = trio.replicas[0].stub
    with ThreadPoolExecutor(3) as threads:
        for name in map(str, range(200)):  # an agent that starts too early spoils one in a hundred
            list(threads.map(lambda server: server.session(id=name), trio.replicas))  # noqa: B023
            stub.DeleteSession(pb.DeleteSessionRequest(session_id=name))
    assert not stub.ListSandboxes(pb.ListSandboxesRequest()).sandboxes


def test_a_session_is_carried_over_from_sqlite(trio, start_server):
    source = start_server(AGENTS).session(PORTABLE)
    source.ask("SAY walnut")
    source.call("SuspendSession")
    imported = archives.upload(trio.replicas[0], archives.download(source))
    assert imported.events()[: len(source.events())] == source.events()
    assert "SAY walnut" in trio.replicas[1].driver(imported.id).ask("RECALL")


def test_retention_takes_the_oldest_whichever_replica_has_it(cluster):
    servers = cluster.start(2, "[retention]\nmax_bytes = 900_000\ncheck_seconds = 0.2", lease_seconds=60)
    sessions = [servers[number % 2].session() for number in range(4)]
    for session in sessions:
        session.ask("BIG 100000")  # which three events each carry
        session.call("SuspendSession")
    until(lambda: cluster.sql("SELECT count(*) FROM sessions") == "2")
    assert cluster.sql("SELECT id FROM sessions ORDER BY position").split() == [s.id for s in sessions[2:]]


def test_replicas_forward_over_mutual_tls(cluster, tmp_path, monkeypatch):
    cert, key = self_signed(tmp_path, "replicas")
    files = {"cert_file": cert, "key_file": key, "client_ca_file": cert}
    config = f'ca_file = "{cert}"\n[tls]\n' + "".join(
        f"{k} = {json.dumps(str(v))}\n" for k, v in files.items()
    )
    credentials = grpc.ssl_channel_credentials(cert.read_bytes(), key.read_bytes(), cert.read_bytes())
    monkeypatch.setattr(
        Server, "connect", lambda s, token: Stubs(grpc.secure_channel(s.address, credentials), token)
    )
    owner, other = cluster.start(2, config)
    assert other.driver(owner.session().id).ask("SAY private") == "private"


def test_downloads_that_nobody_reads_do_not_freeze_the_balancer(cluster):
    [server] = cluster.start(1, http=True)
    sandbox_id = (session := server.session()).get().sandbox_id
    session.ask("RUN head -c 300000000 /dev/zero > large")
    host, port = (address := cluster.balancer()).split(":")
    headers = {"authorization": f"Bearer {server.token}"}
    unread = [cluster.enter_context(closing(HTTPConnection(host, int(port), timeout=20))) for _ in range(6)]
    replies = []
    for connection in unread:
        connection.request("GET", f"/v1/sandboxes/{sandbox_id}/files:read?path=large", headers=headers)
        replies.append(connection.getresponse())
        assert replies[-1].status == 200
    with sandlot.connect(address, token=server.token, retry_for=0) as client:
        events = client.session(session.id).run("BIG 30000000")
        assert sum(len(event.item_delta.text) for event in events) == 30_000_000
