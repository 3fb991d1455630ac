"""Readers that only stamp and store what arrives while the clock runs, and make sense of it afterwards."""

import asyncio
import re
import time

import h11

FLOOD_CHUNK_CHARS = 64
QUIET_SECONDS = 3  # after which a stream that lost its last event is given up


class SseReader(asyncio.Protocol):
    def __init__(self, end_mark, text_of):
        self._end_mark, self._text_of = end_mark, text_of
        self._reads = []
        self._opened = asyncio.Event()
        self._http = h11.Connection(h11.CLIENT)

    @classmethod
    async def open(cls, port, path, headers, end_mark, text_of):
        self = cls(end_mark, text_of)
        self._transport, _ = await asyncio.get_running_loop().create_connection(
            lambda: self, "127.0.0.1", port
        )
        headers = {"host": "127.0.0.1", "accept": "text/event-stream", **headers}
        self._transport.write(
            self._http.send(h11.Request(method="GET", target=path, headers=[*headers.items()]))
        )
        await self._opened.wait()
        return self

    def data_received(self, data):
        self._reads.append((time.monotonic_ns(), data))
        self._opened.set()

    async def finish(self):
        began, searched = time.monotonic_ns(), 0
        while time.monotonic_ns() - max(began, self._reads[-1][0]) < QUIET_SECONDS * 1e9:
            fresh, searched = self._reads[max(0, searched - 1) :], len(self._reads)
            if self._end_mark in b"".join(data for _, data in fresh):
                break
            await asyncio.sleep(0.05)
        self._transport.close()

    def texts(self):
        """When each piece of the agent's text arrived, and that piece."""
        unfinished = b""
        for arrived, data in self._reads:
            self._http.receive_data(data)
            for event in iter(self._http.next_event, h11.NEED_DATA):
                *lines, unfinished = (unfinished + getattr(event, "data", b"")).split(b"\n")
                yield from ((arrived, self._text_of(line[5:])) for line in lines if line.startswith(b"data:"))


class GrpcReader:
    def __init__(self, call):
        self._call, self._reads = call, []
        self._reading = asyncio.create_task(self._read())

    async def _read(self):
        async for batch in self._call:
            self._reads.append((time.monotonic_ns(), batch))
            if any(event.HasField("turn_ended") for event in batch.events[-3:]):
                break
        self._call.cancel()

    @property
    def is_open(self):
        return not self._reading.done()

    async def finish(self):
        await self._reading

    def texts(self):
        return ((arrived, event.item_delta.text) for arrived, batch in self._reads for event in batch.events)


def chunks(reader):
    """For each chunk that arrived whole: its index, when it was sent (0 if it does not say), and arrived."""
    unfinished = ""
    for arrived, text in reader.texts():
        text, end = unfinished + text, 0
        for match in re.finditer(r"(\d+) (?:(\d+);|x+)", text):
            if match[2] or len(match[0]) == FLOOD_CHUNK_CHARS:
                yield int(match[1]), int(match[2] or 0), arrived
                end = match.end()
        unfinished = text[end:]
