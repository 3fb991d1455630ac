"""How a checkpoint is stored: as a commit, whose tree has the files that count.

Its message has what a tree cannot hold, or must not: permissions, and the ignored files that a turn edited.
So a tree can be pushed or made into a patch as it is.
"""

import functools
import json
import os
import stat
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from sandlot_server.sandboxes.checkpoints.git import Git, NoCheckpoint, fields, joined

EMPTY_TREE = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"
LINK = stat.S_IFLNK


class Entry(NamedTuple):
    """A file or a link."""

    mode: int  # with its type, as in `st_mode`
    blob: str


class Change(NamedTuple):
    old: Entry | None
    new: Entry | None
    ignored: bool = False


@dataclass(frozen=True)
class Checkpoint:
    tree: str = EMPTY_TREE
    # Where they are not 644 or 755. A folder's path ends in a slash.
    permissions: Mapping[str, int] = field(default_factory=dict)
    private: Mapping[str, Entry | None] = field(default_factory=dict)  # ignored files; None if missing
    unseen: Collection[str] = ()  # the other ignored files and folders that were there
    prefix: str = ""  # from the top of the user's repository to the workspace
    bare: bool = False  # Sandlot 0.1 stored only the tree

    def entry(self, path: str, in_tree: Entry | None) -> Entry | None:
        if path in self.private:
            return self.private[path]
        if in_tree and path in self.permissions and in_tree.mode != LINK:
            return Entry(stat.S_IFREG | self.permissions[path], in_tree.blob)
        return in_tree

    def may_hide(self, path: str) -> bool:
        """Whether a file that it does not have may have been there all the same."""
        return path in self.unseen or any(folder in self.unseen for folder in folders_of(path))


def folders_of(path: str) -> list[str]:
    """Outermost first, each with a slash."""
    return [path[: at + 1] for at, letter in enumerate(path) if letter == "/"]


def git_mode(mode: int) -> int:
    """What git keeps of it."""
    return LINK if stat.S_ISLNK(mode) else stat.S_IFREG | (0o755 if mode & stat.S_IXUSR else 0o644)


def note_permissions(permissions: dict[str, int], path: str, mode: int | None) -> None:
    permissions.pop(path, None)
    usual = 0o755 if path.endswith("/") else git_mode(mode or 0) & 0o777
    if mode and not stat.S_ISLNK(mode) and mode & 0o777 != usual:
        permissions[path] = mode & 0o777


class Objects:
    def __init__(self, git: Git) -> None:
        self.git = git
        self.load = functools.lru_cache(maxsize=8)(self._load)

    def _load(self, name: str) -> Checkpoint:
        if name == EMPTY_TREE:
            return Checkpoint(bare=True)
        found, _, commit = self.git.run("cat-file", "--batch", stdin=f"{name}\n".encode()).partition(b"\n")
        if b" commit " not in found:
            raise NoCheckpoint(
                "That checkpoint is not in this server's data folder: another replica may have taken it. A "
                "rewind with keep_files, of only the agent's memory, does not need it."
            )
        tree, message = commit.split()[1].decode(), commit.partition(b"\n\n")[2].strip()
        if message == b"-":
            return Checkpoint(tree, bare=True)
        said = json.loads(message)
        private = {path: entry and Entry(*entry) for path, entry in said["private"].items()}
        return Checkpoint(tree, said["permissions"], private, frozenset(said["unseen"]), said["prefix"])

    def save(self, checkpoint: Checkpoint) -> str:
        said = {name: getattr(checkpoint, name) for name in ("permissions", "private", "prefix")}
        message = json.dumps({**said, "unseen": sorted(checkpoint.unseen)}, sort_keys=True)
        commit = self.git.run(
            "commit-tree", checkpoint.tree, stdin=b"-" if checkpoint.bare else message.encode()
        )
        return commit.decode().strip()

    def amend(
        self, checkpoint: Checkpoint, entries: Mapping[str, Entry | None], ignored: Collection[str] = ()
    ) -> Checkpoint:
        permissions = dict(checkpoint.permissions)
        private = {path: entry for path, entry in checkpoint.private.items() if path not in entries}
        removals, additions = [], []
        for path, entry in entries.items():
            if path in ignored:
                private[path] = entry
                continue
            note_permissions(permissions, path, entry and entry.mode)
            if entry:
                additions.append(f"{git_mode(entry.mode):o} {entry.blob}\t{path}")
            else:
                removals.append(f"0 {'0' * 40}\t{path}")
        tree = checkpoint.tree
        if removals or additions:
            with self.git.scratch() as scratch:
                env = {"GIT_INDEX_FILE": str(scratch / "index")}
                self.git.run("read-tree", tree, env=env)
                self.git.run(
                    "update-index", "-z", "--index-info", stdin=joined(removals + additions), env=env
                )
                tree = self.git.run("write-tree", env=env).decode().strip()
        return replace(checkpoint, tree=tree, permissions=permissions, private=private)

    def files(self, checkpoint: Checkpoint) -> dict[str, Entry]:
        """Those of its tree, with the modes that git keeps."""
        lines = (
            line.partition("\t") for line in fields(self.git.run("ls-tree", "-r", "-z", checkpoint.tree))
        )
        return {path: Entry(int(info[:6], 8), info[-40:]) for info, _, path in lines}

    def compare(self, before: Checkpoint, after: Checkpoint) -> dict[str, Change]:
        in_trees: dict[str, tuple[Entry | None, Entry | None]] = {}
        if before.tree != after.tree:
            raw = fields(self.git.run("diff-tree", "-r", "-z", before.tree, after.tree))
            for info, path in zip(raw[::2], raw[1::2], strict=True):
                old_mode, new_mode, old, new, _ = info[1:].split()
                in_trees[path] = _entry(old_mode, old), _entry(new_mode, new)
        private = {*before.private, *after.private}
        if before.bare or after.bare:
            before, after = (replace(each, permissions={}) for each in (before, after))
        moded = {path for path, _ in before.permissions.items() ^ after.permissions.items()}
        if rest := {path for path in moded | private if not path.endswith("/")} - in_trees.keys():
            files = self.files(after)
            in_trees |= {path: (files.get(path), files.get(path)) for path in rest}
        changes = {
            path: Change(before.entry(path, old), after.entry(path, new), path in private)
            for path, (old, new) in in_trees.items()
        }
        return {path: change for path, change in changes.items() if change.old != change.new}

    def read(self, blobs: Sequence[str]) -> Iterator[bytes]:
        with tempfile.TemporaryFile(dir=self.git.folder) as file:
            self.git.run("cat-file", "--batch", stdin="".join(f"{b}\n" for b in blobs).encode(), stdout=file)
            file.seek(0)
            for _ in blobs:
                if not (size := file.readline().split()[-1]).isdigit():
                    raise NoCheckpoint("A file is missing from the checkpoint, which is damaged.")
                yield file.read(int(size))
                file.read(1)

    def store(self, data: bytes) -> str:
        return self.git.run("hash-object", "-w", "--stdin", stdin=data).decode().strip()

    def link_from(self, source: Path) -> None:
        """Gets all objects of another repository, as links to the same unchanging files."""
        for file in (source / "objects").glob("*/*"):
            if not any(name.startswith("tmp_") for name in file.parts[-2:]):  # a checkpoint in progress
                (folder := self.git.folder / "objects" / file.parent.name).mkdir(exist_ok=True)
                if not (folder / file.name).exists():
                    os.link(file, folder / file.name)


def _entry(mode: str, blob: str) -> Entry | None:
    return Entry(int(mode, 8), blob) if int(mode, 8) else None
