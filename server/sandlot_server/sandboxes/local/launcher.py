"""The server's side of keeper.py."""

import contextlib
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import anyio

from sandlot_server.errors import FailedPrecondition

_PROGRAM = Path(__file__).with_name("keeper.py")
_START, _MAKE_SOCKET = b"p", b"s"


def python_command(script: Path) -> list[str]:
    return [str(Path(sys.executable).resolve()), "-I", "-S", "-X", "utf8", str(script)]


async def receive_socket(source: socket.socket) -> socket.socket:
    await anyio.wait_readable(source)
    descriptors = socket.recv_fds(source, 1, 1)[1]
    if not descriptors:
        raise FailedPrecondition(
            "SANDBOX_FAILED", "The sandbox's network is gone. Suspend the sandbox, and try again."
        )
    received = socket.socket(fileno=descriptors[0])
    received.set_inheritable(False)
    return received


class Launcher:
    """Starts the keeper program on first use, and again if it has died."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._turn = anyio.Lock(fast_acquire=True)

    async def new_keeper(self, descriptors: Sequence[int]) -> socket.socket:
        """Its control socket. The descriptors are stdin, stdout, stderr, and namespaces to enter."""
        return await self._request(_START, descriptors)

    async def new_socket(self, namespaces: Sequence[int]) -> socket.socket:
        """A TCP socket that belongs to another network namespace."""
        with await self._request(_MAKE_SOCKET, namespaces) as control:
            return await receive_socket(control)

    async def _request(self, kind: bytes, descriptors: Sequence[int]) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            ours.setblocking(False)
            async with self._turn:
                while True:
                    requests = self._requests()
                    try:
                        socket.send_fds(requests, [kind], [theirs.fileno(), *descriptors])
                        break
                    except BlockingIOError:
                        await anyio.wait_writable(requests)
                    except ConnectionError:
                        self.close()
            on_failure.pop_all()
        return ours

    def _requests(self) -> socket.socket:
        if self._running is None:
            ours, theirs = socket.socketpair()
            with theirs:
                program = subprocess.Popen(
                    python_command(_PROGRAM),
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    cwd="/",
                    env={},
                    start_new_session=True,
                )
            ours.setblocking(False)
            self._running = program, ours
        return self._running[1]

    def close(self) -> None:
        if self._running:
            (program, requests), self._running = self._running, None
            requests.close()
            program.kill()
            program.wait()
