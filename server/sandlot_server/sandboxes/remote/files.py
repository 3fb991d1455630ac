"""Files of a remote sandbox. The helper applies the rules."""

import contextlib
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Sequence
from typing import TypeVar

import anyio

from sandlot_server.errors import FailedPrecondition
from sandlot_server.sandboxes.contract import FileInfo
from sandlot_server.sandboxes.remote.connection import Connection

T = TypeVar("T")

_CHUNK_BYTES = 256 * 1024
_LISTED_AT_ONCE = 5000  # a reply is one line, and one that is too long ends the connection
_MAX_LISTED = 1_000_000  # the helper is not trusted to come to an end
_Listing = list[FileInfo]


class RemoteFiles:
    def __init__(self, connect: Callable[[], Awaitable[Connection]], home: str | None) -> None:
        """`home` is a session's id, or None for the workspace."""
        self._connect = connect
        self._home = home

    async def _call(self, method: str, kind: type[T], *paths: str, **options: object) -> T:
        connection = await self._connect()
        return await connection.call(
            "file", kind, home=self._home, method=method, paths=paths, options=options
        )

    async def stat(self, path: str) -> FileInfo:
        return await self._call("stat", FileInfo, path)

    async def list(
        self, path: str, *, recursive: bool = False, after: str = "", limit: int | None = None
    ) -> Sequence[FileInfo]:
        found: _Listing = []
        while wanted := _LISTED_AT_ONCE if limit is None else min(limit - len(found), _LISTED_AT_ONCE):
            part = await self._call("list", _Listing, path, recursive=recursive, after=after, limit=wanted)
            found += part[:wanted]
            if len(part) < wanted:
                break
            if len(found) > _MAX_LISTED:
                raise FailedPrecondition(
                    "FILE_ERROR", f"{path[:300]!r} has over {_MAX_LISTED} entries. Name a smaller folder."
                )
            after = part[-1].path
        return found

    async def read(self, path: str) -> AsyncIterator[bytes]:
        connection = await self._connect()
        async with connection.open("read", home=self._home, path=path) as channel:
            with contextlib.suppress(anyio.EndOfStream):
                while True:
                    yield await channel.receive(_CHUNK_BYTES)
            await connection.result(channel, object)

    async def write(self, path: str, data: bytes | AsyncIterable[bytes], *, mode: int | None = None) -> None:
        connection = await self._connect()
        async with connection.open("write", home=self._home, path=path, mode=mode) as channel:
            async for chunk in _once(data) if isinstance(data, bytes) else data:
                try:
                    await channel.send(chunk)
                except anyio.BrokenResourceError:  # the result says why
                    break
            await channel.send_eof()
            await connection.result(channel, object)

    async def delete(self, path: str, *, recursive: bool = False) -> None:
        await self._call("delete", object, path, recursive=recursive)

    async def mkdir(self, path: str) -> None:
        await self._call("mkdir", object, path)

    async def link(self, path: str, target: str) -> None:
        await self._call("link", object, path, target)

    async def move(self, source: str, target: str, *, overwrite: bool = False) -> None:
        await self._call("move", object, source, target, overwrite=overwrite)


async def _once(data: bytes) -> AsyncIterator[bytes]:
    yield data
