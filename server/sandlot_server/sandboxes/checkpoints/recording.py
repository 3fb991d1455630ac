"""Takes checkpoints. An index of Sandlot's own tells which files have changed since the last."""

import json
import os
import time
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from sandlot_server.sandboxes.checkpoints.git import NoCheckpoint, fields, joined, write_file
from sandlot_server.sandboxes.checkpoints.listing import Lister, Listing
from sandlot_server.sandboxes.checkpoints.objects import (
    Checkpoint,
    Entry,
    Objects,
    folders_of,
    note_permissions,
)
from sandlot_server.sandboxes.checkpoints.worktree import Worktree

# Git compares whole seconds, so it misses a `chmod` in the second of the file's last change.
_RECENT_NS = 1_100_000_000
_PACK_FROM_FILES = 200


@dataclass
class _State:
    """What is known beside the index."""

    latest: str
    checkpoint: Checkpoint
    recent: dict[str, int]  # the ctime of each file that had only just changed
    indexed: set[str]
    listing: Listing | None = None
    missing: Collection[str] = ()  # what was listed, and is not in the index
    folders: Collection[str] = ()


class Recorder:
    def __init__(self, objects: Objects, worktree: Worktree, lister: Lister, limits: tuple[int, int]) -> None:
        self._git = objects.git
        self._objects = objects
        self._worktree = worktree
        self._lister = lister
        self._max_files, self._max_bytes = limits
        self._state: _State | None = None
        self._state_file = self._git.folder / "state.json"
        self._turn_file = self._git.folder / "turn.json"  # the files kept for a turn; as old as the turn

    def begin(self) -> str:
        """The checkpoint before a turn."""
        latest = self.take()
        self._turn_file.write_text("{}")
        return latest

    def keep(self, paths: Iterable[str]) -> None:
        """Stores those that no checkpoint has, before an edit tool changes them."""
        root, indexed = self._worktree.root, self._state.indexed if self._state else ()
        kept, began = self._kept()
        real = (Path(os.path.realpath(root / path)) for path in paths if "\0" not in path)
        inside = {str(file.relative_to(root)) for file in real if root in file.parents}
        wanted = {
            p for p in inside if p not in indexed and p not in kept and not p.startswith(self._lister.hidden)
        }
        if wanted := {path for path in wanted if ".git" not in path.lower().split("/")}:
            self._check_limits(self._worktree.files_among(wanted))
            write_file(self._turn_file, json.dumps(kept | self._worktree.read(wanted)).encode())
            os.utime(self._turn_file, ns=(began, began))

    def finish(self, name: str) -> tuple[str, str]:
        """Two checkpoints that differ by what was done since `name`, and not by which files count."""
        latest, (kept, began) = self.take(), self._kept()
        if latest == name and not kept:
            return name, name
        assert self._state
        objects, indexed = self._objects, self._state.indexed
        before, after = objects.load(name), self._state.checkpoint
        changes = objects.compare(before, after)
        added = {path for path, change in changes.items() if not change.old}
        removed = {path for path, change in changes.items() if not change.new}

        # What an edit tool replaced while git ignored it, or made and git ignores.
        edited = {
            path: entry if before.may_hide(path) else None
            for path, entry in kept.items()
            if (path in added and entry and before.may_hide(path)) or not (path in indexed or path in removed)
        }
        # What counted, and is still there but ignored.
        hidden = self._worktree.files_among(removed).keys()
        # What was ignored, and counts now. If the turn changed it, its earlier content is not known.
        revealed = self._worktree.stat(path for path in added - edited.keys() if before.may_hide(path))
        found = {
            path: changes[path].new
            for path, info in revealed.items()
            if path in before.unseen or info.st_ctime_ns <= began
        }
        if edited or found:
            name = objects.save(objects.amend(before, edited | found, edited))
        if private := edited.keys() | hidden:
            self._check_limits(self._worktree.files_among(private))
            latest = objects.save(objects.amend(after, self._worktree.read(private), private))
        return name, latest

    def take(self) -> str:
        state, self._state = self._state or self._load(), None  # a failure leaves it to be loaded again
        git, root = self._git, self._worktree.root
        now = time.time_ns()
        with git.start("diff-files", "-z", "--name-only", "--ignore-submodules", cwd=root) as dirty:
            listing = self._lister.list()
            folders = self._worktree.folder_permissions(state.folders)
            stale = set(fields(dirty(0)))
        recent = self._worktree.files_among(state.recent)
        unnoticed = {p for p, info in recent.items() if info.st_ctime_ns != state.recent[p]} - stale
        if listing is not state.listing:
            state.missing = listing.files - state.indexed
            stale |= state.indexed - listing.files
        present = self._worktree.files_among(((stale | unnoticed) & listing.files).union(state.missing))
        self._check_limits(present)
        # Git could not add one that it cannot read either. What the index has of it stays.
        readable = {p for p in present if os.access(root / p, os.R_OK, follow_symlinks=False)}
        gone = stale - present.keys()

        checkpoint, permissions = state.checkpoint, dict(state.checkpoint.permissions)
        if readable or gone or not state.latest:
            self._state_file.unlink(missing_ok=True)
            self._update_index(gone | (unnoticed & readable), readable)
            state.indexed = set(fields(git.run("ls-files", "-z")))
            checkpoint = replace(checkpoint, tree=git.run("write-tree").decode().strip())
        if readable or gone or listing is not state.listing:
            state.missing = listing.files - state.indexed
            parents = {path[: path.rfind("/") + 1] for path in state.indexed}
            state.folders = {folder for parent in parents for folder in folders_of(parent)}
            folders = self._worktree.folder_permissions(state.folders)
            permissions = {p: mode for p, mode in permissions.items() if p in state.indexed or p in folders}
        for path, info in (recent | present).items():
            if path in state.indexed:
                note_permissions(permissions, path, info.st_mode)
        for path, mode in folders.items():
            if mode != permissions.get(path, 0o755):
                note_permissions(permissions, path, mode)
        checkpoint = Checkpoint(checkpoint.tree, permissions, {}, listing.ignored, self._lister.prefix)
        if checkpoint != state.checkpoint or not state.latest:
            state.latest = self._objects.save(checkpoint)

        times = {path: info.st_ctime_ns for path, info in (recent | present).items() if path in state.indexed}
        times = {path: ctime for path, ctime in times.items() if ctime > now - _RECENT_NS}
        if state.recent and not times:  # or git would go on distrusting their times, and read them each time
            git.run("update-index", "--force-write-index", cwd=root)
        write_file(self._state_file, json.dumps([state.latest, times]).encode())
        state.checkpoint, state.recent, state.listing = checkpoint, times, listing
        self._state = state
        return state.latest

    def _load(self) -> _State:
        (self._git.folder / "index.lock").unlink(missing_ok=True)  # of a git that was cut off
        try:
            latest, recent = json.loads(self._state_file.read_bytes())
        except (FileNotFoundError, ValueError):  # the index may be ahead of the permissions that are known
            (self._git.folder / "index").unlink(missing_ok=True)
            return _State("", Checkpoint(), {}, set())
        return _State(
            latest, self._objects.load(latest), recent, set(fields(self._git.run("ls-files", "-z")))
        )

    def _kept(self) -> tuple[dict[str, Entry | None], int]:
        try:
            said, began = json.loads(self._turn_file.read_bytes()), self._turn_file.stat().st_mtime_ns
        except (FileNotFoundError, ValueError):
            return {}, 0
        return {path: entry and Entry(*entry) for path, entry in said.items()}, began

    def _update_index(self, gone: Collection[str], present: Collection[str]) -> None:
        git, root = self._git, self._worktree.root
        if gone:
            git.run("update-index", "--force-remove", "-z", "--stdin", stdin=joined(gone), cwd=root)
        if present:
            add = ("update-index", "--add", "--remove", "--replace", "-z", "--stdin")
            packed = len(present) >= _PACK_FROM_FILES and self._packs_in_bulk()
            options = ("-c", "core.bigFileThreshold=0") if packed else ()
            git.run(*options, *add, stdin=joined(sorted(present)), cwd=root)

    def _packs_in_bulk(self) -> bool:
        """One pack is quicker to write, and to link, than a file for each. Older gits make a pack of each."""
        version = self._git.run("version").split()[2].split(b".")
        return (int(version[0]), int(version[1])) >= (2, 37)

    def _check_limits(self, files: Mapping[str, os.stat_result]) -> None:
        if len(files) > self._max_files or sum(info.st_size for info in files.values()) > self._max_bytes:
            raise NoCheckpoint(
                f"It has over {self._max_files} files or {self._max_bytes / (1 << 20):g} MiB to copy. Add "
                "large ones to .gitignore, or raise checkpoints.max_files and checkpoints.max_bytes.",
                lasting=True,
            )
