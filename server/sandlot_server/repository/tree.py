"""A repository's files, read so that no link leads out of it. It blocks, so it is used in a worker thread."""

import os
import posixpath
import stat
from collections import deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, Protocol

import anyio.from_thread

from sandlot_server.errors import SandlotError
from sandlot_server.sandboxes.contract import Files
from sandlot_server.sandboxes.local.paths import Mapped, Place

Kind = Literal["file", "directory", "symlink", "other"]

_MAX_LINKS = 40
_DEPENDENCIES = frozenset({"node_modules", "site-packages", "vendor", "__pycache__"})
_MARKS_OF_TOOLS = frozenset({"pyvenv.cfg", "CACHEDIR.TAG", "conda-meta"})  # in environments and caches


class Outside(Exception):
    """The path leads out of the repository, or into git's own folder, which can hold credentials."""


class Source(Protocol):
    """Paths are absolute, and have no link in them but for that of `link_target`."""

    max_folders: int  # that a search may list

    def entries(self, folder: str) -> Mapping[str, Kind]: ...

    def link_target(self, path: str) -> str: ...

    def read(self, path: str, size: int) -> bytes: ...


class Disk:
    max_folders = 5000

    def __init__(self, root: Mapped) -> None:
        self._root = root

    def entries(self, folder: str) -> Mapping[str, Kind]:
        with os.scandir(self._root.outside(folder)) as entries:
            return {entry.name: _kind(entry) for entry in entries}

    def link_target(self, path: str) -> str:
        return str(Path(self._root.outside(path)).readlink())

    def read(self, path: str, size: int) -> bytes:
        # An agent may have put a link or a named pipe there since the folder was listed.
        with Place(Path(self._root.folder), path, follow=False, seen_as=self._root.seen_as) as place:
            place.existing()
            descriptor = os.open(place.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=place.parent)
        with os.fdopen(descriptor, "rb") as file:
            return file.read(size) if stat.S_ISREG(os.fstat(descriptor).st_mode) else b""


def _kind(entry: os.DirEntry[str]) -> Kind:
    if entry.is_symlink():
        return "symlink"
    return "directory" if entry.is_dir() else "file" if entry.is_file() else "other"


class Remote:
    max_folders = 30  # each takes a round trip

    def __init__(self, files: Files) -> None:
        self._files = files

    def entries(self, folder: str) -> Mapping[str, Kind]:
        listed = anyio.from_thread.run(self._files.list, folder)
        return {posixpath.basename(each.path): each.kind for each in listed}

    def link_target(self, path: str) -> str:
        return anyio.from_thread.run(self._files.stat, path).link_target

    def read(self, path: str, size: int) -> bytes:
        async def read() -> bytes:
            data = bytearray()
            async for piece in self._files.read(path):
                data += piece
                if len(data) >= size:
                    break
            return bytes(data[:size])

        return anyio.from_thread.run(read)


class Tree:
    def __init__(self, source: Source, root: str, cwd: str, hidden: Collection[str] = ()) -> None:
        self.root, self.cwd = root, cwd
        self._source = source
        self._hidden = hidden
        self._listed: dict[str, Mapping[str, Kind]] = {}

    def entries(self, folder: str) -> Mapping[str, Kind]:
        if folder not in self._listed:
            self._listed[folder] = {}
            with suppress(OSError, SandlotError):
                self._listed[folder] = self._source.entries(folder)
        return self._listed[folder]

    def resolve(self, path: str) -> tuple[str, Kind | None]:
        """Its real path, and what is there. Nothing outside the repository is looked at."""
        here, ahead, links = "/", path.split("/")[::-1], 0
        kind: Kind | None = "directory"
        while ahead:
            folder, name = here, ahead.pop()
            here = posixpath.normpath(posixpath.join(folder, name))
            if name in ("", ".", "..") or is_under(self.root, here):
                continue
            if not is_under(here, self.root) or name == ".git" or here in self._hidden:
                raise Outside
            kind = self.entries(folder).get(name)
            if kind == "symlink" and (links := links + 1) <= _MAX_LINKS:
                try:
                    target = self._source.link_target(here)
                except (OSError, SandlotError):
                    return here, None
                here, kind = "/" if target.startswith("/") else folder, "directory"
                ahead += target.split("/")[::-1]
            elif kind is None or (ahead and kind != "directory"):
                return here, None
        if not is_under(here, self.root):
            raise Outside
        return here, kind

    def read(self, real_path: str, size: int) -> bytes:
        return self._source.read(real_path, size)

    def down_to_cwd(self) -> list[str]:
        """The root, the working directory, and the folders between them."""
        folders = [self.cwd]
        while folders[0] != self.root:
            folders.insert(0, posixpath.dirname(folders[0]))
        return folders

    def below_cwd(self) -> list[str]:
        """The project's own folders, nearest first, as far as the source's limit."""
        found: list[str] = []
        waiting = deque(self._subfolders(self.cwd))
        for _ in range(self._source.max_folders):
            if waiting and _MARKS_OF_TOOLS.isdisjoint(self.entries(folder := waiting.popleft())):
                found.append(folder)
                waiting += self._subfolders(folder)
        return found

    def _subfolders(self, folder: str) -> list[str]:
        paths = (
            posixpath.join(folder, name)
            for name, kind in self.entries(folder).items()
            if kind == "directory" and name[0] != "." and name not in _DEPENDENCIES
        )
        return sorted(path for path in paths if path not in self._hidden)

    def files_at(self, path: str) -> tuple[list[str], list[str]]:
        """The file, or the files in the folder at any depth; and the paths there that lead outside."""
        files: list[str] = []
        outside: list[str] = []
        waiting, entered = deque([path]), set[str]()
        while waiting:
            try:
                real, kind = self.resolve(path := waiting.popleft())
            except Outside:
                outside.append(path)
                continue
            if kind == "file":
                files.append(path)
            elif kind == "directory" and real not in entered and len(entered) < Disk.max_folders:
                entered.add(real)
                names = sorted(self.entries(real).keys() - {".git", *_DEPENDENCIES})
                if _MARKS_OF_TOOLS.isdisjoint(names):
                    waiting += (posixpath.join(path, name) for name in names)
        return files, outside

    def shown(self, path: str) -> str:
        """For messages. A name need not be UTF-8."""
        return os.fsencode(posixpath.relpath(path, self.cwd)).decode(errors="replace")


def is_under(path: str, folder: str) -> bool:
    return path == folder or path.startswith(f"{folder.rstrip('/')}/")
