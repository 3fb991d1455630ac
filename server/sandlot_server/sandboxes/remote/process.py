"""A process in a remote sandbox. If the connection is lost it counts as killed, and the helper kills it."""

import contextlib
import signal
from typing import Any

import anyio
from anyio.abc import ByteSendStream

from sandlot_server.errors import SandlotError
from sandlot_server.sandboxes import commands
from sandlot_server.sandboxes.contract import Command, TerminalSize
from sandlot_server.sandboxes.local.pipes import END_OF_FILE_KEY
from sandlot_server.sandboxes.remote.connection import Connection
from sandlot_server.sandboxes.remote.link import Channel

_KILL_SECONDS = 30  # a helper can be stopped or replaced by what runs beside it


async def start_process(connection: Connection, command: Command) -> "RemoteProcess":
    with anyio.CancelScope(shield=True, deadline=anyio.current_time() + _KILL_SECONDS) as waiting:
        channel = connection.open(
            "spawn",
            argv=[str(word) for word in command.argv],
            env=dict(command.env),
            cwd=command.cwd,
            session_id=command.session_id,
            terminal=command.terminal,
        )
        await connection.result(channel, object)
    if waiting.cancelled_caught:
        await connection.aclose()
        raise connection.lost()
    process = RemoteProcess(connection, channel.number, command.terminal)
    try:
        await anyio.lowlevel.checkpoint_if_cancelled()
    except BaseException:
        await process.aclose()
        raise
    return process


class _TerminalInput(ByteSendStream):
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    async def send(self, item: bytes) -> None:
        await self._channel.send(item)

    async def aclose(self) -> None:
        with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            await self.send(END_OF_FILE_KEY)


class RemoteProcess:
    def __init__(self, connection: Connection, number: int, terminal: TerminalSize | None) -> None:
        self._connection, self._number, self._terminal = connection, number, terminal
        self._input = connection.open("stdin", process=number)
        self.stdin: ByteSendStream = _TerminalInput(self._input) if terminal else self._input
        self.stdout = connection.open("output", process=number, name="stdout")
        self.stderr = connection.open("output", process=number, name="stderr")
        self._exit = connection.open("wait", process=number)
        self._killed = False

    async def _ask(self, do: str, **fields: Any) -> None:
        if not self._killed:
            with contextlib.suppress(SandlotError):
                await self._connection.call(do, object, process=self._number, **fields)

    async def signal(self, number: int) -> None:
        commands.check_signal(number)
        await self._ask("signal", number=number)

    async def resize(self, size: TerminalSize) -> None:
        commands.check_resize(self._terminal, size)
        await self._ask("resize", size=size)

    async def wait(self) -> int:
        try:
            return max(-signal.NSIG, min(await self._connection.result(self._exit, int), 255))
        except SandlotError:
            return -signal.SIGKILL.value

    async def kill(self) -> None:
        with anyio.move_on_after(_KILL_SECONDS, shield=True) as waiting:
            await self._ask("kill")
            await self.wait()
        if waiting.cancelled_caught:
            await self._connection.aclose()
        self._killed = True

    async def aclose(self) -> None:
        await self.kill()
        self._connection.open("release", process=self._number).close()
        for channel in (self._input, self.stdout, self.stderr):
            channel.close()
