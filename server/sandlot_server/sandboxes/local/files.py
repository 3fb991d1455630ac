"""Files under one folder of this machine."""

import bisect
import contextlib
import errno
import functools
import heapq
import itertools
import os
import secrets
import stat
import sys
from collections.abc import AsyncIterable, AsyncIterator, Callable, Collection, Generator, Iterator, Sequence
from pathlib import Path
from typing import Literal, TypeVar

import anyio

from sandlot_server import errors
from sandlot_server.concurrency import honouring_shields
from sandlot_server.sandboxes.contract import FileInfo
from sandlot_server.sandboxes.local.paths import Place, open_folder, remove_tree

T = TypeVar("T")

_LARGE_FOLDER, _REMEMBERED_FOLDERS, _SORTED_AT_ONCE = 1000, 4, 10_000
_large_folders: dict[object, list[str]] = {}  # so that each further page does not read the folder again
_CHUNK_BYTES = 256 * 1024
_KINDS: dict[int, Literal["file", "directory", "symlink"]] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "directory",
    stat.S_IFLNK: "symlink",
}
_FAILURES: dict[int | None, tuple[type[errors.SandlotError], str, str]] = {
    errno.ENOENT: (errors.NotFound, "FILE_NOT_FOUND", "List its folder to see what is there."),
    errno.EEXIST: (errors.AlreadyExists, "FILE_EXISTS", "Delete what is there, or choose another name."),
    errno.EISDIR: (errors.FailedPrecondition, "NOT_A_FILE", "Name a file."),
    errno.ENOTDIR: (errors.FailedPrecondition, "NOT_A_FOLDER", "Part of the path is a file."),
    errno.ENOTEMPTY: (errors.FailedPrecondition, "FOLDER_NOT_EMPTY", "Delete it recursively."),
    errno.EACCES: (errors.PermissionDenied, "FILE_ACCESS_DENIED", "Change its mode or owner."),
    errno.EPERM: (errors.PermissionDenied, "FILE_ACCESS_DENIED", "Change its mode or owner."),
    errno.ENOSPC: (errors.ResourceExhausted, "DISK_FULL", "Free some space."),
    errno.EDQUOT: (errors.ResourceExhausted, "DISK_FULL", "Free some space."),
    errno.ENAMETOOLONG: (errors.InvalidArgument, "BAD_PATH", "Use a shorter name."),
}


async def _off_loop(path: str, work: Callable[[], T]) -> T:
    try:
        # Its descriptors must not be closed, and their numbers reused, while the thread still runs.
        return await honouring_shields(lambda: anyio.to_thread.run_sync(work))
    except OSError as error:
        kind, reason, remedy = _FAILURES.get(error.errno, (errors.FailedPrecondition, "FILE_ERROR", ""))
        raise kind(reason, f"{path[:300]!r}: {error.strerror}. {remedy}".strip()) from None


def _info(path: str, status: os.stat_result, name: str, folder: int) -> FileInfo:
    kind = _KINDS.get(stat.S_IFMT(status.st_mode))
    target = os.readlink(name, dir_fd=folder) if kind == "symlink" else ""
    mode = stat.S_IMODE(status.st_mode)
    return FileInfo(path, kind or "other", status.st_size, mode, status.st_mtime_ns, target, status.st_ino)


class LocalFiles:
    def __init__(self, root: Path, hidden: Collection[Path] = (), seen_as: str = "") -> None:
        """`root` has no link in it. `hidden` folders count as outside. Absolute paths start at `seen_as`."""
        self._seen_as = seen_as
        self._root = root
        self._hidden = hidden

    def _place(self, path: str, *, follow: bool) -> Place:
        return Place(self._root, path, follow=follow, hidden=self._hidden, seen_as=self._seen_as)

    @contextlib.contextmanager
    def _removable(self, path: str) -> Iterator[Place]:
        with self._place(path, follow=False) as place:
            full = self._root / place.relative
            if place.name == "." or any(folder.is_relative_to(full) for folder in self._hidden):
                raise errors.InvalidArgument(
                    "BAD_PATH", f"{path[:300]!r} cannot be moved or deleted. Name something inside it."
                )
            yield place

    async def stat(self, path: str) -> FileInfo:
        def work() -> FileInfo:
            with self._place(path, follow=False) as place:
                return _info(place.relative, place.existing(), place.name, place.parent)

        return await _off_loop(path, work)

    async def list(
        self, path: str, *, recursive: bool = False, after: str = "", limit: int | None = None
    ) -> Sequence[FileInfo]:
        def work() -> Sequence[FileInfo]:
            with self._place(path, follow=True) as place:
                place.existing()
                prefix = "" if place.relative == "." else f"{place.relative}/"
                found = self._entries(place.name, place.parent, prefix, recursive, after)
                try:
                    with contextlib.closing(found):
                        return list(itertools.islice(found, limit))
                except RecursionError:
                    raise OSError(errno.ELOOP, "Its folders are nested too deeply") from None

        return await _off_loop(path, work)

    def _entries(
        self, folder_name: str, parent: int, prefix: str, recursive: bool, after: str
    ) -> Generator[FileInfo, None, None]:
        """In the order of their paths, entering no folder whose content all comes before `after`."""
        folder = open_folder(folder_name, parent)
        try:
            start = after.removeprefix(prefix).partition("/")[0] if after.startswith(prefix) else ""
            steps = _steps(folder, recursive, goes_on=bool(start))
            for at in range(bisect.bisect_left(steps, start), len(steps)):
                step = steps[at]
                path, name = prefix + step, step.removesuffix("/")
                if self._root / (prefix + name) in self._hidden:
                    continue
                # Entries come and go while an agent works.
                with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                    if name == step and path > after:
                        yield _info(path, os.lstat(name, dir_fd=folder), name, folder)
                    elif name != step and (path > after or after.startswith(path)):
                        yield from self._entries(name, folder, path, True, after)
        finally:
            os.close(folder)

    async def read(self, path: str) -> AsyncIterator[bytes]:
        with contextlib.ExitStack() as opened:

            def start() -> Callable[[], bytes]:
                with self._place(path, follow=True) as place:
                    _require_file(place.existing())
                    # It may have become a named pipe since, which must not block us.
                    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
                    descriptor = os.open(place.name, flags, dir_fd=place.parent)
                opened.callback(os.close, descriptor)
                _require_file(os.fstat(descriptor))
                return lambda: os.read(descriptor, _CHUNK_BYTES)

            more = await _off_loop(path, start)
            while chunk := await _off_loop(path, more):
                yield chunk

    async def write(self, path: str, data: bytes | AsyncIterable[bytes], *, mode: int | None = None) -> None:
        if mode is not None and not 0 <= mode <= 0o777:
            raise errors.InvalidArgument("BAD_MODE", f"{mode:#o} is not a file's mode. Use 0 to 0o777.")
        with contextlib.ExitStack() as opened:

            def start() -> _Draft:
                place = opened.enter_context(self._place(path, follow=True))
                return opened.enter_context(contextlib.closing(_Draft(place, mode)))

            if isinstance(data, bytes):
                await _off_loop(path, lambda: start().append(data).commit())
                return
            draft = await _off_loop(path, start)
            async for chunk in data:
                await _off_loop(path, functools.partial(draft.append, chunk))
            await _off_loop(path, draft.commit)

    async def delete(self, path: str, *, recursive: bool = False) -> None:
        def work() -> None:
            with self._removable(path) as place:
                if stat.S_ISDIR(place.existing().st_mode) and not recursive:
                    os.rmdir(place.name, dir_fd=place.parent)
                else:
                    remove_tree(place.name, place.parent)

        await _off_loop(path, work)

    async def mkdir(self, path: str) -> None:
        def work() -> None:
            with self._place(path, follow=True) as place:
                place.make_missing()
                try:
                    os.mkdir(place.name, dir_fd=place.parent)
                except FileExistsError:
                    if not stat.S_ISDIR(place.existing().st_mode):
                        raise

        await _off_loop(path, work)

    async def link(self, path: str, target: str) -> None:
        if not target or "\0" in target:
            raise errors.InvalidArgument("BAD_PATH", "A link's target cannot be empty or hold a NUL.")

        def work() -> None:
            with self._removable(path) as place:
                place.make_missing()
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(place.name, dir_fd=place.parent)
                os.symlink(target, place.name, dir_fd=place.parent)

        await _off_loop(path, work)

    async def move(self, source: str, target: str, *, overwrite: bool = False) -> None:
        def work() -> None:
            with self._removable(source) as old, self._removable(target) as new:
                old.existing()
                if new.relative.startswith(f"{old.relative}/"):
                    raise errors.InvalidArgument("BAD_PATH", f"Cannot move {source[:300]!r} into itself.")
                with contextlib.suppress(FileNotFoundError):
                    if new.existing() and not overwrite:
                        raise errors.AlreadyExists(
                            "FILE_EXISTS", f"{target[:300]!r} exists. Overwrite it, or choose another name."
                        )
                new.make_missing()
                os.rename(old.name, new.name, src_dir_fd=old.parent, dst_dir_fd=new.parent)

        await _off_loop(source, work)


def _require_file(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EISDIR, "Not a regular file")


class _Draft:
    """A file being written. Where it can, it has no name until it is whole, so a crash leaves nothing."""

    def __init__(self, place: Place, mode: int | None) -> None:
        with contextlib.suppress(FileNotFoundError):
            _require_file(replaced := place.existing())
            mode = replaced.st_mode & 0o777 if mode is None else mode
        self._place, self._mode = place, mode
        self._folder = place.parent  # the deepest that exists; the rest are made last
        self._name = f".sandlot-{secrets.token_hex(8)}"
        self._named = False
        first_mode = 0o666 if mode is None else 0o600
        if sys.platform == "linux":
            with contextlib.suppress(OSError):  # not every file system has it
                self._file = os.open(".", os.O_TMPFILE | os.O_WRONLY, first_mode, dir_fd=self._folder)
                return
        self._file = os.open(
            self._name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, first_mode, dir_fd=self._folder
        )
        self._named = True

    def append(self, data: bytes) -> "_Draft":
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._file, rest) :]
        return self

    def commit(self) -> None:
        if self._mode is not None:
            os.fchmod(self._file, self._mode)
        self._place.make_missing()
        if not self._named:
            os.link(f"/proc/self/fd/{self._file}", self._name, dst_dir_fd=self._folder)
            self._named = True
        os.rename(self._name, self._place.name, src_dir_fd=self._folder, dst_dir_fd=self._place.parent)
        self._named = False

    def close(self) -> None:
        os.close(self._file)
        if self._named:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._name, dir_fd=self._folder)


def _steps(folder: int, recursive: bool, *, goes_on: bool) -> list[str]:
    """Its names in order. What a folder holds has a step of its own: `a.txt` is between `a` and `a/b`."""
    status = os.fstat(folder)
    key = status.st_dev, status.st_ino, status.st_ctime_ns, recursive
    if goes_on and (steps := _large_folders.get(key)):
        return steps
    names = []
    with os.scandir(folder) as entries:
        for entry in entries:
            names.append(entry.name)
            if recursive and entry.is_dir(follow_symlinks=False):
                names.append(f"{entry.name}/")
    # In parts, since no other thread runs during a sort.
    parts = (sorted(names[at : at + _SORTED_AT_ONCE]) for at in range(0, len(names), _SORTED_AT_ONCE))
    steps = list(heapq.merge(*parts))
    if len(steps) > _LARGE_FOLDER:
        for oldest in list(_large_folders)[:-_REMEMBERED_FOLDERS]:
            _large_folders.pop(oldest, None)
        _large_folders[key] = steps
    return steps
