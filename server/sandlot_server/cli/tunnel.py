"""The far end of `sandlot.inside`: one connection to this machine's server, as lines of text on stdio.

It says `sandlot-token BASE64` first. Then each line, in either direction, is `@BASE64`; a bare `@` ends it.
"""

import base64
import contextlib
import os
import socket
import subprocess
import sys
import threading
import time

import filelock

from sandlot import _locations
from sandlot._embedded import START_SECONDS
from sandlot._target import local_address, local_token
from sandlot_server.errors import Unavailable

LOG_FILE = "server.log"
# The sandbox around this server is the boundary, so its agents need none of their own.
_DEFAULTS = {"SANDLOT_LISTEN": "127.0.0.1:0", "SANDLOT_HTTP": "off", "SANDLOT_SANDBOX": "host"}


def tunnel() -> None:
    """Carry a client's connection over stdin and stdout, starting a server here if none is running."""
    with _connect() or _start() as server:
        token = os.environ.get("SANDLOT_TOKEN") or local_token(_locations.data_dir())
        print(f"\nsandlot-token {base64.b64encode(token.encode()).decode()}", flush=True)
        threading.Thread(target=_pass_in, args=(server,), daemon=True).start()
        with contextlib.suppress(ConnectionError):
            while data := server.recv(1 << 17):
                print(f"@{base64.b64encode(data).decode()}", flush=True)


def _pass_in(server: socket.socket) -> None:
    with contextlib.suppress(OSError, ValueError), open(0, "rb", closefd=False) as lines:
        for line in lines:
            if not (data := base64.b64decode(line[1:])):
                break
            server.sendall(data)
    with contextlib.suppress(OSError):
        server.shutdown(socket.SHUT_RDWR)


def _connect() -> socket.socket | None:
    address = local_address(_locations.data_dir()) or ""
    with contextlib.suppress(OSError, ValueError):
        if address.startswith("unix:"):
            with socket.socket(socket.AF_UNIX) as connection:
                connection.connect(address.removeprefix("unix:"))
                return connection.dup()
        host, _, port = address.rpartition(":")
        connection = socket.create_connection((host.strip("[]"), int(port)))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection
    return None


def _start() -> socket.socket:
    folder = _locations.data_dir()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with filelock.FileLock(folder / "tunnel.lock"), (folder / LOG_FILE).open("a+b") as log:
        if connection := _connect():  # another tunnel was first
            return connection
        earlier = log.tell()
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", "sandlot_server", "serve"],
            env={**_DEFAULTS, **os.environ},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,  # its turns go on when the client leaves
        )
        deadline = time.monotonic() + START_SECONDS
        while server.poll() is None and time.monotonic() < deadline:
            if connection := _connect():
                return connection
            time.sleep(0.02)
        server.kill()
        log.seek(earlier)
        cause = log.read().decode(errors="replace").strip().rpartition("\n")[2].removeprefix("sandlot: ")
    raise Unavailable(
        "SERVER_UNAVAILABLE", f"The server did not start. {cause or f'See {folder / LOG_FILE}.'}"
    )
