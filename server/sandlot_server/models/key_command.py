"""An endpoint's key as the output of a command, such as a cloud's short-lived token."""

import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

import anyio

from sandlot_server.errors import FailedPrecondition

FRESH_SECONDS = 300
RUN_SECONDS = 60
_MAX_OUTPUT_BYTES = 64 << 10


class KeyCommand:
    """One for an endpoint, so that all its sessions share a key and a run of the command."""

    def __init__(self, endpoint: str, argv: Sequence[str], environ: Mapping[str, str]) -> None:
        self._setting = f"endpoints.{endpoint}.api_key_command"
        self._argv, self._environ = argv, environ
        self._key, self._fresh_until = "", 0.0
        self._running = anyio.Lock(fast_acquire=True)

    async def key(self, refused: str = "") -> str:
        """Runs the command again if the last key is old, or is the one that was `refused`."""
        async with self._running:
            if self._key == refused or time.time() >= self._fresh_until:
                self._key = await self._run()
                self._fresh_until = time.time() + FRESH_SECONDS  # this clock runs on while a laptop sleeps
            return self._key

    async def _run(self) -> str:
        # Files, because a daemon that the command starts would keep a pipe open.
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            try:
                process = await anyio.open_process(
                    self._argv,
                    env=self._environ,
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    start_new_session=True,
                )
            except OSError as error:
                raise self._failure(f"cannot be run ({self._argv[0]}: {error.strerror})") from None
            async with process:
                try:
                    with anyio.move_on_after(RUN_SECONDS) as waiting:
                        await process.wait()
                finally:
                    if process.returncode is None:
                        with suppress(ProcessLookupError):
                            os.killpg(process.pid, signal.SIGKILL)
            key, complaint = (
                os.pread(file.fileno(), _MAX_OUTPUT_BYTES, 0).decode(errors="replace").strip()
                for file in (stdout, stderr)
            )
        if waiting.cancelled_caught:
            raise self._failure(f"did not finish in {RUN_SECONDS} s")
        if process.returncode:
            raise self._failure(f"exited with code {process.returncode} ({complaint[-300:] or 'no message'})")
        if not (key and key.isascii() and key.isprintable()):
            raise self._failure("must print the key alone, as one line")
        return key

    def _failure(self, cause: str) -> FailedPrecondition:
        return FailedPrecondition(
            "KEY_COMMAND_FAILED", f"{self._setting} {cause}. Try it as the server's user."
        )
