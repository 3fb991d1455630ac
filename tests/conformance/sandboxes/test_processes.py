import signal
from contextlib import aclosing

import anyio
import psutil
import pytest

from sandlot_server.errors import FailedPrecondition, InvalidArgument, SandlotError
from sandlot_server.sandboxes.contract import Command, TerminalSize
from tests.support.sandboxes import Sleepers, drain, read_until, run, shell, until

pytestmark = pytest.mark.anyio


async def test_streams_are_separate_and_the_exit_code_is_kept(sandbox):
    assert await run(sandbox, "echo out; echo err >&2; exit 7") == (7, "out\n", "err\n")


async def test_every_byte_goes_in_and_comes_out(sandbox):
    data = bytes(range(256)) * 20_000

    async with (
        aclosing(await sandbox.spawn(Command(["cat"], {}))) as process,
        anyio.create_task_group() as tasks,
    ):

        async def feed():
            await process.stdin.send(data)
            await process.stdin.aclose()

        tasks.start_soon(feed)
        assert await drain(process.stdout) == data
        assert await process.wait() == 0


async def test_a_writer_waits_for_a_reader_that_does_not_read(sandbox):
    line = "echo ready >&2; head -c 40000000 /dev/zero; touch done; echo end >&2"
    async with aclosing(await sandbox.spawn(shell(line))) as process:
        await read_until(process.stderr, b"ready")
        with anyio.move_on_after(0.3) as waited:
            await process.stderr.receive()
        assert waited.cancelled_caught
        assert await sandbox.files.list("") == []
        assert sum([len(chunk) async for chunk in process.stdout]) == 40_000_000


async def test_the_environment_holds_nothing_of_the_servers(sandbox):
    result = await run(sandbox, "env", {"GIVEN": "a b\n'c'"}, session_id="one")
    assert "server-secret" not in result.stdout
    assert "GIVEN=a b\n'c'\n" in result.stdout
    assert f"HOME={(await sandbox.home('one')).path}\n" in result.stdout


async def test_a_child_inherits_no_descriptor(sandbox):
    line = "for n in 3 4 5 6 7 8 9; do (: <&$n) 2>/dev/null && echo $n; done; echo end"
    assert (await run(sandbox, line)).stdout == "end\n"


async def test_it_runs_in_the_workspace_or_a_folder_of_it(sandbox):
    await sandbox.files.mkdir("a b")
    assert (await run(sandbox, "pwd")).stdout == f"{sandbox.workspace}\n"
    assert (await run(sandbox, "pwd", cwd="a b")).stdout == f"{sandbox.workspace}/a b\n"
    with pytest.raises(InvalidArgument, match="missing"):
        await run(sandbox, "pwd", cwd="missing")


async def test_a_missing_program_is_named(sandbox):
    try:
        async with aclosing(await sandbox.spawn(Command(["no-such-program"], {}))) as process:
            assert await process.wait() != 0
            complaint = (await drain(process.stderr)).decode()
    except SandlotError as error:
        complaint = error.message
    assert "no-such-program" in complaint or "No such file" in complaint  # podman's init leaves out the name


@pytest.mark.parametrize("command", [Command([], {}), Command(["a\0"], {}), Command(["true"], {"A=B": ""})])
async def test_a_malformed_command_is_refused(sandbox, command):
    with pytest.raises(InvalidArgument):
        await sandbox.spawn(command)


async def test_a_signal_reaches_the_process_itself(sandbox):
    line = "trap 'echo caught; exit 5' USR1; echo ready; while :; do sleep 0.02; done"
    async with aclosing(await sandbox.spawn(shell(line))) as process:
        await read_until(process.stdout, b"ready")
        await process.signal(signal.SIGUSR1)
        assert await process.wait() == 5
        assert b"caught" in await read_until(process.stdout, b"\n")
        await process.signal(signal.SIGKILL)


async def test_death_by_signal_is_negative(sandbox):
    async with aclosing(await sandbox.spawn(shell("echo ready; exec sleep 600"))) as process:
        await read_until(process.stdout, b"ready")
        await process.signal(signal.SIGTERM)
        assert await process.wait() == -signal.SIGTERM


async def test_kill_ends_the_whole_tree_even_while_cancelled_and_keeps_the_output(sandbox):
    sleepers = Sleepers()
    async with aclosing(await sandbox.spawn(shell(f"echo before; {sleepers.line}"))) as process:
        await sleepers.started()
        with anyio.CancelScope() as scope:
            scope.cancel()
            await process.kill()
        assert sleepers.alive() == []
        await process.kill()
        assert await process.wait() == -signal.SIGKILL
        assert await drain(process.stdout) == b"before\n"


async def test_a_child_that_holds_the_pipes_neither_delays_wait_nor_survives(sandbox):
    sleepers = Sleepers()
    async with aclosing(await sandbox.spawn(shell(f"({sleepers.line}) & read _; exit 3"))) as process:
        await sleepers.started()
        await process.stdin.send(b"\n")
        assert await process.wait() == 3
    assert sleepers.alive() == []


async def test_killing_one_process_leaves_the_others(sandbox):
    async with aclosing(await sandbox.spawn(Command(["cat"], {}))) as other:
        await run(sandbox, "sleep 600 &")
        await other.stdin.send(b"still here")
        await read_until(other.stdout, b"still here")


async def test_a_cancel_before_or_during_the_start_leaves_nothing(sandbox):
    sleepers = Sleepers()
    for delay in (0, 0.0005, 0.002, 0.01, 0.05):
        with anyio.move_on_after(delay):
            await (await sandbox.spawn(shell(f"touch ran-{delay}; {sleepers.line}"))).aclose()
        assert sleepers.alive() == []
    assert "ran-0" not in [info.path for info in await sandbox.files.list("")]


async def test_no_descriptor_leaks(sandbox):
    await run(sandbox, "true")
    before = psutil.Process().num_fds()
    for _ in range(5):
        await run(sandbox, "true")
    await until(lambda: psutil.Process().num_fds() <= before + 1)  # an engine's client may keep a connection


async def test_a_terminal_has_a_size_that_can_change_and_takes_control_keys(sandbox):
    line = (
        "trap 'echo inter\"\"rupted' INT; echo ready >&2; while read _ || read _; do stty size; done; exit 4"
    )
    async with aclosing(await sandbox.spawn(shell(line, terminal=TerminalSize(24, 80)))) as process:
        await read_until(process.stdout, b"ready")
        await process.stdin.send(b"\n")
        await read_until(process.stdout, b"24 80")
        await process.resize(TerminalSize(50, 132))
        await process.stdin.send(b"\n")
        await read_until(process.stdout, b"50 132")
        await process.stdin.send(b"\x03")
        await process.stdin.send(b"\n")
        await read_until(process.stdout, b"interrupted")


async def test_closing_a_terminals_input_ends_its_reader(sandbox):
    async with aclosing(
        await sandbox.spawn(shell("echo ready; cat", terminal=TerminalSize(24, 80)))
    ) as process:
        await read_until(process.stdout, b"ready")
        await process.stdin.aclose()
        assert await process.wait() == 0
        await drain(process.stdout)
        assert await drain(process.stderr) == b""
        await process.resize(TerminalSize(1, 1))


async def test_only_a_terminal_can_be_resized(sandbox):
    async with aclosing(await sandbox.spawn(Command(["cat"], {}))) as process:
        with pytest.raises(FailedPrecondition, match="no terminal"):
            await process.resize(TerminalSize(24, 80))
