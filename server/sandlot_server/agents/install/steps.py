"""Runs the programs that an installation needs, with no secrets and no survivors."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import anyio

Progress = Callable[[str], None]

REPORT_SECONDS = 10
TEST_RUN_SECONDS = 120
DOWNLOAD_SECONDS = 3600
OUTPUT_TAIL_BYTES = 1500

# What package clients read to find their registry, and what version managers' shims read to find Node.
_CLIENT_SETTINGS = re.compile(
    r"PATH|HOME|USER|TMPDIR|LANG|LC_ALL|(HTTPS?|ALL|NO)_PROXY|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE"
    r"|NPM_TOKEN|NODE_(AUTH_TOKEN|EXTRA_CA_CERTS|USE_SYSTEM_CA)|(NPM_CONFIG|PIP|UV|XDG|VOLTA|ASDF|MISE)_.*",
    re.I,
)
_URL_PASSWORD = re.compile(r"(?<=://)[^/@\s]+@")


class StepFailed(Exception):
    """Its text is the cause: the end of the program's output."""


def client_environment(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environ.items() if _CLIENT_SETTINGS.fullmatch(name)}


async def download(argv: Sequence[str], env: Mapping[str, str], cwd: Path, progress: Progress) -> None:
    """Runs a package client, and says now and then that it is still at work."""
    await run(argv, env, cwd, DOWNLOAD_SECONDS, lambda seconds: progress(f"Still downloading ({seconds} s)"))


async def try_out(command: Sequence[str], environ: Mapping[str, str]) -> None:
    """Proves that a program starts here, keeping it from the user's files and variables."""
    with tempfile.TemporaryDirectory(prefix="sandlot-try-", ignore_cleanup_errors=True) as home:
        env = {"PATH": environ.get("PATH", os.defpath), "HOME": home, "TMPDIR": home}
        await run([*command, "--version"], env, Path(home), TEST_RUN_SECONDS)


async def run(
    argv: Sequence[str],
    env: Mapping[str, str],
    cwd: Path,
    limit_seconds: int,
    waiting: Callable[[int], None] = lambda _: None,
) -> str:
    """The end of the program's output. Raises StepFailed unless it succeeds in time."""
    # A file, because a child that keeps a pipe open would keep us waiting.
    with tempfile.TemporaryFile() as output:
        try:
            process = await anyio.open_process(
                argv,
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            raise StepFailed(f"{Path(argv[0]).name} cannot be run: {error.strerror}") from None
        async with process:
            try:
                for waited in range(0, limit_seconds, REPORT_SECONDS):
                    if waited:
                        waiting(waited)
                    with anyio.move_on_after(REPORT_SECONDS):
                        await process.wait()
                        break
                else:
                    raise StepFailed(f"{Path(argv[0]).name} did not finish in {limit_seconds} s")
            finally:
                if process.returncode is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
        output.seek(max(0, output.seek(0, os.SEEK_END) - OUTPUT_TAIL_BYTES))
        text = _URL_PASSWORD.sub("***@", output.read().decode(errors="replace").strip())
    if process.returncode:
        raise StepFailed(f"{text} (exit code {process.returncode})".strip())
    return text
