"""The real agentOS. `make test-agentos` installs it."""

import signal
import socket
from contextlib import aclosing
from pathlib import Path

import psutil
import pytest

from sandlot import v1 as pb
from sandlot_server.errors import InvalidArgument, PermissionDenied
from sandlot_server.sandboxes.contract import Command, TerminalSize
from sandlot_server.sandboxes.one_shot import run_command
from tests.support.archives import download, upload
from tests.support.driver import ALLOW_ALL, refused
from tests.support.sandboxes import drain, read_until, run, shell, workspaces_in
from tests.support.server import bare_environment, until

pytestmark = [pytest.mark.agentos, pytest.mark.anyio]


def vms(pid=None):
    return [child for child in psutil.Process(pid).children(recursive=True) if "agentos" in child.name()]


@pytest.fixture
async def workspaces(tmp_path):
    environ = bare_environment(tmp_path) | {"ANTHROPIC_API_KEY": "server-secret"}
    async with workspaces_in(tmp_path / "data", environ) as workspaces:
        await workspaces.create(pb.Sandbox(id="box", provider="agentos"))
        yield workspaces


@pytest.fixture
async def sandbox(workspaces):
    return await workspaces.open("box")


async def test_streams_exit_code_and_environment(sandbox):
    result = await run(sandbox, "env; echo err >&2; exit 7", {"GIVEN": "a b"})
    assert (result.code, result.stderr) == (7, "err\n")
    assert "GIVEN=a b\n" in result.stdout
    assert "server-secret" not in result.stdout
    assert "SANDLOT" not in result.stdout


async def test_every_byte_goes_in_and_comes_out(sandbox):
    data = bytes(range(256)) * 100
    async with aclosing(await sandbox.spawn(Command(["cat"], {}))) as process:
        await process.stdin.send(data)
        await process.stdin.aclose()
        assert await drain(process.stdout) == data


async def test_the_workspace_and_home_are_shared_with_files_and_outlast_a_suspend(workspaces, sandbox):
    await sandbox.files.write("in", b"\xff\0")
    assert (await run(sandbox, "mkdir d; cat in > d/out; echo home > ~/b")).code == 0
    for _ in range(2):
        await workspaces.suspend("box")
    sandbox = await workspaces.open("box")
    assert await drain(sandbox.files.read("d/out")) == b"\xff\0"
    assert (await run(sandbox, "cat ~/b")).stdout == "home\n"


async def test_other_files_and_this_machines_ports_are_out_of_reach(sandbox, tmp_path):
    (tmp_path / "secret").write_text("stolen")
    await sandbox.files.link("link", str(tmp_path / "secret"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connect = (
            f"require('net').connect({listener.getsockname()[1]}, '127.0.0.1')"
            ".on('connect', () => process.exit(0)).on('error', () => console.log('refused'))"
        )
        result = await run(sandbox, f'cat link {tmp_path}/secret; node -e "{connect}"')
    assert result.stdout == "refused\n"


async def test_a_signal_reaches_the_command(sandbox):
    async with aclosing(await sandbox.spawn(shell("echo ready; sleep 600"))) as process:
        await read_until(process.stdout, b"ready")
        await process.signal(signal.SIGTERM)
        assert await process.wait() == -signal.SIGTERM


async def test_kill_keeps_the_output_and_leaves_no_process(sandbox):
    async with aclosing(
        await sandbox.spawn(shell("echo before >&2; echo ready; sleep 600 & sleep 600"))
    ) as process:
        await read_until(process.stdout, b"ready")
        assert (started := vms())
        await process.kill()
        assert not any(each.is_running() for each in started)
        assert await drain(process.stderr) == b"before\n"


async def test_output_is_capped_and_a_missing_program_is_named(sandbox):
    result = await run_command(sandbox, shell("head -c 200000 /dev/zero"), max_output_bytes=1000)
    assert result.truncated
    assert "199000 bytes left out" in result.stdout
    result = await run_command(sandbox, Command(["no-such-program"], {}))
    assert result.exit_code != 0
    assert "no-such-program" in result.stderr


async def test_what_it_lacks_is_refused(workspaces, sandbox, tmp_path):
    with pytest.raises(InvalidArgument, match="no terminals"):
        await sandbox.spawn(shell("true", terminal=TerminalSize(24, 80)))
    around = await workspaces.create(pb.Sandbox(provider="agentos", workspace=str(tmp_path)))
    with pytest.raises(PermissionDenied, match="cannot hide"):
        await workspaces.open(around.id)


@pytest.fixture
def session(server):
    return server.session("builtin", sandbox={"provider": "agentos"}, permission_policy=ALLOW_ALL)


def test_the_builtin_agent_runs_commands_and_edits_files_in_it(session):
    result = session.run(
        "WRITE a.txt one\nEDIT a.txt one two\nRUN cat a.txt > b.txt; printenv HOSTNAME; exit 3"
    )
    command = result.items("tool_call")[-1].tool_call
    assert result.outcome == "COMPLETED"
    assert ("agentos" in command.output, command.command.exit_code) == (True, 3)
    assert [change.path for change in result.turn.file_changes] == ["a.txt", "b.txt"]
    session.call("SuspendSession")
    assert "two" in session.ask("READ b.txt")


def test_cancelling_a_turn_ends_its_vm(server, session):
    turn = session.start("RUN echo began > began; sleep 600")
    until(Path(session.get().cwd, "began").exists)
    assert (started := vms(server.process.pid))
    assert session.finish(session.call("CancelTurn", turn_id=turn.id)).outcome == "CANCELLED"
    assert not any(each.is_running() for each in started)


def test_any_other_agent_is_refused(server, session):
    sandbox, archive = {"provider": "agentos"}, download(server.session())
    for attempt in (
        lambda: server.session(sandbox=sandbox),
        lambda: session.update(agent="fake"),
        lambda: session.update(retry_policy={"fallbacks": [{"agent": "fake"}]}),
        lambda: upload(server, archive, id="moved", sandbox=sandbox),
    ):
        with refused("INVALID_ARGUMENT", "UNSUPPORTED_FEATURE", "runs no native programs"):
            attempt()
