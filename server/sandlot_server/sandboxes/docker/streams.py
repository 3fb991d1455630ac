"""A container's stdio. aiodocker's own stream cannot close stdin alone, so this attaches by itself."""

import contextlib
import struct
from collections import deque

import anyio
import h11
from anyio.abc import ByteReceiveStream, ByteSendStream, SocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

from sandlot_server.errors import FailedPrecondition
from sandlot_server.sandboxes.local.pipes import END_OF_FILE_KEY

_FRAME = struct.Struct(">BxxxL")
_STDOUT = 1
_HELD_BYTES = 256 * 1024  # of one stream, while only the other is being read
_DETACH_KEYS = "ctrl-@,ctrl-_,ctrl-@,ctrl-_,ctrl-@,ctrl-_"  # cannot be switched off; the default takes Ctrl-P


async def attach(socket_path: str, container_id: str, *, terminal: bool) -> "Attachment":
    stream = await anyio.connect_unix(socket_path)
    try:
        target = (
            f"/containers/{container_id}/attach?stream=1&stdin=1&stdout=1&stderr=1&detachKeys={_DETACH_KEYS}"
        )
        headers = [("Host", "engine"), ("Connection", "Upgrade"), ("Upgrade", "tcp"), ("Content-Length", "0")]
        http, incoming = h11.Connection(h11.CLIENT), BufferedByteReceiveStream(stream)
        await stream.send(http.send(h11.Request(method="POST", target=target, headers=headers)))
        while (answer := http.next_event()) is h11.NEED_DATA:
            http.receive_data(await stream.receive())
        if (status := getattr(answer, "status_code", None)) not in (101, 200):
            raise FailedPrecondition("SANDBOX_FAILED", f"The engine refused to attach, with status {status}.")
        incoming.feed_data(http.trailing_data[0])
    except BaseException:
        await anyio.aclose_forcefully(stream)
        raise
    return Attachment(stream, incoming, terminal)


class Attachment:
    """Whichever output is being read takes frames off the socket for both."""

    def __init__(self, stream: SocketStream, incoming: BufferedByteReceiveStream, terminal: bool) -> None:
        self._stream, self._incoming, self._terminal = stream, incoming, terminal
        self.stdin = _Input(stream, terminal)
        self.stdout, self.stderr = _Output(self), _Output(self)
        self._frame = (_STDOUT, 0)  # whose bytes come next, and how many
        self._reading = False
        self._ended = False
        self._changed = anyio.Event()
        self.bounded = True  # False once the writer is dead, and so what is left is finite

    def wake(self) -> None:
        self._changed.set()
        self._changed = anyio.Event()

    async def fill(self, output: "_Output") -> None:
        while not output.held:
            if output.closed:
                raise anyio.ClosedResourceError
            if self._ended:
                raise anyio.EndOfStream
            if self._reading or (self.bounded and self.stdout.size + self.stderr.size > _HELD_BYTES):
                await self._changed.wait()
                continue
            self._reading = True
            try:
                await self._read()
            except (
                anyio.EndOfStream,
                anyio.IncompleteRead,
                anyio.BrokenResourceError,
                anyio.ClosedResourceError,
            ):
                self._ended = True
            finally:
                self._reading = False
                self.wake()

    async def _read(self) -> None:
        if self._terminal:
            self.stdout.hold(await self._incoming.receive())
            return
        while not self._frame[1]:
            self._frame = _FRAME.unpack(await self._incoming.receive_exactly(_FRAME.size))
        kind, size = self._frame
        data = await self._incoming.receive(size)
        self._frame = kind, size - len(data)
        (self.stdout if kind == _STDOUT else self.stderr).hold(data)

    async def aclose(self) -> None:
        self.stdout.close()
        self.stderr.close()
        await anyio.aclose_forcefully(self._stream)


class _Output(ByteReceiveStream):
    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self.held: deque[bytes] = deque()
        self.size = 0
        self.closed = False

    def hold(self, data: bytes) -> None:
        if not self.closed:
            self.held.append(data)
            self.size += len(data)

    async def receive(self, max_bytes: int = 65536) -> bytes:
        await anyio.lowlevel.checkpoint()
        await self._attachment.fill(self)
        data = self.held.popleft()
        if len(data) > max_bytes:
            self.held.appendleft(data[max_bytes:])
            data = data[:max_bytes]
        self.size -= len(data)
        self._attachment.wake()
        return data

    def close(self) -> None:
        self.closed, self.size = True, 0
        self.held.clear()
        self._attachment.wake()

    async def aclose(self) -> None:
        self.close()


class _Input(ByteSendStream):
    def __init__(self, stream: SocketStream, terminal: bool) -> None:
        self._stream, self._terminal = stream, terminal
        self._turn = anyio.Lock()
        self._closed = False

    async def send(self, item: bytes) -> None:
        async with self._turn:
            if self._closed:
                raise anyio.ClosedResourceError
            await self._stream.send(item)

    async def aclose(self) -> None:
        with contextlib.suppress(OSError, anyio.BrokenResourceError, anyio.ClosedResourceError):
            async with self._turn:
                if self._terminal:
                    await self._stream.send(END_OF_FILE_KEY)
                elif not self._closed:
                    self._closed = True
                    await self._stream.send_eof()
