"""Takes and restores the checkpoints of one session's workspace."""

import functools
import os
import shutil
import stat
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import anyio

from sandlot import v1 as pb
from sandlot_server.config.schema import MIB, CheckpointsConfig
from sandlot_server.sandboxes.contract import Site
from sandlot_server.workspaces.checkpoints.changes import file_changes
from sandlot_server.workspaces.checkpoints.git import Git, NoCheckpoint, fields
from sandlot_server.workspaces.checkpoints.ignore_rules import outside_rules

T = TypeVar("T")

_EMPTY_TREE = "4b825dc642cb6eb9a060e54bf8d69288fbee4904"
_PLACEHOLDER = b"100644 e69de29bb2d1d6434b8b29ae775ad8c2e48c5391\t%b.sandlot-placeholder"
_MAX_NESTING = 16
_STATUS = ("status", "--porcelain", "-z", "--untracked-files=all", "--no-renames", "--ignore-submodules=all")


def folder_of(site: Site, sandbox_id: str, session_id: str) -> Path:
    return site.folder(sandbox_id) / "checkpoints" / session_id


class Repository:
    """Every method raises NoCheckpoint if it cannot do its work."""

    def __init__(self, site: Site, sandbox: pb.Sandbox, session_id: str, config: CheckpointsConfig) -> None:
        self._workspace = Path(sandbox.workspace)
        self._config = config
        self._git = Git(folder_of(site, sandbox.id, session_id), self._workspace, site.environ)
        self._prepared = False
        self._own_thread = anyio.CapacityLimiter(1)  # so that a slow workspace holds up no other
        # Not an ignore rule, which the workspace's own could override.
        self._left_out = [
            f":(exclude,literal){folder.relative_to(self._workspace)}"
            for folder in (site.data_dir, site.agents_dir)
            if folder.is_relative_to(self._workspace)
        ]

    async def take(self, also: str = "") -> str:
        """Returns its id. It has the files that are not ignored, and any that the checkpoint `also` has."""
        return await self._in_thread(lambda: self._take(also), self._config.max_seconds)

    async def changes(self, before: str, after: str) -> list[pb.FileChange]:
        if before == after:
            return []
        return await self._in_thread(lambda: file_changes(self._git, before, after), self._config.max_seconds)

    async def restore(self, checkpoint: str) -> set[str]:
        """Call it right after `take(also=checkpoint)`, which keeps all that this replaces.

        Returns the paths that it left alone, since they were ignored then.
        """
        return await self._in_thread(lambda: self._restore(checkpoint), None)

    async def inherit(self, source: "Repository") -> None:
        """Gets all checkpoints of another, as links to the same unchanging files."""
        folders = source._git.folder / "objects", self._git.folder / "objects"
        await self._in_thread(
            lambda: shutil.copytree(*folders, copy_function=_link, dirs_exist_ok=True), None
        )

    async def _in_thread(self, work: Callable[[], T], seconds: float | None) -> T:
        def run() -> T:
            prepared, self._prepared = self._prepared, False
            self._git.deadline = seconds and time.monotonic() + seconds
            if not prepared:
                self._git.prepare(outside_rules(self._workspace))
            result, self._prepared = work(), True
            return result

        try:
            return await anyio.to_thread.run_sync(run, abandon_on_cancel=True, limiter=self._own_thread)
        except OSError as error:
            raise NoCheckpoint(f"Its files could not be copied: {error!a:.300}") from None
        except subprocess.TimeoutExpired:
            cause = f"It took over {seconds:g} s. Use a smaller workspace, or raise checkpoints.max_seconds."
            raise NoCheckpoint(cause, lasting=True) from None

    def _take(self, also: str) -> str:
        git, entries = self._git, self._status()
        paths = [entry[3:] for entry in entries if entry[1:2] != b" "]
        if also:
            if not git.run("rev-parse", "--quiet", "--verify", f"{also}^{{object}}", ok=1):
                raise NoCheckpoint(
                    "That checkpoint is not in this server's data folder: another replica may have taken it. "
                    "Set keep_files to rewind only the agent's memory."
                )
            paths += self._differing(git.head or _EMPTY_TREE, also, "A")
        if paths:
            present = self._files_among(paths)
            if gone := set(paths) - set(present):
                self._update_index("--force-remove", paths=gone)
            self._update_index("--add", "--remove", "--replace", paths=present)
        if entries or paths:
            tree = git.run("write-tree").decode().strip()
            git.head = git.run("commit-tree", "-m", "-", tree).decode().strip()
        return git.head or _EMPTY_TREE

    def _restore(self, checkpoint: str) -> set[str]:
        git, now = self._git, self._git.head or _EMPTY_TREE
        removed = self._differing(now, checkpoint, "D")
        self._check_way(self._differing(now, checkpoint, "A"), removed)
        changed = self._differing(now, checkpoint, "ADMT")
        if rules := [path for path in changed if path.rpartition(b"/")[2] == b".gitignore"]:
            restore = ("restore", "--source", checkpoint, "--staged", "--worktree")
            git.run(
                "--literal-pathspecs", *restore, "--pathspec-from-file=-", "--pathspec-file-nul", lines=rules
            )
        # A file that was ignored then is not in the checkpoint, and yet may have been there.
        added = [b"./" + path for path in removed]
        spared = git.run("check-ignore", "--no-index", "-z", "--stdin", lines=added, ok=1)
        self._update_index("--force-remove", paths=fields(spared))
        git.run("read-tree", "--reset", "-u", checkpoint)
        return {path.removeprefix(b"./").decode(errors="replace") for path in fields(spared)}

    def _check_way(self, coming: Iterable[bytes], going: Iterable[bytes]) -> None:
        """git deletes a folder where a file must go, and the reverse, even if no checkpoint has it."""
        kept = {self._workspace / os.fsdecode(path) for path in going}
        for path in (Path(os.fsdecode(each)) for each in coming):
            way = (self._workspace / part for part in (*reversed(path.parents[:-1]), path))
            blocker = next((place for place in way if place.is_symlink() or not place.is_dir()), None)
            for place in [blocker] if blocker else (self._workspace / path).rglob("*"):
                if place not in kept and (place.is_symlink() or place.is_file()):
                    raise NoCheckpoint(
                        f"{str(place.relative_to(self._workspace))!a:.300} is in the way of an earlier file, "
                        "and no checkpoint has it. Move it away, and try again."
                    )

    def _status(self) -> list[bytes]:
        for _ in range(_MAX_NESTING):
            entries = fields(self._git.run(*_STATUS, "--", *self._left_out))
            # git enters a repository inside the workspace only once it knows a file there. That one is then
            # found missing, and dropped.
            nested = [_PLACEHOLDER % entry[3:] for entry in entries if entry.endswith(b"/")]
            if not nested:
                return entries
            self._git.run("update-index", "-z", "--index-info", lines=nested)
        raise NoCheckpoint(f"Its repositories are nested over {_MAX_NESTING} deep.", lasting=True)

    def _differing(self, before: str, after: str, statuses: str) -> list[bytes]:
        compare = ("diff-tree", "-r", "-z", "--name-only", f"--diff-filter={statuses}")
        return fields(self._git.run(*compare, before, after))

    def _update_index(self, *options: str, paths: Iterable[bytes]) -> None:
        self._git.run("update-index", *options, "-z", "--stdin", lines=paths)

    def _files_among(self, paths: Sequence[bytes]) -> list[bytes]:
        """Those that are files or links, and not behind a link. It also keeps the size limits."""
        config, files, size = self._config, [], 0
        is_real = functools.cache(lambda folder: folder.resolve() == folder)
        for path in paths:
            with suppress(OSError, RuntimeError):  # the latter is a loop of links
                info = (file := self._workspace / os.fsdecode(path)).lstat()
                if (stat.S_ISREG(info.st_mode) or stat.S_ISLNK(info.st_mode)) and is_real(file.parent):
                    files.append(path)
                    size += info.st_size
            if len(files) > config.max_files or size > config.max_bytes:
                raise NoCheckpoint(
                    f"It has over {config.max_files} files or {config.max_bytes / MIB:g} MiB to copy. Add "
                    "large ones to .gitignore, or raise checkpoints.max_files and checkpoints.max_bytes.",
                    lasting=True,
                )
        return files


def _link(source: str, target: str) -> None:
    with suppress(FileNotFoundError, FileExistsError):  # a temporary file of a checkpoint in progress
        os.link(source, target)
