# Generated from ../_async/process.py by `make generate`: do not edit.
"""A process that runs in the background of a sandbox."""

from collections.abc import Generator
from contextlib import closing, suppress

from sandlot import _inputs
from sandlot import v1 as pb
from sandlot._errors import NotFound
from sandlot._sync.calls import Calls


class Process:
    """`info` is the process as this handle last heard of it."""

    def __init__(self, calls: Calls, info: pb.Process) -> None:
        self._calls = calls
        self._stub = calls.sandboxes
        self._input_end = info.input_end
        self.id = info.id
        self.sandbox_id = info.sandbox_id
        self.info = info

    def __repr__(self) -> str:
        return f"<sandlot process {self.id} in {self.sandbox_id}>"

    def output(self, *, offset: int | None = None) -> Generator[pb.ProcessOutput.Chunk, None, None]:
        """What it writes until it ends, from `offset` or else from the oldest that is kept."""
        request = pb.WatchProcessOutputRequest(sandbox_id=self.sandbox_id, process_id=self.id, offset=offset)
        watch = self._calls.resuming(self._stub.WatchProcessOutput, request, heartbeats=True)
        with closing(watch) as outputs:
            for output in outputs:
                yield from output.chunks
                request.offset = output.cursor
                if output.HasField("ended"):
                    self.info = output.ended

    def read(self, *, offset: int | None = None) -> pb.ProcessOutput:
        """Up to 1 MiB of what it has written so far. Go on from the result's `cursor`."""
        request = pb.ReadProcessOutputRequest(sandbox_id=self.sandbox_id, process_id=self.id, offset=offset)
        return self._calls.unary(self._stub.ReadProcessOutput, request)

    def wait(self) -> int:
        """Its exit code."""
        for _ in self.output():
            pass
        return self.info.exit_code

    def write(self, data: bytes | str = b"", *, close: bool = False) -> None:
        """Gives it input. With several writers, each must `refresh` before it takes its turn."""
        data = data.encode() if isinstance(data, str) else data
        for start in range(0, len(data) or 1, _inputs.CHUNK_BYTES):
            piece = data[start : start + _inputs.CHUNK_BYTES]
            request = pb.WriteProcessInputRequest(
                sandbox_id=self.sandbox_id,
                process_id=self.id,
                data=piece,
                offset=self._input_end,
                close=close and start + len(piece) == len(data),
            )
            reply = self._calls.unary(self._stub.WriteProcessInput, request, timeout=None)
            self._input_end = reply.input_end

    def signal(self, name: str = "TERM") -> None:
        request = pb.SignalProcessRequest(sandbox_id=self.sandbox_id, process_id=self.id, signal=name)
        self.refresh()
        self._calls.once(self._stub.SignalProcess, request)

    def resize(self, rows: int, columns: int) -> None:
        size = pb.Terminal(rows=rows, columns=columns)
        request = pb.ResizeProcessRequest(sandbox_id=self.sandbox_id, process_id=self.id, terminal=size)
        self._calls.unary(self._stub.ResizeProcess, request)

    def refresh(self) -> pb.Process:
        request = pb.GetProcessRequest(sandbox_id=self.sandbox_id, process_id=self.id)
        self.info = self._calls.unary(self._stub.GetProcess, request)
        self._input_end = self.info.input_end
        return self.info

    def delete(self) -> None:
        """Kills it with all that it started, and forgets its output. Harmless if it is gone."""
        request = pb.DeleteProcessRequest(sandbox_id=self.sandbox_id, process_id=self.id)
        with suppress(NotFound):
            self._calls.unary(self._stub.DeleteProcess, request)
