"""What is special to `host`: its environment, and what happens when a keeper itself dies."""

import signal
import subprocess
from contextlib import aclosing

import psutil
import pytest

from sandlot import v1 as pb
from sandlot_server.sandboxes.local.strays import MARK_VARIABLE
from tests.support.processes import has_ended
from tests.support.sandboxes import Sleepers, read_until, run, shell, until, workspaces_in

pytestmark = pytest.mark.anyio


@pytest.fixture
async def sandbox(tmp_path):
    environ = {"HTTPS_PROXY": "http://127.0.0.1:9", "NO_PROXY": "corp", "TZ": "UTC", "AWS_SECRET": "secret"}
    async with workspaces_in(tmp_path, environ) as workspaces:
        yield await workspaces.open((await workspaces.create(pb.Sandbox())).id)


async def start_with_keeper(sandbox, line):
    process = await sandbox.spawn(shell(f"echo $PPID; {line}"))
    return process, psutil.Process(int(await read_until(process.stdout, b"\n")))


async def test_the_environment_is_an_allow_list_and_loopback_skips_the_proxy(sandbox):
    env = dict(line.split("=", 1) for line in (await run(sandbox, "env")).stdout.splitlines())
    from_shell = {"PWD", "SHLVL", "_"}
    expected = {"PATH", "HOME", "LANG", "TZ", "HTTPS_PROXY", "NO_PROXY", "no_proxy", MARK_VARIABLE}
    assert env.keys() - from_shell == expected | {"NODE_USE_ENV_PROXY"}
    assert env["no_proxy"] == "corp,localhost,127.0.0.1,::1"


async def test_a_broken_pipe_ends_a_writer_as_in_a_shell(sandbox):
    assert await run(sandbox, "yes | head -n 1") == (0, "y\n", "")


async def test_a_keeper_shrugs_off_a_polite_kill(sandbox):
    process, keeper = await start_with_keeper(sandbox, "read _; exit 3")
    async with aclosing(process):
        keeper.terminate()
        await process.stdin.send(b"\n")
        assert await process.wait() == 3


async def test_the_tree_of_a_killed_keeper_is_found_by_its_mark(sandbox):
    sleepers = Sleepers()
    process, keeper = await start_with_keeper(sandbox, sleepers.line.replace("env -i", ""))
    async with aclosing(process):
        await sleepers.started()
        keeper.kill()
        assert await process.wait() == -signal.SIGKILL
    assert sleepers.alive() == []


async def test_the_keeper_program_is_started_again_if_it_dies(sandbox):
    process, keeper = await start_with_keeper(sandbox, "cat")
    async with aclosing(process):
        program = keeper.parent()
        program.kill()
        await until(lambda: has_ended(program))
        assert (await run(sandbox, "echo again")).stdout == "again\n"
        await process.stdin.send(b"unharmed")
        await read_until(process.stdout, b"unharmed")


async def test_a_restart_ends_what_bears_its_mark_and_nothing_else(tmp_path):
    killed = workspaces_in(tmp_path)
    await killed.__aenter__()
    await killed.open((await killed.create(pb.Sandbox(id="box"))).id)
    marks = [f"{(await killed.get('box')).external_id}-1", "sandlot-of-another-server-1"]
    ours, theirs = (subprocess.Popen(["/bin/sleep", "60"], env={MARK_VARIABLE: mark}) for mark in marks)
    try:
        async with workspaces_in(tmp_path):
            assert (ours.poll(), theirs.poll()) == (-signal.SIGKILL, None)
    finally:
        for process in (ours, theirs):
            process.kill()
            process.wait()
