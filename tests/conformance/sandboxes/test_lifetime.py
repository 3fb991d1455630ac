import json
import shutil
import subprocess
import sys
from contextlib import aclosing
from pathlib import Path

import anyio
import psutil
import pytest

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition, NotFound
from tests.support.processes import has_ended
from tests.support.sandboxes import Sleepers, drain, run, shell, until, workspaces_in

pytestmark = pytest.mark.anyio

SERVER = """
import anyio, json, pathlib, sys
from sandlot import v1 as pb
from tests.support.sandboxes import shell, workspaces_in

async def main(data_dir, environ, config, fields, line):
    async with workspaces_in(pathlib.Path(data_dir), environ, **config) as workspaces:
        await workspaces.create(pb.Sandbox(id="box", **fields))
        await (await workspaces.open("box")).spawn(shell(line))
        await anyio.sleep(120)

anyio.run(main, *json.loads(sys.argv[1]))
"""


async def test_files_and_commands_see_the_same_workspace_and_home(sandbox):
    home = await sandbox.home("one")
    await sandbox.files.write("in/a", b"workspace ")
    await home.files.write(".state/b", b"home")
    await run(sandbox, "cat in/a ~/.state/b > out", session_id="one")
    assert await drain(sandbox.files.read("out")) == b"workspace home"


async def test_suspend_ends_processes_and_keeps_files(workspaces, create):
    sandbox_id, sandbox = await create()
    sleepers = Sleepers()
    async with aclosing(await sandbox.spawn(shell(f"echo a > a; echo b > ~/b; {sleepers.line}"))):
        await sleepers.started()
        assert (await workspaces.get(sandbox_id)).state == pb.Sandbox.RUNNING
        for _ in range(2):
            assert (await workspaces.suspend(sandbox_id)).state == pb.Sandbox.SUSPENDED
        assert sleepers.alive() == []
    with pytest.raises(FailedPrecondition, match="suspended"):
        await run(sandbox, "true")
    assert (await run(await workspaces.open(sandbox_id), "cat a ~/b")).stdout == "a\nb\n"


async def test_destroy_is_repeatable_and_leaves_nothing(workspaces, create):
    sandbox_id, sandbox = await create()
    sleepers = Sleepers()
    async with aclosing(await sandbox.spawn(shell(f"mkdir -p a/b; chmod 500 a; {sleepers.line}"))):
        await sleepers.started()
        for _ in range(2):
            await workspaces.destroy(sandbox_id)
        assert sleepers.alive() == []
    assert not Path(sandbox.workspace).parent.exists()
    with pytest.raises(NotFound):
        await workspaces.open(sandbox_id)


async def test_gone_is_an_answer(workspaces, create, place):
    sandbox_id, sandbox = await create()
    await workspaces.suspend(sandbox_id)
    if place.cloud:
        place.cloud.clear()
    else:
        shutil.rmtree(sandbox.workspace)
    with pytest.raises(FailedPrecondition, match="is gone"):
        await workspaces.open(sandbox_id)
    assert (await workspaces.get(sandbox_id)).state == pb.Sandbox.GONE
    await workspaces.destroy(sandbox_id)


async def test_nothing_outlives_a_killed_server_and_the_next_finds_the_sandbox(place, data_dir):
    sleepers = Sleepers()
    line = f"echo kept > a; {sleepers.line}"
    arguments = json.dumps([str(data_dir), place.environ, dict(place.config), place.fields, line])
    root = Path(__file__).parents[3]
    with subprocess.Popen(
        [sys.executable, "-c", SERVER, arguments], env={"HOME": str(data_dir), **place.environ}, cwd=root
    ) as server:
        try:
            await sleepers.started()
            children = psutil.Process(server.pid).children(recursive=True)
        finally:
            server.kill()
    await until(lambda: all(map(has_ended, children)))  # these need no restart
    async with workspaces_in(data_dir, place.environ, **place.config) as workspaces:
        assert sleepers.alive() == []
        assert (await run(await workspaces.open("box"), "cat a")).stdout == "kept\n"


async def test_a_service_is_exposed_inside_and_a_port_inside_is_dialled(sandbox):
    async def shout(stream):
        await stream.send((await stream.receive()).upper())

    async with sandbox.expose(shout) as port:
        line = f"exec 3<>/dev/tcp/127.0.0.1/{port}; echo inside >&3; cat <&3"
        assert (await run(sandbox, f"bash -c '{line}'")).stdout == "INSIDE\n"
        async with await sandbox.dial(port) as stream:
            await stream.send(b"outside")
            assert await stream.receive() == b"OUTSIDE"
            with pytest.raises(anyio.EndOfStream):
                await stream.receive()
    with pytest.raises(OSError, match="Nothing in the sandbox answers"):
        await sandbox.dial(port)
