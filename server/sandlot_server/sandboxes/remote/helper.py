"""Runs inside a remote sandbox, and serves a HostSandbox on stdio. Each request is a channel of its own.

When its input ends or the server falls silent, it kills all that it started. It can import only what
bundle.py packs.
"""

import contextlib
import dataclasses
import os
import re
import signal
import types
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, cast

import anyio
from anyio.abc import ByteReceiveStream, ByteSendStream, ByteStream

from sandlot_server.concurrency import in_background
from sandlot_server.errors import SandlotError, first_cause
from sandlot_server.sandboxes.contract import Command, Files, Findings, Process, Site, Survey, TerminalSize
from sandlot_server.sandboxes.host import HostProvider, HostSandbox
from sandlot_server.sandboxes.local.launcher import Launcher
from sandlot_server.sandboxes.local.paths import remove_folder
from sandlot_server.sandboxes.local.pipes import PipeReader, PipeWriter
from sandlot_server.sandboxes.remote.checkpoints import Engines
from sandlot_server.sandboxes.remote.link import Channel, Json, Link

_CHUNK_BYTES = 192 * 1024
_MEMORY_CHECK_SECONDS = 0.5
_MEMORY_COUNTERS = (
    "/sys/fs/cgroup/memory.events",
    "/sys/fs/cgroup/memory/memory.oom_control",
    "/proc/vmstat",
)
_HUNG_UP = (anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


class Helper:
    """Its public methods are the requests."""

    def __init__(self, site: Site, record: Any, link: Link) -> None:
        self._site, self._record, self._link = site, record, link
        self._sandbox = HostSandbox(site, record, Launcher())
        self._processes: dict[int, Process] = {}
        self._engines = Engines(site, record.id, record.workspace)

    async def _files(self, home: str | None) -> Files:
        return self._sandbox.files if home is None else (await self._sandbox.home(home)).files

    async def home(self, _: Channel, session_id: str) -> str:
        return (await self._sandbox.home(session_id)).path

    async def delete_home(self, _: Channel, session_id: str) -> None:
        await HostProvider(self._site).delete_home(self._record, session_id)
        await anyio.to_thread.run_sync(remove_folder, self._engines.forget(session_id))

    async def checkpoints(self, channel: Channel) -> None:
        await self._engines.serve(channel)

    async def file(self, _: Channel, home: str | None, method: str, paths: list[str], options: Json) -> Any:
        return await getattr(await self._files(home), method)(*paths, **options)

    async def read(self, channel: Channel, home: str | None, path: str) -> None:
        async with contextlib.aclosing(cast(Any, (await self._files(home)).read(path))) as chunks:
            async for chunk in chunks:
                await channel.send(chunk)

    async def write(self, channel: Channel, home: str | None, path: str, mode: int | None) -> None:
        async def whole() -> AsyncIterator[bytes]:
            async for chunk in channel:
                yield chunk
            if not channel.complete:
                raise anyio.BrokenResourceError

        await (await self._files(home)).write(path, whole(), mode=mode)

    async def survey(self, _: Channel, **fields: Any) -> Findings:
        return await self._sandbox.survey(Survey(**fields))

    async def spawn(self, channel: Channel, terminal: list[int] | None, **fields: Any) -> None:
        command = Command(**fields, terminal=TerminalSize(*terminal) if terminal else None)
        self._processes[channel.number] = await self._sandbox.spawn(command)

    async def stdin(self, channel: Channel, process: int) -> None:
        stdin = self._processes[process].stdin
        await _copy(channel, stdin)
        await stdin.aclose()

    async def output(self, channel: Channel, process: int, name: str) -> None:
        await _copy(getattr(self._processes[process], name), channel)

    async def wait(self, _: Channel, process: int) -> int:
        return await self._processes[process].wait()

    async def signal(self, _: Channel, process: int, number: int) -> None:
        await self._processes[process].signal(number)

    async def resize(self, _: Channel, process: int, size: list[int]) -> None:
        await self._processes[process].resize(TerminalSize(*size))

    async def kill(self, _: Channel, process: int) -> None:
        await self._processes[process].kill()

    async def release(self, _: Channel, process: int) -> None:
        await self._processes.pop(process).aclose()

    async def dial(self, channel: Channel, port: int) -> None:
        async with await self._sandbox.dial(port) as stream:
            await channel.send(b"+")
            await _join(stream, channel)

    async def expose(self, channel: Channel) -> None:
        async def forward(stream: ByteStream) -> None:
            async with self._link.open({"exposed": channel.number}) as outside:
                await _join(stream, outside)

        async with self._sandbox.expose(forward) as port:
            await channel.send(port.to_bytes(2))
            async for _ in channel:
                continue

    async def memory_kills(self, channel: Channel) -> None:
        """Sends a byte for each."""
        known = _memory_kills()
        while True:
            await anyio.sleep(_MEMORY_CHECK_SECONDS)
            before, known = known, _memory_kills()
            await channel.send(b"." * (known - before))

    async def stop(self, _: Channel | None) -> None:
        await self._sandbox.stop()


def _memory_kills() -> int:
    for path in _MEMORY_COUNTERS:
        with contextlib.suppress(OSError):
            if found := re.search(r"^oom_kill (\d+)", Path(path).read_text(), re.M):
                return int(found[1])
    return 0


async def _copy(source: ByteReceiveStream, target: ByteSendStream) -> None:
    with contextlib.suppress(*_HUNG_UP):
        while True:
            await target.send(await source.receive(_CHUNK_BYTES))


async def _join(stream: ByteStream, channel: Channel) -> None:
    """Until the server closes the channel, and all that it sent is delivered."""

    async def outwards() -> None:
        await _copy(stream, channel)
        await channel.send_eof()

    async with in_background(outwards):
        await _copy(channel, stream)
        with contextlib.suppress(*_HUNG_UP):
            await stream.send_eof()
        await channel.outcome()


async def _answer(helper: Helper, request: Json, channel: Channel) -> None:
    try:
        value = await getattr(helper, request.pop("do"))(channel, **request)
        if dataclasses.is_dataclass(value):
            value = vars(value)
        channel.close({"value": [vars(each) for each in value] if isinstance(value, list) else value})
    except Exception as group:
        error = first_cause(group)
        reason = error.reason if isinstance(error, SandlotError) else ""
        channel.close({"error": [type(error).__name__, reason, str(error)]})


async def _serve(site: Site, record: Any) -> None:
    stdin, stdout = PipeReader(0), PipeWriter(1)

    async def write() -> None:
        async for data in link.outgoing(_CHUNK_BYTES):
            await stdout.send(data)

    async with anyio.create_task_group() as tasks:
        link = Link(1, lambda *opened: tasks.start_soon(_answer, helper, *opened), _leave)
        helper = Helper(site, record, link)
        link.write_line(b"\nsandlot: ready")
        tasks.start_soon(write)
        tasks.start_soon(link.keep_alive)
        try:
            async for data in stdin:
                link.feed(data)
        finally:
            with anyio.CancelScope(shield=True):
                await helper.stop(None)
            tasks.cancel_scope.cancel()


def _leave(line: bytes) -> None:
    """Not every vendor can close a command's input, so the server says when it is done."""
    if line == b"sandlot: leave":
        raise anyio.EndOfStream


def main(folder: str, sandbox_id: str, workspace: str) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):  # so that an agent's `pkill python` does no harm
        signal.signal(number, signal.SIG_IGN)
    root = Path(folder).resolve()
    if not (made := root / "sandboxes" / sandbox_id / "made").exists():  # one that is lost must not be hidden
        for each in (Path(workspace), made):
            each.mkdir(parents=True, exist_ok=True)
    record = types.SimpleNamespace(
        id=sandbox_id, external_id=sandbox_id, workspace=os.path.realpath(workspace), mount_path=""
    )
    try:
        anyio.run(_serve, Site(root, root / "agents", os.environ, cast(Any, None)), record)
    except* anyio.EndOfStream:
        pass
