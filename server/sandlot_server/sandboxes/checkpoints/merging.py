"""Makes earlier changes again, or in reverse, on files that may have changed otherwise since."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from sandlot_server.sandboxes.checkpoints.git import GitFailed, fields, joined
from sandlot_server.sandboxes.checkpoints.objects import (
    LINK,
    Change,
    Checkpoint,
    Entry,
    Objects,
    folders_of,
    git_mode,
)

T = TypeVar("T")
Move = tuple[str, str]  # from one checkpoint to another
Files = Mapping[str, Entry | None]

_RULES = ".gitignore"


class Merged(NamedTuple):
    changes: dict[str, Change]
    conflicts: set[str]  # in these, the moves have had their way


class Merger:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects

    def replay(
        self, moves: Sequence[Move], read: Callable[[Collection[str]], Files], *, on_disk: bool
    ) -> Merged:
        """`read` gives the files to start from. With `on_disk`, none that was ignored then is removed."""
        chains: dict[str, list[Change]] = {}
        vague = set[str]()  # files whose permissions were not stored
        for move in moves:
            source, target = map(self._objects.load, move)
            changes = self._objects.compare(source, target)
            spared = self._hidden_in(target, changes) if on_disk else ()
            vague |= changes.keys() if source.bare or target.bare else set()
            for path, change in changes.items():
                chain = chains.setdefault(path, [])
                if path in spared:
                    continue
                # Changes that follow on each other count as one, so that those that cancel out are none.
                if chain and chain[-1].new == change.old:
                    change = change._replace(old=chain.pop().old)
                chain.append(change)

        merged, start = Merged({}, set()), read([path for path, chain in chains.items() if chain])
        for path, chain in chains.items():
            if not chain:
                continue
            first = ours = chain[0].old if chain[0].ignored and not on_disk else start[path]
            for base, theirs, _ in chain:
                if path in vague and ours:
                    base, theirs = (_with_permissions_of(ours, each) for each in (base, theirs))
                try:
                    ours = self._merge(base, ours, theirs)
                except _Conflict:
                    merged.conflicts.add(path)
                    ours = theirs
            if ours != first:
                merged.changes[path] = Change(first, ours, chain[-1].ignored)
        merged.conflicts.intersection_update(merged.changes)
        return merged

    def folder_permissions(
        self, moves: Sequence[Move], now: Callable[[Iterable[str]], Mapping[str, int]]
    ) -> dict[str, int]:
        """What the moves make of them, for the folders that they change or may have to make."""
        wanted: dict[str, int] = {}
        for move in moves:
            source, target = (self._objects.load(name).permissions for name in move)
            paths = {path for path in {*source, *target} if path.endswith("/")}
            present = {**now(paths), **wanted}
            for path in paths:
                old, new = source.get(path, 0o755), target.get(path, 0o755)
                if path not in present or present[path] == old != new:
                    wanted[path] = new
        return wanted

    def _hidden_in(self, target: Checkpoint, changes: Mapping[str, Change]) -> set[str]:
        """The files to be removed that it lacks, perhaps only because they were ignored then."""
        removed = [path for path, change in changes.items() if not (change.new or change.ignored)]
        if not (target.bare and removed):
            return {path for path in removed if target.may_hide(path)}
        # It has no list of what was ignored, so its rules must say.
        objects = self._objects
        files = objects.files(target).items()
        rules = {p: entry for p, entry in files if p.rpartition("/")[2] == _RULES and entry.mode != LINK}
        with objects.git.scratch() as scratch:
            for path, data in zip(rules, objects.read([each.blob for each in rules.values()]), strict=True):
                (scratch / path).parent.mkdir(parents=True, exist_ok=True)
                (scratch / path).write_bytes(data)
            asked = joined(f"./{path}" for path in removed)
            found = objects.git.run(
                "check-ignore", "--no-index", "-z", "--stdin", stdin=asked, cwd=scratch, ok=1
            )
        return {path.removeprefix("./") for path in fields(found)}

    def _merge(self, base: Entry | None, ours: Entry | None, theirs: Entry | None) -> Entry | None:
        if not (base and ours and theirs) or LINK in (base.mode, ours.mode, theirs.mode):
            return _pick(base, ours, theirs)
        mode = _pick(base.mode, ours.mode, theirs.mode)
        try:
            return Entry(mode, _pick(base.blob, ours.blob, theirs.blob))
        except _Conflict:
            return Entry(mode, self._merge_lines(ours.blob, base.blob, theirs.blob))

    def _merge_lines(self, *blobs: str) -> str:
        with self._objects.git.scratch() as scratch:
            files = [scratch / name for name in ("ours", "base", "theirs")]
            for file, data in zip(files, self._objects.read(blobs), strict=True):
                file.write_bytes(data)
            try:
                return self._objects.store(self._objects.git.run("merge-file", "-p", *map(os.fspath, files)))
            except GitFailed:  # the lines overlap, or the file is binary
                raise _Conflict from None


def drop_shadowed(merged: Merged) -> None:
    """Moves that were apart can bring both a file, and files in a folder of that name. The folder wins."""
    coming = {path for path, change in merged.changes.items() if change.new}
    for path in coming & {folder[:-1] for each in coming for folder in folders_of(each)}:
        merged.changes[path] = merged.changes[path]._replace(new=None)
        merged.conflicts.add(path)


class _Conflict(Exception):
    pass


def _pick(base: T, ours: T, theirs: T) -> T:
    if theirs in (base, ours):
        return ours
    if ours == base:
        return theirs
    raise _Conflict


def _with_permissions_of(model: Entry, entry: Entry | None) -> Entry | None:
    """For an entry of which only git's mode is known."""
    if entry is None or LINK in (model.mode, entry.mode):
        return entry
    if git_mode(entry.mode) == git_mode(model.mode):
        return Entry(model.mode, entry.blob)
    executable = (model.mode & 0o444) >> 2 if entry.mode & 0o100 else 0
    return Entry(model.mode & ~0o111 | executable, entry.blob)
