"""Reads and writes the workspace's own files. No link is followed."""

import contextlib
import functools
import os
import secrets
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from sandlot_server.sandboxes.checkpoints.git import NoCheckpoint, fields, joined
from sandlot_server.sandboxes.checkpoints.objects import LINK, Entry, Objects, folders_of
from sandlot_server.sandboxes.local.paths import Place, open_folder


class Worktree:
    def __init__(self, root: Path, objects: Objects) -> None:
        self.root = root
        self._objects = objects

    def stat(self, paths: Iterable[str]) -> dict[str, os.stat_result]:
        """Of those that are there, and not behind a link. A folder's path may end in a slash."""
        found = {}

        @functools.cache
        def is_real(folder: str) -> bool:
            return not folder or (
                is_real(folder.rpartition("/")[0]) and stat.S_ISDIR(os.lstat(f"{self.root}/{folder}").st_mode)
            )

        for path in paths:
            name = path.rstrip("/")
            with contextlib.suppress(OSError):
                if is_real(name.rpartition("/")[0]):
                    found[path] = os.lstat(f"{self.root}/{name}")
        return found

    def files_among(self, paths: Iterable[str]) -> dict[str, os.stat_result]:
        """Those that are files or links."""
        found = self.stat(paths).items()
        return {
            path: info for path, info in found if stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode)
        }

    def folder_permissions(self, folders: Iterable[str]) -> dict[str, int]:
        found = self.stat(folders).items()
        return {path: info.st_mode & 0o777 for path, info in found if stat.S_ISDIR(info.st_mode)}

    def below(self, folder: str) -> Iterator[str]:
        """All in it that is no folder."""
        for file in (self.root / folder).rglob("*"):
            if file.is_symlink() or not file.is_dir():
                yield str(file.relative_to(self.root))

    def read(self, paths: Collection[str]) -> dict[str, Entry | None]:
        """Stores them as they are now."""
        git, entries = self._objects.git, dict[str, Entry | None].fromkeys(paths)
        if present := self.files_among(paths):
            with git.scratch() as scratch:
                env = {"GIT_INDEX_FILE": str(scratch / "index")}
                git.run(
                    "update-index", "--add", "-z", "--stdin", stdin=joined(present), cwd=self.root, env=env
                )
                for line in fields(git.run("ls-files", "-z", "--stage", env=env)):
                    info, _, path = line.partition("\t")
                    mode = LINK if info.startswith("12") else stat.S_IFREG | present[path].st_mode & 0o777
                    entries[path] = Entry(mode, info.split()[1])
        return entries

    def write(self, entries: Mapping[str, Entry | None], permissions: Mapping[str, int]) -> None:
        """Each file is replaced atomically. `permissions` are those that folders are to have."""
        coming = {path: entry for path, entry in entries.items() if entry}
        touched = {folder for path in entries for folder in folders_of(path)}
        had = self.folder_permissions(touched | permissions.keys())
        try:
            self._set_folders({path: mode | 0o700 for path, mode in had.items() if ~mode & 0o700})
            for path in self.files_among(entries.keys() - coming.keys()):
                with Place(self.root, path, follow=False) as place:
                    os.unlink(place.name, dir_fd=place.parent)
            needed = {folder for path in coming for folder in folders_of(path)}
            for folder in sorted(touched - needed, reverse=True):
                self._remove_if_empty(folder)
            contents = self._objects.read([entry.blob for entry in coming.values()])
            for (path, entry), data in zip(coming.items(), contents, strict=True):
                self._put(path, entry.mode, data)
        finally:
            self._set_folders({**had, **permissions})

    def _put(self, path: str, mode: int, data: bytes) -> None:
        if (target := self.root / path).is_dir() and not target.is_symlink():
            for inside in [*sorted(target.rglob("*"), reverse=True), target]:
                self._remove_if_empty(str(inside.relative_to(self.root)))
        with Place(self.root, path, follow=False) as place:
            if place.relative != path:
                raise NoCheckpoint(f"A link has appeared on the way to {path!a:.300}. Try again.")
            place.make_missing()
            name, folder = f".sandlot-{secrets.token_hex(8)}", place.parent
            try:
                if mode == LINK:
                    os.symlink(data, name, dir_fd=folder)
                else:
                    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
                    with os.fdopen(os.open(name, flags, 0o600, dir_fd=folder), "wb") as file:
                        file.write(data)
                        os.fchmod(file.fileno(), mode & 0o777)
                os.rename(name, place.name, src_dir_fd=folder, dst_dir_fd=folder)
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=folder)

    def _remove_if_empty(self, folder: str) -> None:
        if self.folder_permissions([folder]):
            with contextlib.suppress(OSError), Place(self.root, folder, follow=False) as place:
                os.rmdir(place.name, dir_fd=place.parent)

    def _set_folders(self, permissions: Mapping[str, int]) -> None:
        for path, info in sorted(self.stat(permissions).items()):
            if stat.S_ISDIR(info.st_mode) and info.st_mode & 0o777 != permissions[path]:
                with Place(self.root, path, follow=False) as place:
                    folder = open_folder(place.name, place.parent)
                try:
                    os.fchmod(folder, info.st_mode & 0o7000 | permissions[path])
                finally:
                    os.close(folder)
