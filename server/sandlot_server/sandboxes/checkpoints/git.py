"""Runs git on a folder that an agent controls, so that nothing in that folder can make git run a program.

The git folder is always one that Sandlot wrote, so no config, hook or filter of the workspace applies.
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

from sandlot_server.errors import FailedPrecondition

_CONFIG = b"""\
[core]
    repositoryformatversion = 0
    bare = false
    compression = 1
    protectNTFS = false
    logAllRefUpdates = false
    fsync = objects,pack-metadata,index
    fsyncMethod = batch
[gc]
    auto = 0
"""
# Outranks the workspace's .gitattributes, so that files go in and come out byte for byte.
_ATTRIBUTES = b"* -text -ident -filter -working-tree-encoding !diff\n"
_SIGNATURE = {"NAME": "Sandlot", "EMAIL": "sandlot@localhost", "DATE": "1000000000 +0000"}


class NoCheckpoint(FailedPrecondition):
    def __init__(self, cause: str, *, lasting: bool = False) -> None:
        super().__init__("NO_CHECKPOINT", cause)
        self.lasting = lasting  # trying again at every turn would only waste time


class Git:
    def __init__(self, folder: Path, environ: Mapping[str, str]) -> None:
        self.folder = folder
        self._program = shutil.which("git", path=environ.get("PATH"))
        self._call = threading.local()  # each thread's work has its own deadline
        self._env = {
            "GIT_DIR": str(folder),
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_ATTR_NOSYSTEM": "1",
            **{f"GIT_{role}_{key}": v for role in ("AUTHOR", "COMMITTER") for key, v in _SIGNATURE.items()},
        }

    def prepare(self) -> None:
        if self._program is None:
            cause = "There is no git where the workspace is. Install it on the server and restart that"
            raise NoCheckpoint(f"{cause}, or in a remote sandbox's image.", lasting=True)
        make_repository(self.folder, _CONFIG)
        write_file(self.folder / "info/attributes", _ATTRIBUTES)

    def allow(self, seconds: float | None) -> None:
        """Bounds all that this thread runs from now on."""
        self._call.deadline = seconds and time.monotonic() + seconds

    def run(
        self,
        *arguments: str,
        stdin: bytes | IO[bytes] = b"",
        stdout: IO[bytes] | None = None,
        cwd: Path | None = None,
        env: Mapping[str, str] = {},
        ok: int = 0,
    ) -> bytes:
        """Its output. `cwd` is also the work tree, and `ok` is the highest exit code that is no failure."""
        with self.start(*arguments, stdin=stdin, stdout=stdout, cwd=cwd, env=env) as finish:
            return finish(ok)

    @contextlib.contextmanager
    def start(
        self,
        *arguments: str,
        stdin: bytes | IO[bytes] = b"",
        stdout: IO[bytes] | None = None,
        cwd: Path | None = None,
        env: Mapping[str, str] = {},
    ) -> Iterator[Callable[[int], bytes]]:
        """Like `run`, beside other work. Gives a function that takes `ok`, and waits for the output."""
        assert self._program
        process = subprocess.Popen(
            [self._program, *arguments],
            stdin=(subprocess.PIPE if stdin else subprocess.DEVNULL) if isinstance(stdin, bytes) else stdin,
            stdout=stdout or subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=cwd or self.folder,
            env={**self._env, **env},
        )

        def finish(ok: int) -> bytes:
            # A timer, since waiting with a timeout polls, and that would double a short command's time.
            deadline = getattr(self._call, "deadline", None)
            timer = threading.Timer(deadline - time.monotonic(), process.kill) if deadline else None
            if timer:
                timer.start()
            output, errors = process.communicate(stdin if isinstance(stdin, bytes) else None)
            if timer:
                timer.cancel()
            if deadline and time.monotonic() >= deadline:
                raise TimeoutError
            if not 0 <= process.returncode <= ok:
                raise GitFailed(process.returncode, errors)
            return output

        with process:
            try:
                yield finish
            finally:
                process.kill()

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.folder, prefix="scratch-") as name:
            yield Path(name)


class GitFailed(NoCheckpoint):
    def __init__(self, code: int, errors: bytes) -> None:
        super().__init__(f"git failed: {' '.join(errors[-400:].decode(errors='replace').split())}")
        self.exit_code = code


def make_repository(folder: Path, config: bytes) -> None:
    """All that `git init` would do, without a process."""
    for name in ("objects", "refs", "info"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    write_file(folder / "config", config)
    write_file(folder / "HEAD", b"ref: refs/heads/none\n")


def write_file(file: Path, data: bytes) -> None:
    """Atomically, since another thread's git may be reading it."""
    if not (file.exists() and file.read_bytes() == data):
        with tempfile.NamedTemporaryFile(dir=file.parent, delete=False) as new:
            new.write(data)
        Path(new.name).replace(file)


def fields(output: bytes) -> list[str]:
    """Of a command that was given -z."""
    return os.fsdecode(output).split("\0")[:-1]


def joined(lines: Iterable[str]) -> bytes:
    """For a command that is given -z."""
    return os.fsencode("".join(f"{line}\0" for line in lines))
