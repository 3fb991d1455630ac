"""Runs one command to its end, in any sandbox."""

import math

import anyio
from anyio.abc import ByteReceiveStream

from sandlot import v1 as pb
from sandlot_server.errors import first_cause
from sandlot_server.sandboxes.commands import shell_exit_code
from sandlot_server.sandboxes.contract import Command, Sandbox

MAX_OUTPUT_BYTES = 1 << 20


async def run_command(
    sandbox: Sandbox, command: Command, *, seconds: float = math.inf, max_output_bytes: int = MAX_OUTPUT_BYTES
) -> pb.ExecResponse:
    """Its input is closed. However it ends, by a cancel too, nothing that it started is left running."""
    await anyio.lowlevel.checkpoint_if_cancelled()
    stdout, stderr = _Capped(max_output_bytes), _Capped(max_output_bytes)
    process = await sandbox.spawn(command)
    try:
        async with anyio.create_task_group() as readers:
            readers.start_soon(stdout.read, process.stdout)
            readers.start_soon(stderr.read, process.stderr)
            with anyio.move_on_after(seconds) as timer:
                await process.stdin.aclose()
                await process.wait()
            await process.kill()
        code = await process.wait()
    except ExceptionGroup as group:
        raise first_cause(group) from None
    finally:
        with anyio.CancelScope(shield=True):
            await process.aclose()
    return pb.ExecResponse(
        exit_code=shell_exit_code(code),
        stdout=stdout.text(),
        stderr=stderr.text(),
        timed_out=timer.cancelled_caught,
        truncated=bool(stdout.left_out or stderr.left_out),
    )


class _Capped:
    """Keeps the start of a stream, and its end, where a failure is usually explained."""

    def __init__(self, cap: int) -> None:
        self.left_out = 0
        self._cap = cap
        self._kept = bytearray()

    async def read(self, stream: ByteReceiveStream) -> None:
        async for data in stream:
            self._kept += data
            if len(self._kept) > 2 * self._cap:
                self._cut(self._cap)
        self._cut(self._cap)
        # An invalid byte grows to three as text, which must not take a reply past what clients accept.
        if len(self._kept.decode(errors="replace").encode()) > self._cap + self._cap // 2 + 16:
            self._cut(self._cap // 2)

    def _cut(self, size: int) -> None:
        if (excess := len(self._kept) - size) > 0:
            del self._kept[size // 2 : size // 2 + excess]
            self.left_out += excess

    def text(self) -> str:
        if not self.left_out:
            return self._kept.decode(errors="replace")
        middle = len(self._kept) // 2
        head, tail = (part.decode(errors="replace") for part in (self._kept[:middle], self._kept[middle:]))
        return f"{head}\n[{self.left_out} bytes left out]\n{tail}"
