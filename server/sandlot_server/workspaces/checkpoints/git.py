"""Runs git on a folder that an agent controls, so that nothing in that folder can make git run a program."""

import shutil
import subprocess
import time
from collections.abc import Iterable, Mapping
from pathlib import Path

from sandlot_server.errors import FailedPrecondition

_CONFIG = """\
[core]
    repositoryformatversion = 0
    bare = false
    compression = 1
    protectNTFS = false
    logAllRefUpdates = false
[gc]
    auto = 0
"""
# Outranks the workspace's .gitattributes, so that files go in and come out byte for byte.
_ATTRIBUTES = "* -text -ident -filter -working-tree-encoding !diff\n"
_SIGNATURE = {"NAME": "Sandlot", "EMAIL": "sandlot@localhost", "DATE": "1000000000 +0000"}


class NoCheckpoint(FailedPrecondition):
    def __init__(self, cause: str, *, lasting: bool = False) -> None:
        super().__init__("NO_CHECKPOINT", cause)
        self.lasting = lasting  # trying again at every turn would only waste time


class Git:
    def __init__(self, folder: Path, workspace: Path, environ: Mapping[str, str]) -> None:
        self.deadline: float | None = None
        self.folder = folder
        self._workspace = workspace
        self._program = shutil.which("git", path=environ.get("PATH"))
        self._env = {
            "GIT_DIR": str(folder),
            "GIT_WORK_TREE": str(workspace),
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_ATTR_NOSYSTEM": "1",
            **{f"GIT_{role}_{key}": v for role in ("AUTHOR", "COMMITTER") for key, v in _SIGNATURE.items()},
        }

    def prepare(self, ignore_rules: bytes) -> None:
        """Makes the repository if need be. This is all that `git init` would do, without a process."""
        if self._program is None:
            raise NoCheckpoint("The server has no git. Install it, and restart the server.", lasting=True)
        for name in ("objects", "refs", "info"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        (self.folder / "config").write_text(_CONFIG)
        (self.folder / "info/attributes").write_text(_ATTRIBUTES)
        (self.folder / "info/exclude").write_bytes(ignore_rules)
        (self.folder / "index.lock").unlink(missing_ok=True)  # of a git that was cut off
        if not self.head:
            (self.folder / "HEAD").write_text("ref: refs/heads/none\n")

    @property
    def head(self) -> str:
        """The latest commit; empty if there is none."""
        file = self.folder / "HEAD"
        text = file.read_text().strip() if file.exists() else ""
        return "" if text.startswith("ref:") else text

    @head.setter
    def head(self, commit: str) -> None:
        (self.folder / "HEAD").write_text(f"{commit}\n")

    def run(self, *arguments: str, lines: Iterable[bytes] = (), ok: int = 0) -> bytes:
        """Its output. `lines` are its input, and `ok` is the highest exit code that is no failure."""
        assert self._program
        done = subprocess.run(
            [self._program, *arguments],
            input=b"".join(line + b"\0" for line in lines),
            capture_output=True,
            cwd=self._workspace,
            env=self._env,
            timeout=self.deadline and self.deadline - time.monotonic(),
        )
        if not 0 <= done.returncode <= ok:
            raise NoCheckpoint(f"git failed: {' '.join(done.stderr[-400:].decode(errors='replace').split())}")
        return done.stdout


def fields(output: bytes) -> list[bytes]:
    """Of a command that was given -z."""
    return output.split(b"\0")[:-1]
