"""Runs an environment's scripts, with the network rule and the secrets that its agents do not get."""

import codecs
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import IO

import anyio
from anyio.abc import ByteReceiveStream

from sandlot import v1 as pb
from sandlot_server.config.merging import laid_over
from sandlot_server.errors import FailedPrecondition, InvalidArgument, ResourceExhausted, first_cause
from sandlot_server.masking.masker import Masker
from sandlot_server.sandboxes.commands import shell_argv, shell_exit_code
from sandlot_server.sandboxes.contract import SET_UP, Command, Sandbox
from sandlot_server.scoping import bare, project_of, scoped
from sandlot_server.workspaces.access import grant_access
from sandlot_server.workspaces.manager import Workspaces

_TAIL_CHARS = 700  # an error's message must fit a call's trailers
_PIECE_BYTES = 256 << 10


class ScriptFailed(FailedPrecondition):
    def __init__(self, message: str, exit_code: int | None) -> None:
        super().__init__("BUILD_FAILED", message)
        self.exit_code = exit_code


def settings_for(environment: pb.Environment, sandbox: pb.Sandbox) -> pb.Sandbox:
    """Of a sandbox like that one, but with the scripts' network rule."""
    rule = pb.Sandbox(network=environment.setup_network, allowed_hosts=environment.setup_allowed_hosts)
    return laid_over(sandbox, rule, ["id", "workspace", "allowed_hosts", "labels"])


def check_network(environment: pb.Environment, sandbox: pb.Sandbox, provider: pb.Provider) -> None:
    """On another machine the scripts run in the session's own sandbox, which can be opened but not closed."""
    rules = (
        provider.networks if provider.local_workspace or sandbox.network != sandbox.OPEN else [sandbox.OPEN]
    )
    if environment.setup_network not in rules:
        raise InvalidArgument(
            "NOT_ENFORCEABLE",
            f"This sandbox of the provider {provider.id!r} cannot enforce the setup_network "
            f"{pb.Sandbox.Network.Name(environment.setup_network)}. Use OPEN, or bubblewrap or docker.",
        )


@asynccontextmanager
async def temporary_sandbox(
    workspaces: Workspaces, environment: pb.Environment, like: pb.Sandbox, folder: str = ""
) -> AsyncIterator[pb.Sandbox]:
    asked = settings_for(environment, like)
    asked.id = scoped(project_of(environment.id), f"sbx_{secrets.token_hex(10)}")
    with anyio.CancelScope(shield=True):
        record = await workspaces.create(asked, cwd=folder, owner=SET_UP, built=True)
    try:
        yield record
    finally:
        with anyio.CancelScope(shield=True):
            await workspaces.destroy(record.id)


async def run_script(
    workspaces: Workspaces,
    environment: pb.Environment,
    name: str,
    record: pb.Sandbox,
    masker: Masker,
    write: Callable[[str], None],
) -> None:
    """Nothing that it started runs on, and nothing that it wrote outside the workspace stays."""
    tail, seconds = "", environment.setup_timeout.ToNanoseconds() / 1e9

    def show(text: str) -> None:
        nonlocal tail
        tail = (tail + text)[-_TAIL_CHARS:]
        write(text)

    async def read(stream: ByteReceiveStream) -> None:
        decoder, held = codecs.getincrementaldecoder("utf-8")(errors="replace"), ""
        async for data in stream:
            shown, held = masker.stream(held + decoder.decode(data))
            show(shown)
        show(masker.fragment(held))

    rule = laid_over(record, settings_for(environment, record), ["allowed_hosts"])
    async with (
        workspaces.hold(record.id) as sandbox,
        grant_access(
            sandbox,
            rule,
            SET_UP,
            lambda notice: show(f"{notice.message}\n"),
            workspaces.site.environ,
            any_name=rule.network == rule.OPEN != record.network,
        ) as access,
    ):
        env = access.variables({"CI": "true", **environment.env, **environment.setup_secrets})
        argv = shell_argv(f"exec 2>&1; set -e; {getattr(environment, name)}")
        process = await sandbox.spawn(Command(argv, env, session_id=SET_UP))
        try:
            async with anyio.create_task_group() as readers:
                readers.start_soon(read, process.stdout)
                readers.start_soon(read, process.stderr)
                with anyio.move_on_after(seconds) as timer:
                    await process.stdin.aclose()
                    await process.wait()
                await process.kill()
            code = shell_exit_code(await process.wait())
        except ExceptionGroup as group:
            raise first_cause(group) from None
        finally:
            with anyio.CancelScope(shield=True):
                await process.aclose()
                if record.owner_session_id != SET_UP:
                    await workspaces.forget(record.id, SET_UP)
    if code or timer.cancelled_caught:
        how = (
            f"took over {seconds:g} s (setup_timeout)"
            if timer.cancelled_caught
            else f"exited with code {code}"
        )
        ending = f" Its output ended:\n{tail.strip()}" if tail.strip() else ""
        message = f"The {name} script of the environment {bare(environment.id)!r} {how}.{ending}"
        raise ScriptFailed(message, None if timer.cancelled_caught else code)


async def pipe(sandbox: Sandbox, command: Command, file: IO[bytes], *, max_bytes: int | None = None) -> None:
    """Gives a command that file as its input or, with `max_bytes`, puts its output there."""

    async def feed() -> None:
        with suppress(anyio.BrokenResourceError, BrokenPipeError):  # its exit code tells
            while max_bytes is None and (piece := await anyio.to_thread.run_sync(file.read, _PIECE_BYTES)):
                await process.stdin.send(piece)
            await process.stdin.aclose()

    async def read_errors() -> None:
        async for data in process.stderr:
            errors[:] = (errors + data)[-500:]

    process, errors = await sandbox.spawn(command), bytearray()
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(feed)
            tasks.start_soon(read_errors)
            async for data in process.stdout:
                if max_bytes is not None and file.write(data) and file.tell() > max_bytes:
                    cause = f"The commits take over {max_bytes} bytes. Raise checkpoints.max_bytes."
                    raise ResourceExhausted("PUSH_TOO_LARGE", cause)
        if await process.wait():
            said = errors.decode(errors="replace").strip()
            raise FailedPrecondition("SANDBOX_FAILED", f"{command.argv[0]} failed in the sandbox: {said}")
    except ExceptionGroup as group:
        raise first_cause(group) from None
    finally:
        with anyio.CancelScope(shield=True):
            await process.aclose()
