"""A folder of any sandbox as a tar file, and back. Neither holds more than a piece of a file in memory."""

import contextlib
import gzip
import io
import itertools
import posixpath
import tarfile
import tempfile
import zlib
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import IO

import anyio

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition, InvalidArgument, NotFound, ResourceExhausted
from sandlot_server.sandboxes.contract import FileInfo, Files

MAX_ENTRIES = 200_000

Changes = Mapping[tarfile.TarInfo, bytes | None]  # other content for some members, or None to leave one out

_MAX_PATH_CHARS, _MAX_DEPTH, _MAX_NAMES_CHARS = 4096, 256, 32 << 20
_PIECE_BYTES = 256 * 1024
_BLOCK = tarfile.BLOCKSIZE
_GZIP = b"\x1f\x8b"
_TYPES = {"file": tarfile.REGTYPE, "directory": tarfile.DIRTYPE, "symlink": tarfile.SYMTYPE}


async def pack(files: Files, path: str) -> AsyncGenerator[bytes, None]:
    """Leaves out pipes, sockets and devices, and what is deleted meanwhile."""
    folders = [("", path)]
    batch = bytearray()
    while folders:
        prefix, folder = folders.pop()
        try:
            entries = await files.list(folder)
        except NotFound:
            if not prefix:
                raise
            continue
        for info in entries:
            name = prefix + posixpath.basename(info.path)
            if info.kind == "directory":
                folders.append((f"{name}/", info.path))
            async with contextlib.aclosing(_entry(files, name, info)) as pieces:
                async for piece in pieces:
                    batch += piece
                    if len(batch) >= _PIECE_BYTES:
                        yield bytes(batch)
                        batch.clear()
    yield bytes(batch) + bytes(2 * _BLOCK)


async def _entry(files: Files, name: str, info: FileInfo) -> AsyncGenerator[bytes, None]:
    if info.kind == "other":
        return
    header = tarfile.TarInfo(name)
    header.type, header.mode, header.linkname = _TYPES[info.kind], info.mode & 0o777, info.link_target
    header.mtime = info.modified_ns // 10**9
    if info.kind != "file":
        yield header.tobuf()
        return
    # The size goes before the content, and an agent may have changed the file since it was listed.
    pieces, start = files.read(info.path), b""
    try:
        async for piece in pieces:
            if len(start := start + piece) > _PIECE_BYTES:
                header.size = (await files.stat(info.path)).size
                break
        else:
            header.size = len(start)
    except NotFound:
        return
    yield header.tobuf() + start[: header.size]
    left = header.size - len(start)
    while left > 0:
        if (more := await anext(pieces, None)) is None:
            raise FailedPrecondition("FILE_CHANGED", f"{name[:300]!r} shrank while it was read. Try again.")
        yield more[:left]
        left -= len(more)
    await anext(pieces, None)  # lets the reader see the end, and close the file
    yield bytes(-header.size % _BLOCK)


async def unpack(
    files: Files,
    path: str,
    pieces: AsyncIterable[bytes],
    scratch: Path,
    max_bytes: int,
    vet: Callable[[tarfile.TarFile], Changes] = lambda _: {},
) -> pb.UploadArchiveResponse:
    """Writes nothing until the whole archive has arrived and been checked. A hard link becomes a copy."""
    with _Spool(scratch) as received, _Spool(scratch) as plain:
        try:
            async for piece in pieces:
                _require_within(received.tell() + len(piece), max_bytes)
                await anyio.to_thread.run_sync(received.write, piece)
            archive = await anyio.to_thread.run_sync(_check, received, plain, max_bytes)
            changes = await anyio.to_thread.run_sync(vet, archive)
        except (
            tarfile.TarError,
            gzip.BadGzipFile,
            zlib.error,
            EOFError,
            ValueError,
            RecursionError,
        ) as error:
            raise _bad(f"it is damaged, cut short or not a tar file ({str(error)[:200]})") from None
        except OSError as error:
            raise ResourceExhausted(
                "DISK_FULL", f"The server cannot store the archive: {error.strerror}. Free some space."
            ) from None
        await files.mkdir(path)
        total = pb.UploadArchiveResponse()
        links: dict[str, set[str]] = {}  # that were there before, by folder
        for member in archive:
            target = posixpath.join(path, member.name)
            if member in changes and changes[member] is None:
                continue
            if member.isdir():
                await files.mkdir(target)
            elif member.issym():
                await files.link(target, member.linkname)
            else:
                folder, name = posixpath.split(target)
                if folder not in links:
                    links[folder] = await _links_in(files, folder)
                if name in links[folder]:  # a write would follow it
                    await files.delete(target)
                content = (
                    io.BytesIO(changes[member] or b"") if member in changes else archive.extractfile(member)
                )
                assert content
                small = member.isreg() and member.size <= _PIECE_BYTES and member not in changes
                data = content.read(_PIECE_BYTES) if small else _pieces(content)
                await files.write(target, data, mode=member.mode & 0o777)
                total.size_bytes += content.tell()
            total.entries += 1
        return total


async def _links_in(files: Files, folder: str) -> set[str]:
    try:
        return {posixpath.basename(info.path) for info in await files.list(folder) if info.kind == "symlink"}
    except NotFound:
        return set()


async def _pieces(content: IO[bytes]) -> AsyncIterator[bytes]:
    while piece := await anyio.to_thread.run_sync(content.read, _PIECE_BYTES):
        yield piece


class _Spool(io.BufferedRandom):
    """A temporary file that refuses a large read: tarfile reads a header whole, whatever size it claims."""

    def __init__(self, folder: Path) -> None:
        super().__init__(tempfile.TemporaryFile(buffering=0, dir=folder))  # noqa: SIM115 - closed with this

    def read(self, size: int | None = -1, /) -> bytes:
        if size is None or not 0 <= size <= 4 * _PIECE_BYTES:
            raise tarfile.ReadError("a header is too large")
        return super().read(size)


def _check(received: IO[bytes], plain: IO[bytes], max_bytes: int) -> tarfile.TarFile:
    received.seek(0)
    zipped = received.read(len(_GZIP)) == _GZIP
    received.seek(0)
    if zipped:
        with gzip.open(received) as unzipped:
            while piece := unzipped.read(_PIECE_BYTES):
                _require_within(plain.tell() + len(piece), max_bytes)
                plain.write(piece)
    source = plain if zipped else received
    source.seek(0)
    archive = tarfile.TarFile(fileobj=source)
    sizes: dict[str, int] = {}
    links: set[str] = set()
    folders = {"."}
    total = names = 0
    for count, member in enumerate(archive, 1):
        shown, member.pax_headers = repr(member.name[:300]), {}
        names += len(member.name) + len(member.linkname) + len(member.uname) + len(member.gname)
        if (
            max(len(member.name), len(member.linkname)) > _MAX_PATH_CHARS
            or member.name.count("/") > _MAX_DEPTH
        ):
            raise _bad(
                f"{shown} is longer than {_MAX_PATH_CHARS} characters, or over {_MAX_DEPTH} folders deep"
            )
        name = PurePosixPath(member.name)
        prefixes = list(itertools.accumulate(name.parts, posixpath.join))
        if name.is_absolute() or ".." in name.parts or not links.isdisjoint((".", *prefixes)):
            raise _bad(f"{shown} is absolute, or goes through `..` or a link")
        names += sum(len(folder) for folder in prefixes[:-1] if folder not in folders)
        folders.update(prefixes[:-1])
        if (
            max(count, len(folders)) > MAX_ENTRIES
            or names > _MAX_NAMES_CHARS
            or len(archive.pax_headers) > 16
        ):
            raise _bad(f"it has more than {MAX_ENTRIES} entries or folders, or 32 MiB of names and headers")
        if member.issym():
            links.add(str(name))
        elif member.isreg() and member.size >= 0:
            sizes[member.name] = member.size
        elif member.islnk() and member.linkname in sizes:
            sizes[member.name] = sizes[member.linkname]
        elif not member.isdir():
            raise _bad(f"{shown} is not a file, a folder or a link")
        _require_within(total := total + sizes.get(member.name, 0), max_bytes)
    source.seek(archive.offset)
    if source.read(_BLOCK) != bytes(_BLOCK):  # tarfile takes a cut or a broken header for the end
        raise tarfile.ReadError("its end is missing")
    return archive


def _require_within(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise ResourceExhausted(
            "ARCHIVE_TOO_LARGE",
            f"The archive holds more than {max_bytes} bytes (limits.max_archive_bytes). Send it in parts.",
        )


def _bad(cause: str) -> InvalidArgument:
    return InvalidArgument("BAD_ARCHIVE", f"Nothing was unpacked: {cause}. Make the archive again.")
