"""What is written once on top of the contract: one-shot commands and archives."""

import anyio
import pytest

from sandlot_server.sandboxes.one_shot import run_command
from sandlot_server.workspaces.archives import pack, unpack
from tests.support.sandboxes import Sleepers, shell

pytestmark = pytest.mark.anyio


async def test_a_command_that_reads_its_input_ends(sandbox):
    result = await run_command(sandbox, shell("cat; echo out; echo err >&2; exit 3"))
    assert (result.exit_code, result.stdout, result.stderr) == (3, "out\n", "err\n")
    assert not (result.timed_out or result.truncated)


async def test_a_timeout_keeps_both_streams(sandbox):
    for seconds in (0.5, 5, 30):  # on a busy machine, the first may come before any output
        result = await run_command(sandbox, shell("echo out; echo err >&2; sleep 600"), seconds=seconds)
        if result.stderr:
            break
    assert (result.timed_out, result.exit_code, result.stdout, result.stderr) == (True, 137, "out\n", "err\n")


async def test_long_output_keeps_its_start_and_its_end(sandbox):
    line = "echo first; head -c 3000000 /dev/zero; echo final"
    result = await run_command(sandbox, shell(line), max_output_bytes=12)
    assert (result.truncated, result.stdout) == (True, "first\n\n[3000000 bytes left out]\nfinal\n")


async def test_a_cancel_kills_the_whole_tree(sandbox):
    sleepers = Sleepers()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run_command, sandbox, shell(sleepers.line))
        await sleepers.started()
        tasks.cancel_scope.cancel()
    assert sleepers.alive() == []


async def test_a_command_that_is_already_cancelled_never_starts(sandbox):
    with anyio.CancelScope() as scope:
        scope.cancel()
        await run_command(sandbox, shell("touch started"))
    assert (await run_command(sandbox, shell("ls"))).stdout == ""


async def test_an_archive_keeps_files_modes_and_links(sandbox, tmp_path):
    line = "mkdir -p a/empty; echo 'echo ran' > a/run; chmod 755 a/run; ln -s run a/link; seq 99999 > a/long"
    await run_command(sandbox, shell(line))
    await unpack(sandbox.files, "b", pack(sandbox.files, "a"), tmp_path, 1 << 20)
    result = await run_command(sandbox, shell("cmp a/long b/long && ls b/empty && b/link; readlink b/link"))
    assert result.stdout == "ran\nrun\n"
