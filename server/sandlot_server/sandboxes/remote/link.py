"""Many two-way byte streams over one stream of text. The server and the helper each hold one end.

A frame is the line `@CHANNEL KIND BASE64`, which survives an SDK that decodes output. A channel sends only
as much as its reader has made room for, so a slow one holds up no other and memory stays bounded.
"""

import binascii
import itertools
import json
from collections.abc import AsyncIterator, Callable
from typing import Any

import anyio
from anyio.abc import ByteStream
from anyio.lowlevel import checkpoint

Json = dict[str, Any]

PING_SECONDS = 10
SILENT_PINGS = 6
_WINDOW_BYTES = 1 << 20
_FRAME_BYTES = 192 * 1024
_MAX_LINE_BYTES = 64 << 20
_OPEN, _DATA, _ROOM, _EOF, _CLOSE, _PING = b"o", b"d", b"r", b"e", b"x", b"p"


class LinkError(Exception):
    """The other end broke the protocol, or fell silent."""


class _Changes:
    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def notify(self) -> None:
        if self._event:
            self._event.set()
            self._event = None

    async def until(self, condition: Callable[[], object]) -> None:
        await checkpoint()
        while not condition():
            self._event = self._event or anyio.Event()
            await self._event.wait()


class Channel(ByteStream):
    def __init__(self, link: "Link", number: int) -> None:
        self.number = number
        self.complete = False  # the other end said that it had sent everything
        self._link = link
        self._changes = _Changes()
        self._sending = anyio.Lock(fast_acquire=True)
        self._arrived = bytearray()
        self._room = _WINDOW_BYTES
        self._consumed = 0
        self._closed = self._abandoned = False
        self._outcome: Json | None = None

    async def receive(self, max_bytes: int = 65536) -> bytes:
        await self._changes.until(lambda: self._arrived or self.complete or self._abandoned or self._closed)
        if self._closed:
            raise anyio.ClosedResourceError
        if not self._arrived:
            raise anyio.EndOfStream
        return self.receive_nowait(max_bytes)

    def receive_nowait(self, max_bytes: int = 65536) -> bytes:
        data = bytes(self._arrived[:max_bytes])
        del self._arrived[:max_bytes]
        self._consumed += len(data)
        if self._consumed >= _WINDOW_BYTES // 4:
            self._write(_ROOM, b"%d" % self._consumed)
            self._consumed = 0
        return data

    async def send(self, item: bytes) -> None:
        async with self._sending:
            rest = memoryview(item)
            while rest:
                await self._changes.until(lambda: self._room or self._abandoned or self._closed)
                if self._closed or self._abandoned:
                    raise anyio.ClosedResourceError if self._closed else anyio.BrokenResourceError
                size = min(len(rest), self._room, _FRAME_BYTES)
                self._room -= size
                self._write(_DATA, rest[:size])
                rest = rest[size:]

    async def send_eof(self) -> None:
        self._write(_EOF)

    async def outcome(self) -> Json | None:
        """What the other end closed it with. None if the link was lost first."""
        await self._changes.until(lambda: self._abandoned or self._closed)
        return self._outcome

    def close(self, outcome: Json | None = None) -> None:
        self._write(_CLOSE, json.dumps(outcome or {}).encode())
        self._closed = True
        self._link.channels.pop(self.number, None)
        self._changes.notify()

    async def aclose(self) -> None:
        self.close()

    def abandon(self, outcome: Json | None) -> None:
        self._abandoned, self._outcome = True, outcome
        self._link.channels.pop(self.number, None)
        self._changes.notify()

    def take(self, kind: bytes, payload: bytes) -> None:
        if kind == _DATA:
            self._arrived += payload
            if len(self._arrived) > _WINDOW_BYTES:
                raise LinkError("it sent more than there was room for")
        elif kind == _ROOM:
            self._room = min(self._room + abs(int(payload)), _WINDOW_BYTES)
        elif kind == _EOF:
            self.complete = True
        elif kind == _CLOSE:
            self.abandon(dict(json.loads(payload)))
        self._changes.notify()

    def _write(self, kind: bytes, payload: bytes | memoryview = b"") -> None:
        if not (self._closed or self._abandoned):
            self._link.write_frame(self.number, kind, payload)


class Link:
    def __init__(
        self, side: int, on_open: Callable[[Json, Channel], object], on_text: Callable[[bytes], None]
    ) -> None:
        """`side` is 0 at one end and 1 at the other. `on_text` gets the lines that are no frames."""
        self.channels: dict[int, Channel] = {}
        self.ended = False
        self._side = side
        self._numbers = itertools.count(side + 2, 2)
        self._on_open, self._on_text = on_open, on_text
        self._changes = _Changes()
        self._unsent = bytearray()
        self._unparsed = bytearray()
        self._silent_pings = 0

    def open(self, request: Json) -> Channel:
        channel = Channel(self, next(self._numbers))
        if self.ended:
            channel.abandon(None)
        else:
            self.channels[channel.number] = channel
            self.write_frame(channel.number, _OPEN, json.dumps(request).encode())
        return channel

    def write_frame(self, number: int, kind: bytes, payload: bytes | memoryview = b"") -> None:
        self.write_line(b"@%d %b %b" % (number, kind, binascii.b2a_base64(payload, newline=False)))

    def write_line(self, line: bytes) -> None:
        if len(self._unsent) > 4 * _MAX_LINE_BYTES:  # the other end asks for more, and takes none of it
            self.end()
        if not self.ended:
            self._unsent += line + b"\n"
            self._changes.notify()

    async def outgoing(self, max_bytes: int) -> AsyncIterator[bytes]:
        """All that is waiting, in few pieces, since each may cost an HTTP request."""
        while True:
            await self._changes.until(lambda: self._unsent or self.ended)
            if self.ended:
                return
            data = bytes(self._unsent[:max_bytes])
            del self._unsent[:max_bytes]
            yield data

    def feed(self, data: bytes) -> None:
        self._silent_pings = 0
        *lines, rest = data.split(b"\n")
        for line in lines:
            line, self._unparsed = bytes(self._unparsed) + line, bytearray()
            if not line.startswith(b"@"):
                self._on_text(line)
                continue
            try:
                number, kind, payload = line[1:].split(b" ")
                self._take(int(number), kind, binascii.a2b_base64(payload, strict_mode=True))
            except (ValueError, TypeError, RecursionError) as error:
                raise LinkError(f"it sent a broken frame ({type(error).__name__})") from None
        self._unparsed += rest
        if len(self._unparsed) > _MAX_LINE_BYTES:
            raise LinkError("it sent a line with no end")

    def _take(self, number: int, kind: bytes, payload: bytes) -> None:
        if channel := self.channels.get(number):
            channel.take(kind, payload)
        elif kind == _OPEN and number % 2 != self._side and not self.ended:
            request = dict(json.loads(payload))
            self.channels[number] = Channel(self, number)
            self._on_open(request, self.channels[number])

    async def keep_alive(self) -> None:
        """Counts pings and not time, so that a pause of this process is not blamed on the other end."""
        while self._silent_pings < SILENT_PINGS:
            await anyio.sleep(PING_SECONDS)
            self._silent_pings += 1
            self.write_frame(0, _PING)
        raise LinkError(f"it was silent for {SILENT_PINGS * PING_SECONDS} s")

    def end(self) -> None:
        self.ended = True
        for channel in list(self.channels.values()):
            channel.abandon(None)
        self._changes.notify()
