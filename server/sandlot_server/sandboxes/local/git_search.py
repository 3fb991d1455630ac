"""Finds every git folder beneath some folders, at any depth and whatever the ignore rules say."""
# Paths are plain strings here, since a workspace may have a hundred thousand folders.

import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from sandlot_server.sandboxes.local.git_layout import target_of

_STABLE_NS = 2 * 10**9  # a folder can change twice within one tick of its file system's clock


class Found(NamedTuple):
    git_folders: set[Path]
    pointers: set[Path]  # each `.git` and `commondir`, which say where a git folder is


class _Listing(NamedTuple):
    changed_ns: int
    folders: list[str]
    has_dot_git: bool
    has_head: bool


def is_git_folder(folder: Path) -> bool:
    """A worktree's own has HEAD and `commondir`; the folder that this names needs no HEAD."""
    has = {name for name in ("HEAD", "commondir", "objects", "refs") if os.path.lexists(folder / name)}
    is_real = os.path.realpath(folder) == str(folder)
    return is_real and (has >= {"HEAD", "commondir"} or has >= {"objects", "refs"})


class Search:
    """It lists again only the folders that have changed since its last run."""

    def __init__(self) -> None:
        self._listings: dict[str, _Listing] = {}

    def run(self, roots: Iterable[Path], skipped: Iterable[Path] = ()) -> Found:
        found, seen, pending = Found(set(), set()), set(map(str, skipped)), list(map(str, roots))
        listings, stable_before = {}, time.time_ns() - _STABLE_NS
        while pending:
            if (folder := pending.pop()) in seen:
                continue
            seen.add(folder)
            listing = self._list(folder)
            if listing.changed_ns < stable_before:
                listings[folder] = listing
            if listing.has_dot_git:
                add_pointer(found, Path(folder, ".git"))
            if listing.has_head:
                _add_folder(found, Path(folder))
                if folder.endswith("/.git") or "/.git/" in folder:
                    seen.add(f"{folder}/objects")
            pending += listing.folders
        self._listings = listings
        return found

    def _list(self, folder: str) -> _Listing:
        try:
            changed = os.lstat(folder).st_ctime_ns
            if (known := self._listings.get(folder)) and known.changed_ns == changed:
                return known
            entries = list(os.scandir(folder))
        except OSError:  # git can still use a folder that cannot be listed
            return _Listing(time.time_ns(), [], os.path.lexists(f"{folder}/.git"), True)
        names = {entry.name for entry in entries}
        folders = [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
        return _Listing(changed, folders, ".git" in names, "HEAD" in names)


def add_pointer(found: Found, pointer: Path) -> None:
    found.pointers.add(pointer)
    if target := target_of(pointer):
        _add_folder(found, target)


def _add_folder(found: Found, folder: Path) -> None:
    if folder not in found.git_folders and is_git_folder(folder):
        found.git_folders.add(folder)
        if os.path.lexists(folder / "commondir"):
            add_pointer(found, folder / "commondir")
