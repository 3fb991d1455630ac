"""A sandbox on another machine. After its connection is lost, the next use makes a new one."""

import contextlib
import errno
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import IO, Any

import anyio
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteReceiveStream

from sandlot_server.concurrency import in_background
from sandlot_server.errors import FailedPrecondition, first_cause
from sandlot_server.sandboxes import commands
from sandlot_server.sandboxes.contract import Command, Findings, Home, Process, Survey
from sandlot_server.sandboxes.remote import checkpoints
from sandlot_server.sandboxes.remote.connection import Connection
from sandlot_server.sandboxes.remote.files import RemoteFiles
from sandlot_server.sandboxes.remote.link import Channel, Json
from sandlot_server.sandboxes.remote.process import start_process

log = logging.getLogger(__name__)

_MAX_CONNECTIONS = 512  # twice what an honest helper lets through
_CLOSE_SECONDS = 5
_HUNG_UP = (anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.EndOfStream)


class RemoteSandbox:
    def __init__(self, workspace: str, start: Callable[[], Awaitable[Connection]]) -> None:
        self.workspace = workspace
        self.files = RemoteFiles(self.connect, None)
        self._start = start
        self._connection: Connection | None = None
        self._connecting = anyio.Lock(fast_acquire=True)
        self._stopped = False
        self._kill_reports: Channel | None = None
        self._memory_kills = 0

    async def connect(self) -> Connection:
        async with self._connecting:
            if self._stopped:
                raise FailedPrecondition(
                    "SANDBOX_SUSPENDED", "The sandbox has just been suspended. Try again."
                )
            if self._connection is None or self._connection.link.ended:
                self._connection = await self._start()
                self._kill_reports = self._connection.open("memory_kills")
            return self._connection

    async def stop(self) -> None:
        self._stopped = True
        async with self._connecting:
            if self._connection:
                await self._connection.aclose()

    async def home(self, session_id: str) -> Home:
        path = await (await self.connect()).call("home", str, session_id=session_id)
        return Home(path, RemoteFiles(self.connect, session_id))

    async def survey(self, survey: Survey) -> Findings:
        return await (await self.connect()).call("survey", Findings, **vars(survey))

    async def spawn(self, command: Command) -> Process:
        await anyio.lowlevel.checkpoint_if_cancelled()
        commands.check(command)
        return await start_process(await self.connect(), command)

    async def ask_checkpoints(self, request: Json, file: IO[bytes] | None, max_bytes: int) -> Any:
        """Has the helper's checkpoint engine answer a request."""
        connection = await self.connect()
        async with connection.open("checkpoints") as channel:
            reply = await checkpoints.ask(channel, request, file, max_bytes)
            await connection.result(channel, object)
        return checkpoints.value_of(reply)

    async def memory_kills(self) -> int:
        if self._kill_reports:
            self._memory_kills = min(self._memory_kills + len(self._kill_reports.receive_nowait()), 1 << 30)
        return self._memory_kills

    async def dial(self, port: int) -> ByteStream:
        channel = (await self.connect()).open("dial", port=port)
        try:
            await channel.receive(1)
        except BaseException as error:
            channel.close()
            if isinstance(error, anyio.EndOfStream):
                raise OSError(errno.ECONNREFUSED, f"Nothing in the sandbox answers on port {port}") from None
            raise
        return channel

    @contextlib.asynccontextmanager
    async def expose(self, serve: Callable[[ByteStream], Awaitable[None]]) -> AsyncIterator[int]:
        connection = await self.connect()
        async with connection.open("expose") as listener:
            try:
                port = int.from_bytes(await BufferedByteReceiveStream(listener).receive_exactly(2))
            except anyio.IncompleteRead:
                await connection.result(listener, object)
                raise connection.lost() from None
            try:
                async with in_background(lambda: _serve_all(connection, listener, serve)):
                    await anyio.lowlevel.checkpoint()  # lets it begin
                    yield port
            finally:
                with anyio.move_on_after(_CLOSE_SECONDS, shield=True):
                    await listener.send_eof()
                    await listener.outcome()


async def _serve_all(
    connection: Connection, listener: Channel, serve: Callable[[ByteStream], Awaitable[None]]
) -> None:
    served = set[Channel]()

    async def handle(channel: Channel) -> None:
        try:
            await serve(channel)
        except Exception as error:
            if not isinstance(first_cause(error), _HUNG_UP):
                log.exception("exposed service failed")
        finally:
            served.discard(channel)
            channel.close()

    def accept(channel: Channel) -> None:
        if len(served) >= _MAX_CONNECTIONS:
            channel.close()
        else:
            served.add(channel)
            tasks.start_soon(handle, channel)

    async with anyio.create_task_group() as tasks:
        connection.exposed[listener.number] = accept
        try:
            await anyio.sleep_forever()
        finally:
            del connection.exposed[listener.number]
