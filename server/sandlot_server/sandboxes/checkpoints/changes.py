"""The difference between two checkpoints: file by file for people, and as a patch for git."""

import hashlib
import json
import mmap
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from sandlot_server.sandboxes.checkpoints.git import joined
from sandlot_server.sandboxes.checkpoints.objects import Change, Checkpoint, Objects, git_mode

Described = dict[str, Any]  # the fields of a FileChange, with `hunks` in place of `diff`
Blob = tuple[int, str]  # a file as git has it: its mode, and its content's id
Sides = tuple[Blob | None, Blob | None]  # before and after

MAX_DIFF_BYTES = 512 << 10
_COMPARE = ("diff-tree", "-r", "--find-renames")
_KINDS = {"A": "ADDED", "D": "DELETED"}
_SECTION = b"\ndiff --git "  # every line of a file has a sign before it, so none can look like this


class Differ:
    def __init__(self, objects: Objects) -> None:
        self._git = objects.git
        self._objects = objects

    def describe(self, before: str, after: str, permissions: bool) -> tuple[Described, Iterator[Described]]:
        """The totals, and each file by path. With `permissions`, also the modes that git does not keep."""
        key, saved = json.dumps([before, after, permissions]).encode() + b"\n", self._git.folder / "described"
        # The latest is saved, since each page asks for it again.
        file: IO[bytes] | None = saved.open("rb") if saved.exists() else None
        if file is None or file.readline() != key:
            if file:
                file.close()
            file = self._write(key, saved, self._objects.load(before), self._objects.load(after), permissions)
        return json.loads(file.readline()), _lines_of(file)

    def write_patch(self, before: Checkpoint, after: Checkpoint, output: IO[bytes]) -> None:
        """`git apply` takes paths from the repository's top, and skips the rest without a word."""
        trees = [before.tree, after.tree]
        for name in reversed(before.prefix.split("/")[:-1]):
            made = (self._git.run("mktree", "-z", stdin=joined([f"040000 tree {t}\t{name}"])) for t in trees)
            trees = [tree.decode().strip() for tree in made]
        self._git.run(*_COMPARE, "--binary", "--full-index", *trees, stdout=output)

    def _write(
        self, key: bytes, saved: Path, before: Checkpoint, after: Checkpoint, permissions: bool
    ) -> IO[bytes]:
        changes, digested = self._objects.compare(before, after), {}
        with tempfile.TemporaryFile(dir=self._git.folder) as patch:
            options = ("-z", "--raw", "--numstat", "--patch")
            private = dict.fromkeys({*before.private, *after.private})
            trees = [self._objects.amend(each, private).tree for each in (before, after)]
            self._git.run(*_COMPARE, *options, *trees, stdout=patch)
            os.write(patch.fileno(), _SECTION[1:])  # so that the last section ends like the others
            with mmap.mmap(patch.fileno(), 0, access=mmap.ACCESS_READ) as output:
                files = {each["path"]: each for each in _parse(output)}
                for path, (old, new, ignored) in sorted(changes.items()):
                    modes = [
                        each and (each.mode if permissions else git_mode(each.mode)) for each in (old, new)
                    ]
                    if old and new and (modes[0], old.blob) == (modes[1], new.blob):
                        continue
                    if ignored:
                        kind = "MODIFIED" if old and new else "ADDED" if new else "DELETED"
                        files[path] = {"path": path, "kind": kind, "omission": "IGNORED"}
                        continue
                    digested[before.prefix + path] = sides_of(changes[path])
                    if old and new and modes[0] != modes[1]:
                        blank = {"kind": "MODIFIED", "added_lines": 0, "removed_lines": 0}
                        file = files.setdefault(path, {"path": path, "omission": "MODE_ONLY", **blank})
                        file |= {"old_mode": f"{modes[0]:o}", "new_mode": f"{modes[1]:o}"}
                shown = [files[path] for path in sorted(files)]
                totals = {
                    name: sum(file.get(name, 0) for file in shown)
                    for name in ("added_lines", "removed_lines")
                }
                new_file = tempfile.NamedTemporaryFile(dir=self._git.folder, delete=False)  # noqa: SIM115
                totals_line = json.dumps({**totals, "total_files": len(shown), "digest": digest_of(digested)})
                new_file.write(key + totals_line.encode() + b"\n")
                for file in shown:
                    new_file.write(json.dumps(_with_hunks(file, output)).encode() + b"\n")
        new_file.seek(len(key))
        Path(new_file.name).replace(saved)
        return new_file


def sides_of(change: Change) -> Sides:
    old, new = (each and (git_mode(each.mode), each.blob) for each in change[:2])
    return old, new


def digest_of(changes: Mapping[str, Sides]) -> str:
    return hashlib.sha256("".join(map(json.dumps, sorted(changes.items()))).encode()).hexdigest()


def _lines_of(file: IO[bytes]) -> Iterator[Described]:
    with file:
        yield from map(json.loads, file)


def _parse(output: mmap.mmap) -> list[Described]:
    """From git's three parts: a raw line for each file, then its counts, then its section of the patch."""
    at = 0

    def take() -> str:
        nonlocal at
        start, at = at, output.find(b"\0", at) + 1
        return os.fsdecode(output[start : at - 1])

    files: list[Described] = []
    while output[at : at + 1] == b":":
        old_mode, new_mode, old, new, status = take()[1:].split()
        file: Described = {"old_path": take()} if status[0] == "R" else {}
        file |= {"path": take(), "kind": _KINDS.get(status, "MODIFIED"), "status": status}
        if old_mode != new_mode and status not in _KINDS:
            file |= {"old_mode": old_mode, "new_mode": new_mode}
        if old == new:
            file["omission"] = "MOVED_ONLY" if "old_path" in file else "MODE_ONLY"
        files.append(file)
    for file in files:
        added, removed, _ = take().split("\t", 2)
        if "old_path" in file:
            take(), take()
        if added == "-":
            file.setdefault("omission", "BINARY")
        else:
            file |= {"added_lines": int(added), "removed_lines": int(removed)}
    for file in files:
        file["spans"] = []
        # Git shows a file that became a link, or the reverse, as one removed and one added.
        for _ in range(2 if file.pop("status") == "T" else 1):
            start, at = at, output.find(_SECTION, at + 1)
            if (hunks := output.find(b"\n@@ ", start, at)) >= 0:
                file["spans"].append((hunks + 1, at + 1))
    return files


def _with_hunks(file: Described, output: mmap.mmap) -> Described:
    file, spans = dict(file), file.get("spans", ())
    file.pop("spans", None)
    for name in file.keys() & {"path", "old_path"}:
        file[name] = shown_path(file[name])
    if "omission" in file:
        return file
    if sum(end - start for start, end in spans) <= MAX_DIFF_BYTES:
        hunks = b"".join(output[start:end] for start, end in spans).decode(errors="replace")
        if len(hunks.encode()) <= MAX_DIFF_BYTES:
            return file | ({"hunks": hunks} if hunks else {"omission": "EMPTY"})
    return file | {"omission": "TOO_LARGE"}


def shown_path(path: str) -> str:
    return os.fsencode(path).decode(errors="replace")
