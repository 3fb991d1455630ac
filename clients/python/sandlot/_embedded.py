"""A private server, as a child process that cannot outlive this one."""

import importlib.util
import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from sandlot._errors import ServerStartError
from sandlot._target import StrPath, Target, local_address, local_token

START_SECONDS = 60
STOP_SECONDS = 30
_MAX_SOCKET_PATH_BYTES = 103

# They describe some other server.
_NOT_INHERITED = {
    f"SANDLOT_{name}" for name in ("ADDRESS", "TOKEN", "NO_TOKEN", "STORE", "ADVERTISE", "ALLOW_ANYONE")
}

# The child removes the private folder itself, since its parent may have been killed.
_LAUNCHER = (
    "import atexit, runpy, shutil, sys; atexit.register(shutil.rmtree, sys.argv.pop(1), True); "
    "runpy.run_module('sandlot_server', run_name='__main__')"
)


class EmbeddedServer:
    def __init__(
        self, data_dir: StrPath | None, config: StrPath | None, env: Mapping[str, str] | None
    ) -> None:
        if not importlib.util.find_spec("sandlot_server"):
            cause = "Only sandlot-client is installed. Install sandlot instead, or use `connect`."
            raise ServerStartError("START_FAILED", cause)
        roomy = len(os.fsencode(tempfile.gettempdir())) < _MAX_SOCKET_PATH_BYTES // 2
        self._folder = Path(tempfile.mkdtemp(prefix="sandlot-", dir=None if roomy else "/tmp"))
        self._data_dir = Path(data_dir).expanduser().absolute() if data_dir else self._folder / "data"
        self._address = f"unix:{self._folder / 'grpc'}"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `stop`)

        flags = ["--listen", self._address, "--http", "off", "--data-dir", str(self._data_dir)]
        flags += ["--log-level", "warning", "--exit-with-stdin"]
        flags += ["--config", str(Path(config).expanduser())] if config else []
        environ = os.environ if env is None else env
        self._process = subprocess.Popen(
            # -P, or a file in the current folder could stand in for one of the server's modules.
            [sys.executable, "-P", "-c", _LAUNCHER, str(self._folder), "serve", *flags],
            env={name: value for name, value in environ.items() if name not in _NOT_INHERITED},
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        )

    def wait_until_ready(self) -> Target:
        deadline = time.monotonic() + START_SECONDS
        while local_address(self._data_dir) != self._address:
            if self._process.poll() is not None:
                raise ServerStartError("START_FAILED", self._last_words())
            if time.monotonic() > deadline:
                raise ServerStartError("START_TIMEOUT", f"The server was not ready in {START_SECONDS} s.")
            time.sleep(0.01)
        return Target(self._address, local_token(self._data_dir))

    def stop(self) -> None:
        try:
            self._process.communicate(timeout=STOP_SECONDS)  # closes its stdin, which asks it to stop
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        if not self._log.closed:
            self._pass_on_errors()
            self._log.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _log_lines(self) -> list[str]:
        self._log.seek(0)
        return self._log.read().decode(errors="replace").strip().splitlines()

    def _pass_on_errors(self) -> None:
        """An INTERNAL error refers to the server's log, which is about to go."""
        for line in self._log_lines():
            with suppress(ValueError, TypeError, KeyError):  # not one of its JSON lines
                entry = json.loads(line)
                if entry["level"] == "error":
                    cause = entry.get("exception") or entry.get("error", "")
                    logging.getLogger("sandlot").error("The server's log: %s: %s", entry["event"], cause)

    def _last_words(self) -> str:
        lines = self._log_lines()
        if lines and lines[-1].startswith("sandlot: "):
            return lines[-1].removeprefix("sandlot: ")
        return f"The server exited with code {self._process.returncode}. {' '.join(lines[-3:])}".strip()
