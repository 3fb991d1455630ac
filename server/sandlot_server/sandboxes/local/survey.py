"""Finds out where paths really lead, and what folders hold. It reads no file's content."""

import fnmatch
import glob
import os
import posixpath
import re
import time
from collections.abc import Iterator
from itertools import islice

from sandlot_server.sandboxes.contract import Findings, Survey
from sandlot_server.sandboxes.local.paths import Mapped

_MAX_SECONDS = 5
_MAX_LINKS = 40
_MAX_FOUND = 500  # for one glob or one folder
_PROCESS_PATH = re.compile(r"/proc/[^/]+/(?:task/[^/]+/)?(?:cwd|root|fd|map_files)(?:/|$)")


def take_survey(survey: Survey, workspace: Mapped) -> Findings:
    surveyor = _Surveyor(workspace)
    for pattern in survey.globs:
        surveyor.expand(pattern)
    for path in survey.paths:
        surveyor.follow(path)
    if survey.wanted:
        wanted = re.compile("|".join(map(fnmatch.translate, survey.wanted)))
        for folder in survey.folders:
            surveyor.search(folder, wanted)
    surveyor.add_hard_links()
    return surveyor.found


class _Surveyor:
    def __init__(self, workspace: Mapped) -> None:
        self.found = Findings()
        self._workspace = workspace
        self._deadline = time.monotonic() + _MAX_SECONDS
        self._shared: dict[int, list[str]] = {}  # by inode: the paths to files with several hard links

    def expand(self, pattern: str) -> None:
        outside, inside = self._workspace.outside, self._workspace.inside
        found = glob.iglob(outside(pattern))  # noqa: PTH207 - pathlib's shows dot files
        matches = [inside(path) for path in islice(found, _MAX_FOUND + 1)]
        if len(matches) > _MAX_FOUND:
            self.found.unsure.append(pattern)
        self.found.matches[pattern] = matches[:_MAX_FOUND]
        for path in self.found.matches[pattern]:
            self.follow(path)

    def follow(self, path: str) -> None:
        if path in self.found.names:
            return
        names = self.found.names[path] = self._names_of(path)
        if self._is_folder(names):
            self.found.folders.append(path)
            return
        try:
            status = os.lstat(self._workspace.outside(names[-1]))
        except (OSError, ValueError):
            self.found.missing.append(path)
            return
        if status.st_nlink > 1:
            self._shared.setdefault(status.st_ino, []).append(path)

    def search(self, folder: str, wanted: re.Pattern[str]) -> None:
        """Follows links, as some searches do."""
        files = self.found.inside[folder] = []
        pending, entered = [folder], set()
        counts = {True: 0, False: 0}  # apart for links, so that many plain files cannot hide one
        while pending:
            top = pending.pop()
            names = self._names_of(top)
            if names[-1] in entered:
                continue
            entered.add(names[-1])
            for entry in self._entries(names[-1], folder):
                below = self._workspace.inside(entry.path)[len(names[-1].rstrip("/")) :]
                path, is_link = top.rstrip("/") + below, entry.is_symlink()
                its_names = self._names_of(path) if is_link else [name.rstrip("/") + below for name in names]
                if is_link and self._is_folder(its_names):
                    pending.append(path)
                elif any(map(wanted.match, its_names)):
                    counts[is_link] += 1
                    if counts[is_link] <= _MAX_FOUND:
                        files.append(path)
                        self.found.names.setdefault(path, its_names)
        if max(counts.values()) > _MAX_FOUND:
            self.found.unsure.append(folder)

    def add_hard_links(self) -> None:
        """Those in the workspace. A file does not know its other names, so they must be searched for."""
        if self._shared:
            for entry in self._entries(self._workspace.seen_as, ""):
                for path in self._shared.get(entry.inode(), ()):
                    if (name := self._workspace.inside(entry.path)) not in (names := self.found.names[path]):
                        names.insert(-1, name)

    def _is_folder(self, names: list[str]) -> bool:
        return posixpath.isdir(self._workspace.outside(names[-1]))

    def _entries(self, top: str, asked: str) -> Iterator[os.DirEntry[str]]:
        """All below `top` that is no folder. `asked` is marked as unsure if the time runs out."""
        pending = [self._workspace.outside(top)]
        if self._workspace.seen_as != self._workspace.folder and top == "/":
            pending.append(self._workspace.folder)
        while pending:
            if time.monotonic() > self._deadline:
                self.found.unsure.append(asked)
                return
            try:
                with os.scandir(pending.pop()) as listing:
                    entries = list(listing)
            except OSError:  # then the agent cannot list it either
                continue
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    yield entry
                elif entry.path not in ("/proc", "/sys"):
                    pending.append(entry.path)

    def _names_of(self, path: str) -> list[str]:
        """As it is written, after each link on its way, and last as it really is."""
        names, here, ahead = [_normal(path)], "/", path.split("/")[::-1]
        while ahead:
            step = _normal(f"{here}/{ahead.pop()}")
            if step.startswith("/proc/") or len(names) > _MAX_LINKS:
                # Such links lead elsewhere for each process.
                here = _normal("/".join([step, *reversed(ahead)]))
                if len(names) > _MAX_LINKS or _PROCESS_PATH.match("/".join([step, *reversed(ahead)])):
                    self.found.unsure.append(path)
                break
            try:
                # Not pathlib's, which would drop a trailing slash or a dot.
                target = os.readlink(self._workspace.outside(step))  # noqa: PTH115
            except (OSError, ValueError):
                here = step
                continue
            here = "/" if target.startswith("/") else here
            ahead += target.split("/")[::-1]
            names.append(_normal("/".join([here, *reversed(ahead)])))
        return [*dict.fromkeys(name for name in names if name != here), here]


def _normal(path: str) -> str:
    return "/" + posixpath.normpath(path).lstrip("/")
