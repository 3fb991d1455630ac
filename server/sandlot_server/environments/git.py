"""Runs git outside every sandbox, and so only ever in a git folder that the server wrote."""

import os
import signal
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import IO

import anyio

from sandlot_server.errors import FailedPrecondition
from sandlot_server.sandboxes.checkpoints.changes import Blob
from sandlot_server.sandboxes.checkpoints.git import fields
from sandlot_server.sandboxes.local import git_config
from sandlot_server.sandboxes.local.paths import remove_folder

GITLINK = 0o160000
_SECONDS = 1800
_ISOLATED = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_ATTR_NOSYSTEM": "1", "GIT_TERMINAL_PROMPT": "0", "LC_ALL": "C"}


class Failed(FailedPrecondition):
    def __init__(self, program: str, output: bytes, errors: bytes) -> None:
        self.output, self.errors = output.decode(errors="replace"), errors.decode(errors="replace")
        super().__init__("GIT_FAILED", f"{program} failed: {' '.join(self.errors[-600:].split())}")


class Git:
    def __init__(self, folder: Path, environ: Mapping[str, str]) -> None:
        self.folder = folder
        self._env = {"PATH": environ.get("PATH", os.defpath), "GIT_DIR": str(folder), **_ISOLATED}

    async def run(
        self,
        *arguments: str,
        stdin: bytes | IO[bytes] = b"",
        stdout: IO[bytes] | None = None,
        tree: Path | None = None,
        env: Mapping[str, str] = {},
    ) -> bytes:
        env = {**self._env, **({"GIT_WORK_TREE": str(tree)} if tree else {}), **env}
        return (await run_program("git", *arguments, stdin=stdin, stdout=stdout, cwd=tree, env=env))[0]

    async def line(self, *arguments: str, stdin: bytes = b"", env: Mapping[str, str] = {}) -> str:
        return os.fsdecode(await self.run(*arguments, stdin=stdin, env=env)).strip()

    async def over_network(self, *arguments: str, env: Mapping[str, str]) -> str:
        """What it wrote to stderr, which is where the remote speaks."""
        return (await run_program("git", *arguments, env={**self._env, **env}))[1].decode(errors="replace")

    async def commit_of(self, name: str) -> str:
        """Empty if there is none."""
        with suppress(Failed):
            return await self.line("rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
        return ""

    async def is_ancestor(self, older: str, newer: str) -> bool:
        try:
            await self.run("merge-base", "--is-ancestor", older, newer)
        except Failed:
            return False
        return True

    async def files(self, commit: str) -> dict[str, Blob]:
        lines = (line.partition("\t") for line in fields(await self.run("ls-tree", "-r", "-z", commit)))
        return {path: (int(info[:6], 8), info[-40:]) for info, _, path in lines}


def identity(environ: Mapping[str, str]) -> tuple[str, str]:
    """The name and the address of the server's user, or Sandlot's. It blocks."""
    user = dict(git_config.of_the_user(environ, Path("/")))
    return user.get("user.name", "Sandlot"), user.get("user.email", "sandlot@localhost")


async def run_program(
    *argv: str,
    env: Mapping[str, str],
    stdin: bytes | IO[bytes] = b"",
    stdout: IO[bytes] | None = None,
    cwd: Path | None = None,
) -> tuple[bytes, bytes]:
    """Its stdout and its stderr. A cancel asks it to end, so that git takes its locks away."""
    with ExitStack() as stack:
        given, output, errors = (stack.enter_context(tempfile.TemporaryFile()) for _ in range(3))
        given.write(stdin if isinstance(stdin, bytes) else b"")
        given.seek(0)
        try:
            process = await anyio.open_process(
                argv,
                stdin=given if isinstance(stdin, bytes) else stdin,
                stdout=stdout or output,
                stderr=errors,
                cwd=cwd or "/",
                env=env,
                start_new_session=True,
            )
        except FileNotFoundError as error:
            cause = f"The server has no {error.filename}. Install it there."
            raise FailedPrecondition("GIT_FAILED", cause) from None
        try:
            with anyio.move_on_after(_SECONDS):
                await process.wait()
        finally:
            with anyio.move_on_after(2, shield=True), suppress(ProcessLookupError):
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGTERM)
                await process.aclose()
        output.seek(0)
        errors.seek(0)
        if process.returncode:
            raise Failed(
                argv[0], output.read(), errors.read() or b"it ended with no message, or took too long"
            )
        return output.read(), errors.read()


@asynccontextmanager
async def scratch_folder(parent: Path) -> AsyncIterator[Path]:
    folder = Path(tempfile.mkdtemp(dir=parent))
    try:
        yield folder
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(remove_folder, folder)
