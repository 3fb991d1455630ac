"""The latest output of one process, in a file that is used as a ring. An offset counts both streams."""

import bisect
import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import anyio
from anyio.lowlevel import checkpoint

from sandlot import v1 as pb
from sandlot_server.concurrency import Wakeup
from sandlot_server.config.schema import MIB
from sandlot_server.errors import OutOfRange, ResourceExhausted

Chunk = pb.ProcessOutput.Chunk

KEPT_BYTES = 16 * MIB
MAX_WATCHERS = 256
_IN_MEMORY_BYTES = 64 * 1024
_MAX_RUNS = 1 << 16
_READ_BYTES = MIB
_READ_RUNS = 1000
_PATIENCE_SECONDS = 5


@dataclass(eq=False)
class Reader:
    offset: int


class OutputLog:
    def __init__(self, scratch: Path) -> None:
        self.start = self.end = 0
        self.finished = False
        self._ring = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES, dir=str(scratch))  # noqa: SIM115
        self._runs: list[tuple[int, Chunk.Stream.ValueType]] = []  # where the stream changes, and to which
        self._awaited = Reader(0)  # stands in for the first watcher, who may be on its way
        self._readers = {self._awaited}
        self._watchers = 0  # those that were left behind too
        self._changed = Wakeup()  # with no lock, which a call that gRPC cancels could fail to take back

    async def append(self, stream: Chunk.Stream.ValueType, data: bytes) -> None:
        """Waits for a watcher that would miss something, unless that one has stopped reading."""
        await checkpoint()
        deadline = anyio.current_time() + _PATIENCE_SECONDS
        while behind := {each for each in self._readers if each.offset < self._start_after(len(data))}:
            with anyio.CancelScope(deadline=deadline) as patience:
                await self._changed.wait()
            if patience.cancelled_caught:
                self._readers -= behind
        self.start = self._start_after(len(data))
        del self._runs[: max(self._run_at(self.start), 0)]
        at = self.end % KEPT_BYTES
        for position, part in ((at, data[: KEPT_BYTES - at]), (0, data[KEPT_BYTES - at :])):
            self._ring.seek(position)
            self._ring.write(part)
        if not self._runs or self._runs[-1][1] != stream:
            self._runs.append((self.end, stream))
        self.end += len(data)
        self._changed.notify()

    def finish(self) -> None:
        self.finished = True
        self._changed.notify()

    def read(self, offset: int) -> pb.ProcessOutput:
        if not self.start <= offset <= self.end:
            raise OutOfRange(
                "OUTPUT_NOT_KEPT",
                f"The output at {offset} is not kept. Use an offset from {self.start} to {self.end}.",
            )
        output = pb.ProcessOutput()
        limit, run = min(self.end, offset + _READ_BYTES), self._run_at(offset)
        while offset < limit and len(output.chunks) < _READ_RUNS:
            run_end = self._runs[run + 1][0] if run + 1 < len(self._runs) else self.end
            self._ring.seek(offset % KEPT_BYTES)
            data = self._ring.read(min(limit, run_end) - offset)  # short where the ring wraps
            output.chunks.add(stream=self._runs[run][1], data=data)
            offset += len(data)
            run += offset == run_end
        output.cursor = offset
        return output

    @contextlib.contextmanager
    def reader(self, offset: int) -> Iterator[Reader]:
        if self._watchers >= MAX_WATCHERS:
            raise ResourceExhausted(
                "TOO_MANY_WATCHERS",
                f"{MAX_WATCHERS} streams of this process are open. Close one, or use ReadProcessOutput.",
            )
        self._watchers += 1
        reader = Reader(offset)
        self._readers = self._readers - {self._awaited} | {reader}
        try:
            yield reader
        finally:
            self._watchers -= 1
            self._readers.discard(reader)

    async def wait(self, reader: Reader, seconds: float) -> None:
        """Until there is something past the reader's offset, which has moved, or there will be no more."""
        self._changed.notify()
        await checkpoint()
        with anyio.move_on_after(seconds):
            await self._changed.until(lambda: reader.offset != self.end or self.finished)

    def close(self) -> None:
        self.start = self.end
        with contextlib.suppress(OSError):
            self._ring.close()

    def _start_after(self, size: int) -> int:
        oldest_run = self._runs[-_MAX_RUNS][0] if len(self._runs) > _MAX_RUNS else 0
        return max(self.start, self.end + size - KEPT_BYTES, oldest_run)

    def _run_at(self, offset: int) -> int:
        return bisect.bisect_right(self._runs, offset, key=lambda run: run[0]) - 1
