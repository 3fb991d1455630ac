"""Turns a session's diff, and its agent's commits, into commits on top of the one that it started from.

The diff is of a workspace after set-up, and the commits may hold anything. What comes out differs from the
base by the diff alone. A commit that held nothing else keeps its id.
"""

import os
import re
import tempfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import IO

import anyio

from sandlot_server.environments.git import GITLINK, Failed, Git, scratch_folder
from sandlot_server.environments.mirrors import Mirror
from sandlot_server.errors import FailedPrecondition, ResourceExhausted
from sandlot_server.masking.masker import Masker
from sandlot_server.sandboxes.checkpoints.changes import Blob, Sides, shown_path
from sandlot_server.sandboxes.checkpoints.git import fields, joined, make_repository
from sandlot_server.sandboxes.checkpoints.objects import LINK, folders_of

Files = Mapping[str, Blob | None]

_MAX_COMMITS = 1000
_NOT_PUSHED_YET = ("--not", "--alternate-refs")
_AS_THEY_ARE = "* -text -ident -working-tree-encoding\n"
_REWRITTEN = re.compile(rb"^(tree|parent|gpgsig\S*|mergetag) .*\n( .*\n)*", re.M)


class Stage(Git):
    """A repository for one push, which borrows the mirror's objects and adds none to it."""

    def __init__(self, folder: Path, mirror: Mirror, environ: Mapping[str, str], base: str) -> None:
        super().__init__(folder, environ)
        make_repository(folder, b"[core]\nrepositoryformatversion = 0\nbare = false\n")
        (folder / "objects/info").mkdir()
        (folder / "objects/info/alternates").write_text(f"{mirror.folder}/objects\n")
        self._base = base
        self._files: Files = {}  # of the base
        self._set_up: Files = {}  # the changed files that were not as in the base when the work began
        self._changes: Files = {}

    async def add_pack(self, pack: IO[bytes], *checks: str) -> None:
        await self.run("index-pack", "--stdin", *checks, stdin=pack)

    async def apply(self, diff: Mapping[str, Sides]) -> str:
        """The tree of the base with the diff made on it."""
        self._files = files = await self.files(self._base)
        for path in diff:
            for folder in (each[:-1] for each in folders_of(path)):
                if files.get(folder, (0, ""))[0] == GITLINK:
                    raise FailedPrecondition(
                        "SUBMODULE_CHANGED",
                        f"{shown_path(path)} is in the submodule {shown_path(folder)}, which is another "
                        "repository. Have the agent take that change back.",
                    )
        old, new = [await self._as_git_adds({path: it[side] for path, it in diff.items()}) for side in (0, 1)]
        self._set_up = {path: old[path] for path in diff if files.get(path) not in (old[path], diff[path][0])}
        changes = dict(new)
        for path in self._set_up:
            try:
                changes[path] = await self._without_set_up(path, new[path])
            except ValueError:
                raise FailedPrecondition(
                    "PUSH_CONFLICT",
                    f"The agent's change to {shown_path(path)} builds on one that set-up, or someone outside "
                    "a turn, made, which is not pushed. Have set-up leave that file alone.",
                ) from None
        self._changes = changes
        return await self._tree(self._base, changes)

    async def clean(self, head: str, ignored: Collection[str]) -> str:
        """The agent's commits, without what the diff lacks. `ignored` is as of the session's start."""
        if not (head and await self.is_ancestor(self._base, head)):
            return self._base
        listed = await self.line(
            "rev-list", "--reverse", "--topo-order", "--parents", head, *_NOT_PUSHED_YET, self._base
        )
        if len(lines := listed.splitlines()) > _MAX_COMMITS:
            raise ResourceExhausted("PUSH_TOO_LARGE", f"There are over {_MAX_COMMITS} commits. Squash them.")
        extra = (await self._since_base(head)).keys() - self._changes.keys()
        new: dict[str, str] = {}
        for commit, *parents in map(str.split, lines):
            fixes: dict[str, Blob | None] = {}
            for path, blob in (await self._since_base(commit)).items():
                was_ignored = any(each in ignored for each in (path, *folders_of(path)))
                if path in self._set_up:
                    try:
                        fixes[path] = await self._without_set_up(path, blob)
                    except ValueError:
                        fixes[path] = self._files.get(path)
                elif path in extra or (was_ignored and path not in self._changes):
                    fixes[path] = self._files.get(path)
            new_parents = list(dict.fromkeys(new.get(parent, parent) for parent in parents))
            if fixes or new_parents != parents:
                new[commit] = await self._rewritten(commit, await self._tree(commit, fixes), new_parents)
        return new.get(head, head)

    async def commit(
        self, parent: str, tree: str, message: str, author: tuple[str, str], seconds: int
    ) -> str:
        """The parent itself, if it has that tree."""
        if await self._tree(parent, {}) == tree:
            return parent
        person = {"NAME": author[0], "EMAIL": author[1], "DATE": f"{seconds} +0000"}
        env = {f"GIT_{role}_{key}": it for role in ("AUTHOR", "COMMITTER") for key, it in person.items()}
        return await self.line("commit-tree", "-p", parent, tree, stdin=f"{message}\n".encode(), env=env)

    async def refuse_secrets(self, commit: str, masker: Masker) -> None:
        """In any new file, name or message, also one that a later commit takes away."""
        listed = await self.run("rev-list", "--objects", commit, *_NOT_PUSHED_YET, self._base)
        with tempfile.TemporaryFile(dir=self.folder) as objects:
            await self.run(
                "cat-file", "--batch=%(objectsize) %(objecttype) %(rest)", stdin=listed, stdout=objects
            )
            if place := await anyio.to_thread.run_sync(_find_secret, objects, masker):
                raise FailedPrecondition(
                    "SECRET_IN_PUSH",
                    f"Nothing was pushed: {masker.text(place)} holds one of the session's secrets. Have the "
                    "agent take it out, of its commits too.",
                )

    async def _since_base(self, commit: str) -> dict[str, Blob | None]:
        raw = fields(await self.run("diff-tree", "-r", "-z", self._base, commit))
        sides = ((path, info.split()) for info, path in zip(raw[::2], raw[1::2], strict=True))
        return {path: (int(it[1], 8), it[3]) if int(it[1], 8) else None for path, it in sides}

    async def _without_set_up(self, path: str, work: Blob | None) -> Blob | None:
        """Raises ValueError if the two changes cannot be told apart."""
        base, start = self._files.get(path), self._set_up[path]
        if work in (start, base):
            return base
        if work is None or start is None:
            return work
        if base is None or LINK in (base[0], start[0], work[0]):
            raise ValueError
        mode = base[0] if work[0] == start[0] else work[0]
        if work[1] == start[1] or base[1] == start[1]:
            return mode, base[1] if work[1] == start[1] else work[1]
        async with scratch_folder(self.folder) as folder:
            for name, (_, blob) in zip("abc", (base, start, work), strict=True):
                (folder / name).write_bytes(await self.run("cat-file", "blob", blob))
            try:
                merged = await self.run("merge-file", "-p", *(str(folder / name) for name in "abc"))
            except Failed:
                raise ValueError from None
        return mode, await self.line("hash-object", "-w", "--stdin", stdin=merged)

    async def _as_git_adds(self, files: Files) -> Files:
        """A checkpoint has a file's bytes, and `git add` would apply .gitattributes to its line endings."""
        present, attributes = {path: it for path, it in files.items() if it}, self.folder / "info/attributes"
        async with scratch_folder(self.folder) as tree:
            await self.run("read-tree", "--empty")
            await self._update_index(present)
            attributes.write_text(_AS_THEY_ARE)
            await self.run("checkout-index", "--all", tree=tree)
            attributes.unlink()
            await self.run("read-tree", self._base)
            await self.run(
                "update-index", "--add", "--replace", "-z", "--stdin", stdin=joined(present), tree=tree
            )
        added = await self.files(await self.line("write-tree"))
        return {path: added[path] if path in present else None for path in files}

    async def _tree(self, commit: str, changes: Files) -> str:
        if not changes:
            return await self.line("rev-parse", f"{commit}^{{tree}}")
        await self.run("read-tree", commit)
        await self._update_index(changes)
        return await self.line("write-tree")

    async def _update_index(self, files: Files) -> None:
        removals = [f"0 {'0' * 40}\t{path}" for path, it in files.items() if not it]
        additions = [f"{it[0]:o} {it[1]}\t{path}" for path, it in files.items() if it]
        await self.run("update-index", "-z", "--index-info", stdin=joined(removals + additions))

    async def _rewritten(self, commit: str, tree: str, parents: list[str]) -> str:
        """Its parent, if nothing is left of it."""
        if len(parents) == 1 and await self._tree(parents[0], {}) == tree:
            return parents[0]
        head, _, message = (await self.run("cat-file", "commit", commit)).partition(b"\n\n")
        links = f"tree {tree}\n" + "".join(f"parent {parent}\n" for parent in parents)
        data = links.encode() + _REWRITTEN.sub(b"", head + b"\n") + b"\n" + message
        return await self.line("hash-object", "-w", "-t", "commit", "--stdin", stdin=data)


def _find_secret(objects: IO[bytes], masker: Masker) -> str:
    objects.seek(0)
    while header := objects.readline():
        size, kind, path = header.rstrip(b"\n").split(b" ", 2)
        if masker.found_in(objects.read(int(size))):
            name = shown_path(os.fsdecode(path))
            return {b"commit": "a commit's message", b"tree": f"a file's name in {name or '.'}"}.get(
                kind, name
            )
        objects.read(1)
    return ""
