"""Resolves paths under a root, one descriptor at a time, so that swapping a link cannot lead out of it."""

import contextlib
import errno
import os
import stat
from collections.abc import Collection
from pathlib import Path, PurePosixPath
from types import TracebackType
from typing import NamedTuple, Self

from sandlot_server.errors import InvalidArgument, PermissionDenied

_ENTER = os.O_DIRECTORY | os.O_NOFOLLOW | getattr(os, "O_PATH", os.O_RDONLY)
_MAX_LINKS = 40
_MAX_PATH = 4096


class Mapped(NamedTuple):
    """A folder of this machine, and the path at which a sandbox's processes see it."""

    folder: str
    seen_as: str

    def inside(self, path: str | Path) -> str:
        return _rebased(os.fspath(path), self.folder, self.seen_as)

    def outside(self, path: str) -> str:
        return _rebased(path, self.seen_as, self.folder)


def _rebased(path: str, old: str, new: str) -> str:
    return new + path[len(old) :] if path == old or path.startswith(f"{old}/") else path


class Place:
    """Where a path leads: `name` in the folder `parent`, after the folders in `missing` have been made.

    The name of a path that ends on a folder which was entered, such as the root, is ".".
    """

    def __init__(
        self, root: Path, path: str, *, follow: bool, hidden: Collection[Path] = (), seen_as: str = ""
    ) -> None:
        if "\0" in path or len(path) > _MAX_PATH:
            raise InvalidArgument("BAD_PATH", f"A path has at most {_MAX_PATH} characters, and no NUL.")
        self._root, self._path, self._hidden = root, path, hidden
        self._seen_as = seen_as or root
        self._names: list[str] = []
        self._folders = [_open_without_links(root)]
        self.missing: list[str] = []
        self.name = "."
        try:
            self._walk(follow)
        except BaseException:
            self.close()
            raise

    @property
    def parent(self) -> int:
        return self._folders[-1]

    @property
    def relative(self) -> str:
        return str(PurePosixPath(*self._names, *self.missing, self.name))

    def existing(self) -> os.stat_result:
        if self.missing:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return os.stat(self.name, dir_fd=self.parent, follow_symlinks=False)

    def make_missing(self) -> None:
        while self.missing:
            name = self.missing.pop(0)
            with contextlib.suppress(FileExistsError):  # another writer was quicker
                os.mkdir(name, dir_fd=self.parent)
            self._enter(name)

    def _walk(self, follow: bool) -> None:
        ahead = self._steps(self._path)
        links = 0
        while ahead:
            name = ahead.pop()
            if name == "..":
                self._leave()
                continue
            if self._hidden and self._root.joinpath(*self._names, *self.missing, name) in self._hidden:
                raise self._outside()
            try:
                mode = 0 if self.missing else os.lstat(name, dir_fd=self.parent).st_mode
            except FileNotFoundError:
                mode = 0
            if stat.S_ISLNK(mode) and (ahead or follow):
                if (links := links + 1) > _MAX_LINKS:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                ahead += self._steps(os.readlink(name, dir_fd=self.parent))
            elif not ahead:
                self.name = name
            elif mode:
                self._enter(name)
            else:
                self.missing.append(name)

    def _steps(self, text: str) -> list[str]:
        """Last first. An absolute path starts again from the root."""
        path = PurePosixPath(text)
        if path.is_absolute():
            if not path.is_relative_to(self._seen_as):
                raise self._outside()
            path = path.relative_to(self._seen_as)
            while self._names:
                self._leave()
        return list(reversed(path.parts))

    def _enter(self, name: str) -> None:
        self._folders.append(os.open(name, _ENTER, dir_fd=self.parent))
        self._names.append(name)

    def _leave(self) -> None:
        if self.missing:
            self.missing.pop()
        elif self._names:
            self._names.pop()
            os.close(self._folders.pop())
        else:
            raise self._outside()

    def _outside(self) -> PermissionDenied:
        return PermissionDenied(
            "PATH_OUTSIDE_WORKSPACE",
            f"{self._path[:300]!r} leads out of the workspace. Use a path, and links, that stay inside it.",
        )

    def close(self) -> None:
        while self._folders:
            os.close(self._folders.pop())

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()


def _open_without_links(folder: Path) -> int:
    descriptor = os.open("/", _ENTER)
    for name in folder.parts[1:]:
        try:
            inner = os.open(name, _ENTER, dir_fd=descriptor)
        finally:
            os.close(descriptor)
        descriptor = inner
    return descriptor


def open_folder(name: str, parent: int) -> int:
    return os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)


def remove_tree(name: str, parent: int) -> None:
    """Follows no link, and copes with read-only folders and any depth."""
    trail: list[tuple[str, os.stat_result]] = []  # each folder entered, and what lies above it
    here = os.dup(parent)
    pending = [[name]]
    try:
        while pending[-1] or trail:
            if pending[-1]:
                name = pending[-1].pop()
                try:
                    mode = os.lstat(name, dir_fd=here).st_mode
                    if not stat.S_ISDIR(mode):
                        os.unlink(name, dir_fd=here)
                        continue
                    if mode & stat.S_IRWXU != stat.S_IRWXU:
                        os.chmod(name, stat.S_IRWXU, dir_fd=here, follow_symlinks=False)
                    inner = open_folder(name, here)
                except FileNotFoundError:
                    continue
                trail.append((name, os.fstat(here)))
                os.close(here)
                here = inner
                pending.append(os.listdir(here))  # noqa: PTH208 - a descriptor
            else:
                pending.pop()
                name, above = trail.pop()
                outer = os.open("..", _ENTER, dir_fd=here)
                os.close(here)
                here = outer
                if not os.path.samestat(os.fstat(here), above):
                    raise OSError(errno.EBUSY, "It was moved while it was being deleted")
                os.rmdir(name, dir_fd=here)
    finally:
        os.close(here)


def remove_folder(folder: Path) -> None:
    """Harmless if it does not exist."""
    try:
        parent = os.open(folder.parent, _ENTER)
    except FileNotFoundError:
        return
    try:
        remove_tree(folder.name, parent)
    finally:
        os.close(parent)
