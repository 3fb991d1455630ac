"""Copies a folder of this machine, with reflinks where the file system has them.

An agent may be at work in the source. So each name is opened relative to its folder and no link is followed:
`cp` could be led outside by a folder that is swapped for a link.
"""

import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sandlot_server.errors import ResourceExhausted
from sandlot_server.sandboxes.local.paths import Place

_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class FolderCopy:
    """Keeps modes, times and links. Leaves out setuid bits, pipes, sockets, devices and the `private`."""

    def __init__(self, max_bytes: int, private: Iterable[Path] = ()) -> None:
        self.git_entries: list[Path] = []  # all that is named `.git`, at its new place
        self._max_bytes = max_bytes
        self._bytes = 0
        self._private = {(info.st_dev, info.st_ino) for info in map(Path.stat, filter(Path.exists, private))}

    def copy(self, source: Path, target: Path, wanted: Callable[[str], bool] = lambda _: True) -> None:
        """Both are real paths. `wanted` chooses among the top's names. Files in `target` are replaced."""
        target.mkdir(exist_ok=True)
        with _real_folder(source) as old, _real_folder(target) as new:
            self._folder(old, new, target, wanted)

    def _folder(
        self, old: int, new: int, place: Path, wanted: Callable[[str], bool] = lambda _: True
    ) -> None:
        with os.scandir(old) as listing:
            entries = [entry for entry in listing if wanted(entry.name)]
        files = {entry.name for entry in entries if not entry.is_dir(follow_symlinks=False)}
        for name in files.intersection(os.listdir(new)):
            os.unlink(name, dir_fd=new)
        for entry in entries:
            with suppress(FileNotFoundError):  # it was deleted meanwhile
                if entry.is_file(follow_symlinks=False):
                    self._file(old, new, entry.name)
                elif entry.is_symlink():
                    os.symlink(os.readlink(entry.name, dir_fd=old), entry.name, dir_fd=new)
                elif entry.is_dir(follow_symlinks=False):
                    self._subfolder(old, new, place / entry.name)
                if entry.name == ".git":
                    self.git_entries.append(place / entry.name)

    def _subfolder(self, old: int, new: int, place: Path) -> None:
        with _opened(place.name, _READ | os.O_DIRECTORY, old) as source:
            if not self._is_private(info := os.fstat(source)):
                with suppress(FileExistsError):
                    os.mkdir(place.name, 0o700, dir_fd=new)
                with _opened(place.name, _READ | os.O_DIRECTORY, new) as target:
                    self._folder(source, target, place)
                    _finish(target, info)

    def _file(self, old: int, new: int, name: str) -> None:
        with _opened(name, _READ, old) as source:
            if self._is_private(info := os.fstat(source)):
                return
            self._bytes += info.st_size
            if self._bytes > self._max_bytes:
                raise ResourceExhausted(
                    "ARCHIVE_TOO_LARGE",
                    f"The workspace holds more than {self._max_bytes} bytes. Raise limits.max_archive_bytes, "
                    "or let the fork share the folder.",
                )
            with _opened(name, _CREATE, new) as target:
                _copy_bytes(source, target, info.st_size)
                _finish(target, info)

    def _is_private(self, info: os.stat_result) -> bool:
        return (info.st_dev, info.st_ino) in self._private


def _copy_bytes(source: int, target: int, size: int) -> None:
    try:
        while size > 0 and (count := os.copy_file_range(source, target, size)):
            size -= count
    except (AttributeError, OSError):  # not Linux, or two file systems. Any other cause comes up again.
        with open(source, "rb", closefd=False) as reader, open(target, "wb", closefd=False) as writer:
            shutil.copyfileobj(reader, writer)


def _finish(target: int, info: os.stat_result) -> None:
    os.fchmod(target, stat.S_IMODE(info.st_mode) & 0o777)
    os.utime(target, ns=(info.st_atime_ns, info.st_mtime_ns))


@contextmanager
def _opened(name: str, flags: int, folder: int) -> Iterator[int]:
    descriptor = os.open(name, flags, 0o600, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _real_folder(path: Path) -> Iterator[int]:
    with (
        Place(path, ".", follow=False) as place,
        _opened(".", _READ | os.O_DIRECTORY, place.parent) as folder,
    ):
        yield folder
