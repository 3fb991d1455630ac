"""One JSON object a line, over a process's stdin and stdout."""

import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import anyio
import msgspec

from sandlot_server.agents.contract import Channel, Garbage, Json, Spawner
from sandlot_server.sandboxes.contract import Process

READ_BYTES = 256 * 1024
PREVIEW_BYTES = 1024

_decode = msgspec.json.Decoder(dict).decode


def parse(line: bytes) -> Json | Garbage:
    try:
        return _decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        text = line.decode("utf-8-sig", "replace")
    # The slow way mends what a good message can hold: a stray byte, or half of a surrogate pair.
    try:
        return _decode(mended(json.dumps(json.loads(text), ensure_ascii=False, allow_nan=False)))
    except (ValueError, RecursionError):
        return Garbage("not a JSON object", text)


def mended(text: str) -> str:
    """Joins the halves of surrogate pairs and replaces lone ones: JSON can carry them, and UTF-8 cannot."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class LineReader:
    """Turns bytes, however they are split, into messages. A line past the limit is skipped."""

    def __init__(self, max_line_bytes: int) -> None:
        self._limit = max_line_bytes
        self._partial = bytearray()
        self._skipping = False

    def feed(self, data: bytes) -> list[Json | Garbage]:
        *lines, rest = data.split(b"\n")
        if lines:
            lines[0] = b"" if self._skipping else bytes(self._partial) + lines[0]
            self._partial.clear()
            self._skipping = False
        limit = self._limit
        messages = [
            parse(line) if len(line) <= limit else self._too_long(line)
            for line in lines
            if line and not line.isspace()
        ]
        if not self._skipping:
            self._partial += rest
            if len(self._partial) > limit:
                messages.append(self._too_long(self._partial))
                self._partial.clear()
                self._skipping = True
        return messages

    def _too_long(self, line: bytes | bytearray) -> Garbage:
        reason = f"a line longer than limits.max_line_bytes ({self._limit}) was skipped"
        return Garbage(reason, line[: min(PREVIEW_BYTES, self._limit)].decode(errors="replace"))


class JsonLines:
    def __init__(self, process: Process, max_line_bytes: int) -> None:
        self._process = process
        self._reader = LineReader(max_line_bytes)

    async def send(self, message: Json) -> None:
        await self._process.stdin.send(msgspec.json.encode(message) + b"\n")

    async def receive(self) -> Sequence[Json | Garbage]:
        try:
            return self._reader.feed(await self._process.stdout.receive(READ_BYTES))
        except anyio.EndOfStream:
            if unterminated := self._reader.feed(b"\n"):
                return unterminated
            raise


@asynccontextmanager
async def open_json_lines(spawner: Spawner) -> AsyncIterator[Channel]:
    yield JsonLines(await spawner.spawn(), spawner.max_line_bytes)
