"""Errors, retries, and finding or starting a server."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import anyio
import psutil
import pytest

import sandlot
from sandlot import aio
from sandlot import v1 as pb
from tests.support.processes import has_ended
from tests.support.sandboxes import Sleepers
from tests.support.server import FAKE_AGENTS, bare_environment, until


def test_errors_have_a_class_a_reason_and_a_remedy(client, connect, server):
    session = client.create_session("fake", id="taken")
    reader = connect(server, token=client.create_token(read_only=True, ttl=timedelta(minutes=9)).secret)
    small = connect(server, max_request_bytes=1000).session("taken")
    nobody = connect(server, address=f"unix:{server.folder}/nobody", retry_for=0)
    for attempt, kind, reason in [
        (lambda: client.session("none"), sandlot.NotFound, "SESSION_NOT_FOUND"),
        (lambda: client.create_session("fake", id="a b"), sandlot.InvalidArgument, "BAD_ID"),
        (lambda: client.create_session("amp", id="taken"), sandlot.AlreadyExists, "SESSION_EXISTS"),
        (lambda: connect(server, token="wrong").agent("fake"), sandlot.Unauthenticated, "BAD_TOKEN"),
        (lambda: reader.session("taken").delete(), sandlot.PermissionDenied, "TOKEN_SCOPE"),
        (lambda: small.run("x" * 2000), sandlot.ResourceExhausted, "REQUEST_TOO_LARGE"),
        (lambda: nobody.agent("fake"), sandlot.Unavailable, "UNREACHABLE"),
        (lambda: connect(server, address="nowhere"), sandlot.InvalidArgument, "BAD_ADDRESS"),
        (lambda: client.import_session(b"junk"), sandlot.InvalidArgument, "BAD_ARCHIVE"),
    ]:
        with pytest.raises(kind) as caught:
            attempt()
        assert (caught.value.reason, bool(str(caught.value))) == (reason, True)
    with pytest.raises(sandlot.OutOfRange):
        next(session.watch(after=10_000))


def test_a_watch_and_a_command_sit_out_a_killed_server(connect, start_server):
    server = start_server()
    session = connect(server).create_session("fake")
    run, watch, seen = session.run("SAY before\nONCE HANG"), session.watch(), []
    while not seen or not seen[-1].HasField("item_delta"):
        seen.append(next(watch))
    server.stop(9)
    with ThreadPoolExecutor() as pool:
        later = pool.submit(session.run, "SAY after", id="later")
        server.start()
        while seen[-1].turn_ended.id != "later":
            seen.append(next(watch))
    assert seen == list(session.events())[: len(seen)]
    assert run.result().stop_reason == pb.Turn.COMPLETED
    assert later.result().result().output_text == "after"


def test_by_default_it_waits_longer_while_it_follows_a_turn(connect, server):
    client = connect(server)
    run = (session := client.create_session("fake")).run("SAY one\nPERMIT")
    assert client.retry_for == 30
    for event in run:
        assert client.retry_for == 3600
        if (request := event.permission_requested).state == pb.PermissionRequest.PENDING:
            answered = session.approve(request.id, updated_input={"command": "true"}, on_behalf_of="ada")
    assert (answered.updated_input_json, answered.on_behalf_of) == ('{"command": "true"}', "ada")


def test_with_no_arguments_it_finds_the_local_server_and_its_token(start_server, monkeypatch):
    server = start_server(env={"SANDLOT_TOKEN": ""})
    server.token = (server.data_dir / "token").read_text().strip()
    server.stub = server.connect(server.token)
    monkeypatch.setattr(os, "environ", {"SANDLOT_DATA_DIR": str(server.data_dir)})
    with sandlot.connect() as client:
        assert client.agent("fake").id == "fake"


@pytest.fixture
def private(tmp_path):
    (tmp_path / "config.toml").write_text(FAKE_AGENTS)
    return {"config": tmp_path / "config.toml", "env": bare_environment(tmp_path)}


@pytest.mark.anyio
async def test_cancelling_a_call_with_anyio_ends_it_and_nothing_else(server):
    sleepers = Sleepers()
    async with aio.connect(server.address, token=server.token) as client:
        sandbox = await client.create_sandbox()

        async def cancel_once_started(scope):
            await sleepers.started()
            scope.cancel()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(cancel_once_started, tasks.cancel_scope)
            await sandbox.exec(sleepers.line)
        assert (await sandbox.exec("echo on")).stdout == "on\n"
        until(lambda: not sleepers.alive())


def test_an_embedded_server_keeps_sessions_only_in_a_data_folder(private, tmp_path):
    before = set(psutil.Process().children())
    with sandlot.embedded(data_dir=tmp_path / "data", **private) as client:
        client.create_session("fake", id="kept").run("SAY apple").result()

    async def again():
        async def allow(_):
            return True

        async with aio.embedded(data_dir=tmp_path / "data", **private) as client:
            run = await (await client.session("kept")).run("PERMIT true\nRECALL", on_permission=allow)
            return (await run.result()).output_text

    said = anyio.run(again)
    assert "allowed" in said and "apple" in said
    assert set(psutil.Process().children()) <= before


def test_an_embedded_server_that_cannot_start_says_why(private):
    private["config"].write_text("[limits]\nidle_second = 1\n")
    with pytest.raises(sandlot.ServerStartError, match="idle_second"), sandlot.embedded(**private):
        pass


def test_the_cause_of_an_internal_error_outlives_an_embedded_server(private, tmp_path, caplog):
    (tmp_path / "sitecustomize.py").write_text(
        "from sandlot_server.agents.catalog import Catalog\nCatalog.get = lambda *_: 1 / 0\n"
    )
    private["env"] |= {"PYTHONPATH": str(tmp_path)}
    with pytest.raises(sandlot.SandlotError, match="its log"), sandlot.embedded(**private) as client:
        client.create_session("fake")
    assert "ZeroDivisionError" in caplog.text


def test_an_embedded_server_leaves_a_replicas_variables_behind(private):
    private["env"] |= {"SANDLOT_STORE": "postgresql://127.0.0.1:1/none", "SANDLOT_ADVERTISE": "127.0.0.1:1"}
    with sandlot.embedded(**private) as client:
        assert list(client.sessions()) == []


def test_an_embedded_server_dies_with_its_program_and_leaves_no_files(private, tmp_path):
    program = "import sandlot\nwith sandlot.embedded() as client: print(client.address); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-uc", program], env=private["env"], **pipes) as parent:
        folder = Path(parent.stdout.readline().strip().removeprefix("unix:")).parent
        [server] = psutil.Process(parent.pid).children()
        assert folder.exists()
        parent.kill()
    until(lambda: not folder.exists())
    until(lambda: has_ended(server))


LEAVES_STREAMS_OPEN = """
import asyncio, sys
from sandlot import aio

async def main(clients):
    async with aio.connect(sys.argv[1], token=sys.argv[2]) as client:
        clients.append(client)  # which keeps gRPC's poller alive into the next loop
        session = await client.session(sys.argv[3])
        for watch in (watches := [session.watch() for _ in range(10)]):
            await anext(watch)
        await watches[0].aclose()

clients = []
for _ in range(60):
    asyncio.run(main(clients))
"""


def test_one_event_loop_after_another_logs_nothing(server):
    command = [sys.executable, "-c", LEAVES_STREAMS_OPEN, server.address, server.token, server.session().id]
    done = subprocess.run(command, capture_output=True, text=True, env={})
    assert (done.returncode, done.stderr) == (0, "")


def test_every_duration_is_seconds_or_a_timedelta(connect, server):
    client = connect(server)
    for given in 60, 60.0, timedelta(minutes=1):
        assert client.create_token(ttl=given).expire_time.seconds > 0
        session = client.create_session("fake", permission_policy={"timeout": given})
        assert session.info.permission_policy.timeout.seconds == 60
        assert session.sandbox().exec("echo ran", timeout=given).stdout == "ran\n"
    with pytest.raises(sandlot.InvalidArgument, match="number of seconds"):
        client.create_token(ttl="60s")
