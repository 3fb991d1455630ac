"""This machine's side of copying files to and from a sandbox."""

import io
import os
import shutil
import tarfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO

from sandlot._errors import InvalidArgument
from sandlot._inputs import CHUNK_BYTES

OnProgress = Callable[[int, int | None], object]  # the bytes so far, and all of them if that is known

_reading = threading.Lock()  # the thread that fed a failed attempt may outlast it


def pieces(file: IO[bytes], on_progress: OnProgress | None) -> Iterator[tuple[bytes, int]]:
    """A file from its start, each piece with the size of the whole. There is at least one."""
    with _reading:
        size, done = file.seek(0, io.SEEK_END), 0
    for start in range(0, size or 1, CHUNK_BYTES):
        with _reading:
            file.seek(start)
            data = file.read(min(CHUNK_BYTES, size - start))
        yield data, size
        if on_progress:
            on_progress(done := done + len(data), size)


def pack(folder: Path, file: IO[bytes]) -> None:
    def plain(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if member.isdev() else member

    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.add(folder.resolve(), ".", filter=plain)


def unpack(file: IO[bytes], folder: Path) -> None:
    """An agent wrote what it holds, so nothing is written through a link, whether old or new."""
    file.seek(0)
    folder.mkdir(parents=True, exist_ok=True)
    with tarfile.open(fileobj=file, mode="r:") as archive:
        for member in archive:
            name = PurePosixPath(member.name)
            target = folder / name
            through_link = any((folder / parent).is_symlink() for parent in name.parents[:-1])
            if name.is_absolute() or ".." in name.parts or not name.parts or through_link:
                raise InvalidArgument(
                    "BAD_ARCHIVE", f"{member.name!r} leads out of {folder}. It was not copied."
                )
            if target.is_symlink() or target.is_file():
                target.unlink()
            if member.isdir():
                target.mkdir(exist_ok=True)
            elif member.issym():
                target.symlink_to(member.linkname)
            elif member.isreg() and (content := archive.extractfile(member)):
                save(content, target, member.mode)


def save(content: IO[bytes], path: Path, mode: int) -> None:
    """`mode` is for a new file."""
    content.seek(0)
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, mode & 0o777)) as file:
        shutil.copyfileobj(content, file)
