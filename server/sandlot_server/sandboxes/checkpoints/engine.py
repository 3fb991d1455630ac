"""One session's checkpoints, behind requests and replies that are plain JSON, so that they can travel."""

import contextlib
import itertools
import json
import stat
import threading
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from sandlot_server.sandboxes.checkpoints.changes import Described, Differ, Sides, shown_path, sides_of
from sandlot_server.sandboxes.checkpoints.git import Git, NoCheckpoint
from sandlot_server.sandboxes.checkpoints.listing import Lister, top_of
from sandlot_server.sandboxes.checkpoints.merging import Files, Merged, Merger, Move, drop_shadowed
from sandlot_server.sandboxes.checkpoints.objects import Change, Checkpoint, Objects, folders_of
from sandlot_server.sandboxes.checkpoints.recording import Recorder
from sandlot_server.sandboxes.checkpoints.worktree import Worktree
from sandlot_server.sandboxes.contract import Site

_ONLY_READ = ("combine", "page", "summary", "patch", "pack", "blobs")  # these may run beside any other
_NEVER_CUT = ("apply", "pack", "unpack", "link")


def folder_of(site: Site, sandbox_id: str, session_id: str) -> Path:
    return site.folder(sandbox_id) / "checkpoints" / session_id


class Engine:
    """Its public methods are the requests. Call them through `answer`."""

    def __init__(self, site: Site, folder: Path, workspace: Path, max_files: int, max_bytes: int) -> None:
        self._git = Git(folder, site.environ)
        self._objects = Objects(self._git)
        self._worktree = Worktree(workspace, self._objects)
        self._lister = Lister(self._git, workspace, site.environ, (site.data_dir, site.agents_dir))
        self._recorder = Recorder(self._objects, self._worktree, self._lister, (max_files, max_bytes))
        self._merger = Merger(self._objects)
        self._differ = Differ(self._objects)
        self._prepared = False
        self._busy = threading.Lock()

    def answer(self, name: str, arguments: Sequence[Any], seconds: float, file: IO[bytes] | None) -> Any:
        """Raises NoCheckpoint. `file` is for the requests that take or give bytes."""
        try:
            with contextlib.nullcontext() if name in _ONLY_READ else self._busy:
                self._git.allow(None if name in _NEVER_CUT else seconds)
                if not self._prepared:
                    self._git.prepare()
                    self._prepared = True
                return getattr(self, name)(*arguments, *([file] if file else []))
        except TimeoutError:
            cause = f"It took over {seconds:g} s. Use a smaller workspace, or raise checkpoints.max_seconds."
            raise NoCheckpoint(cause, lasting=True) from None
        except OSError as error:
            self._prepared = False
            raise NoCheckpoint(f"Its files could not be copied: {error!a:.300}") from None

    def begin(self) -> str:
        return self._recorder.begin()

    def keep(self, paths: Sequence[str]) -> None:
        self._recorder.keep(paths)

    def finish(self, before: str) -> Move:
        return self._recorder.finish(before)

    def combine(self, moves: Sequence[Move]) -> Move:
        """The first checkpoint, and that with all the moves made on it."""
        objects = self._objects
        start = objects.load(moves[0][0])
        if start.bare:
            way = self._worktree.root.relative_to(top_of(self._worktree.root))
            start = replace(start, prefix=f"{way}/" if way.parts else "", bare=False)

        def read(paths: Collection[str]) -> Files:
            files = objects.files(start) if paths else {}
            return {path: start.entry(path, files.get(path)) for path in paths}

        changes = self._merger.replay(moves, read, on_disk=False).changes
        ignored = {path: change.old for path, change in changes.items() if change.ignored}
        before = objects.amend(replace(start, private={}), ignored, ignored)
        after = objects.amend(before, {path: change.new for path, change in changes.items()}, ignored)
        return objects.save(before), objects.save(after)

    def plan(self, moves: Sequence[Move]) -> tuple[Move, list[str]]:
        """What the moves would do to the workspace, as a move of only those files; and the conflicts."""
        merged = self._merger.replay(moves, self._worktree.read, on_disk=True)
        counting = self._lister.list().files if merged.changes else frozenset()
        self._clear_way(merged, counting)
        changes = merged.changes
        ignored = {p for p, change in changes.items() if change.ignored or (change.old and p not in counting)}
        wanted = self._merger.folder_permissions(moves, self._worktree.folder_permissions)
        had = self._worktree.folder_permissions({*wanted, *(f for path in changes for f in folders_of(path))})
        before = self._sparse({path: change.old for path, change in changes.items()}, ignored, had)
        after = self._sparse({path: change.new for path, change in changes.items()}, ignored, had | wanted)
        return (before, after), sorted(map(shown_path, merged.conflicts))

    def apply(self, move: Move) -> list[str]:
        """Carries out a plan, or what is left of it. If there are conflicts by now, it only returns them."""
        merged = self._merger.replay([move], self._worktree.read, on_disk=True)
        self._clear_way(merged, self._lister.list().files if merged.changes else ())
        if merged.conflicts:
            return sorted(map(shown_path, merged.conflicts))
        folders = self._merger.folder_permissions([move], self._worktree.folder_permissions)
        try:
            self._worktree.write({path: change.new for path, change in merged.changes.items()}, folders)
        except Exception:
            now = self._worktree.read(merged.changes)
            self._worktree.write({p: old for p, (old, _, _) in merged.changes.items() if now[p] != old}, {})
            raise
        return []

    def page(self, move: Move, permissions: bool, start: int, count: int, size: int) -> Any:
        """The totals, and up to `count` files, until they pass `size`."""
        totals, files = self._differ.describe(*move, permissions)
        page = []
        for file in itertools.islice(files, start, start + count):
            page.append(file)
            if (size := size - len(json.dumps(file))) <= 0:
                break
        return totals, page

    def summary(self, move: Move, permissions: bool, size: int) -> list[Described]:
        """Every file, and as many of their diffs as fit in `size`, the smallest first."""
        sizes = []
        for file in self._differ.describe(*move, permissions)[1]:
            names = len(f"{file['path']}{file.get('old_path', '')}".encode())
            size -= names + 40
            sizes.append(len(file["hunks"].encode()) + 2 * names + 20 if "hunks" in file else 0)
        smallest_first = sorted(range(len(sizes)), key=sizes.__getitem__)
        totals = itertools.accumulate(sizes[at] for at in smallest_first)
        # With very many files, the list alone is too long for an event. It is then fetched whole anyway.
        fitting = {
            at for at, total in zip(smallest_first, totals, strict=True) if total <= max(size, 64 << 10)
        }
        files = []
        for at, file in enumerate(self._differ.describe(*move, permissions)[1]):
            if at not in fitting and file.pop("hunks", None):
                file["omission"] = "TOO_LARGE"
            files.append(file)
        return files

    def patch(self, move: Move, output: IO[bytes]) -> None:
        self._differ.write_patch(self._objects.load(move[0]), self._objects.load(move[1]), output)

    def blobs(self, move: Move, output: IO[bytes]) -> tuple[dict[str, Sides], list[str]]:
        """What git would see change, with a pack of the contents; and what was ignored at the start."""
        before, after = map(self._objects.load, move)
        found = {p: sides_of(it) for p, it in self._objects.compare(before, after).items() if not it.ignored}
        changes = {path: (old, new) for path, (old, new) in found.items() if old != new}
        names = "".join(f"{side[1]}\n" for sides in changes.values() for side in sides if side)
        self._git.run(
            "pack-objects", "--stdout", "--quiet", "--window=0", stdin=names.encode(), stdout=output
        )
        return changes, sorted(before.unseen)

    def untracked(self) -> dict[str, list[str]]:
        return self._lister.untracked()

    def link(self, source: str) -> None:
        self._objects.link_from(Path(source))

    def pack(self, output: IO[bytes]) -> None:
        names = self._git.run("cat-file", "--batch-all-objects", "--batch-check=%(objectname)")
        self._git.run("pack-objects", "--stdout", "--quiet", "--window=0", stdin=names, stdout=output)

    def unpack(self, pack: IO[bytes]) -> None:
        self._git.run("index-pack", "--stdin", stdin=pack)

    def _sparse(self, files: Files, ignored: Collection[str], folders: Mapping[str, int]) -> str:
        unusual = {path: mode for path, mode in folders.items() if mode != 0o755}
        return self._objects.save(self._objects.amend(Checkpoint(permissions=unusual), files, ignored))

    def _clear_way(self, merged: Merged, counting: Collection[str]) -> None:
        """A file where a folder must go is a conflict, and so is each file in a folder where one must go."""
        drop_shadowed(merged)
        coming = [path for path, change in merged.changes.items() if change.new and not change.old]
        parents = {folder[:-1] for path in coming for folder in folders_of(path)}
        blockers = {p for p, info in self._worktree.stat(parents).items() if not stat.S_ISDIR(info.st_mode)}
        for path, info in self._worktree.stat(coming).items():
            blockers.update(self._worktree.below(path) if stat.S_ISDIR(info.st_mode) else [path])
        blockers -= {path for path, change in merged.changes.items() if change.old and not change.new}
        _refuse(blockers - self._worktree.files_among(path for path in blockers if path in counting).keys())
        merged.conflicts.update(blockers)
        merged.changes.update({p: Change(entry, None) for p, entry in self._worktree.read(blockers).items()})


def _refuse(blockers: Iterable[str]) -> None:
    for path in sorted(blockers):
        raise NoCheckpoint(
            f"{path!a:.300} is in the way of an earlier file, and no checkpoint has it. Move it away, and "
            "try again."
        )
