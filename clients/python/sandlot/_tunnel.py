"""A private socket here, whose connections go to a server elsewhere over the stdio of `sandlot tunnel`."""

import base64
import contextlib
import queue
import shlex
import shutil
import socket
import subprocess
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from sandlot._embedded import START_SECONDS
from sandlot._errors import ServerStartError
from sandlot._target import Target

# Takes a shell line and starts it. Returns a function that writes to its stdin, and its output as it comes.
Starter = Callable[[str], tuple[Callable[[str], object], Iterable[str]]]

_TOKEN = "sandlot-token "


def through_command(prefix: Sequence[str]) -> Starter:
    def start(line: str) -> tuple[Callable[[str], object], Iterable[str]]:
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            [*prefix, *shlex.split(line)],
            stdin=pipe,
            stdout=pipe,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

        def write(text: str) -> None:
            assert process.stdin
            process.stdin.write(text.encode())
            process.stdin.flush()

        def output() -> Iterator[str]:
            with contextlib.suppress(BrokenPipeError), process:
                yield from (line.decode(errors="replace") for line in process.stdout or ())

        return write, output()

    return start


def _lines(pieces: Iterable[str]) -> Iterator[str]:
    rest = ""
    for piece in pieces:
        *lines, rest = (rest + piece).split("\n")
        yield from (line.rstrip("\r") for line in lines)
    yield rest


class _Carrier:
    """One run of `sandlot tunnel`, which has said that it is ready."""

    def __init__(self, start: Starter, line: str) -> None:
        self._write, output = start(line)
        self._lines = _lines(output)
        said = deque[str](maxlen=3)
        for text in filter(None, self._lines):
            if text.startswith(_TOKEN):
                self.token = base64.b64decode(text.removeprefix(_TOKEN)).decode()
                return
            said.append(text[:500])
        raise ServerStartError(
            "START_FAILED",
            f"`{line}` ended in the sandbox: {' '.join(said).rstrip('.') or 'no output'}. "
            "Check that Sandlot is installed and set up there.",
        )

    def carry(self, connection: socket.socket) -> None:
        """Whatever goes wrong ends the connection, and the client makes another."""
        threading.Thread(target=self._pass_out, args=(connection,), daemon=True).start()
        with contextlib.suppress(Exception):
            while data := connection.recv(1 << 17):
                self._write(f"@{base64.b64encode(data).decode()}\n")
        with contextlib.suppress(Exception):
            self._write("@\n")
        connection.close()

    def _pass_out(self, connection: socket.socket) -> None:
        with contextlib.suppress(Exception):
            for line in self._lines:
                if line.startswith("@"):
                    with contextlib.suppress(OSError):  # the rest must still be read, for the command to end
                        connection.sendall(base64.b64decode(line[1:], validate=True))
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


class Tunnel:
    def __init__(self, start: Starter, program: str) -> None:
        self._open: Callable[[], _Carrier] = lambda: _Carrier(start, f"{program} tunnel")
        self._folder = Path(tempfile.mkdtemp(prefix="sandlot-", dir="/tmp"))  # short enough for a socket
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self._folder / "grpc"))
        self._listener.listen()
        self._first: queue.SimpleQueue[_Carrier | Exception] = queue.SimpleQueue()
        self._stopped = False

    def wait_until_ready(self) -> Target:
        threading.Thread(target=self._serve, daemon=True).start()
        try:
            first = self._first.get(timeout=2 * START_SECONDS)
        except queue.Empty:
            raise ServerStartError("START_TIMEOUT", f"No server answered in {2 * START_SECONDS} s.") from None
        if isinstance(first, Exception):
            raise first
        return Target(f"unix:{self._folder / 'grpc'}", first.token)

    def _serve(self) -> None:
        with self._listener:
            try:
                ready: _Carrier | None = self._open()
            except Exception as error:
                self._first.put(error)
                return
            assert ready
            self._first.put(ready)
            while not self._stopped or ready:
                connection = self._listener.accept()[0]
                threading.Thread(target=self._carry, args=(ready, connection), daemon=True).start()
                ready = None

    def _carry(self, ready: _Carrier | None, connection: socket.socket) -> None:
        with connection, contextlib.suppress(Exception):
            if ready or not self._stopped:
                (ready or self._open()).carry(connection)

    def stop(self) -> None:
        self._stopped = True
        # One last connection wakes the listener, and ends a first tunnel that was never used.
        with socket.socket(socket.AF_UNIX) as last, contextlib.suppress(OSError):
            last.connect(str(self._folder / "grpc"))
        shutil.rmtree(self._folder, ignore_errors=True)
