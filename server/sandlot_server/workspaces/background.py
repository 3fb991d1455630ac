"""One process that runs in the background: its life, its input and its output."""

import contextlib
import logging
import signal
from collections.abc import AsyncGenerator, Awaitable, Callable
from pathlib import Path

import anyio
from anyio.abc import ByteReceiveStream

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition, InvalidArgument, OutOfRange, SandlotError, first_cause
from sandlot_server.sandboxes import commands
from sandlot_server.sandboxes.contract import Command, Process, TerminalSize
from sandlot_server.workspaces.manager import Workspaces
from sandlot_server.workspaces.output_log import Chunk, OutputLog

log = logging.getLogger(__name__)

# Runs work to its end even if the caller leaves, and returns a function that waits for it.
Spawn = Callable[[Callable[[], Awaitable[None]]], Callable[[], Awaitable[None]]]

_MAX_NOTICES = 20
_INTERACTIVE_SHELL = "command -v bash >/dev/null && exec bash; exec sh"


def notices_into(message: pb.Process | pb.ExecResponse) -> Callable[[pb.Notice], None]:
    def notify(notice: pb.Notice) -> None:
        if len(message.notices) < _MAX_NOTICES:
            message.notices.append(notice)

    return notify


class Background:
    def __init__(self, asked: pb.Process, scratch: Path, spawn: Spawn) -> None:
        self.asked = asked
        self.begun = anyio.Event()  # it has started, or failed to
        self.failure: BaseException | None = None  # why it did not start
        self._record = pb.Process(state=pb.Process.RUNNING)
        self._record.MergeFrom(asked)
        self._record.ClearField("env")
        self._output = OutputLog(scratch)
        self._spawn = spawn
        self._process: Process | None = None
        self._scope = anyio.CancelScope()
        self._ended = anyio.Event()
        self._writing = anyio.Semaphore(1)
        self._input_closed = False

    @property
    def running(self) -> bool:
        return not self._ended.is_set()

    @property
    def started(self) -> bool:
        return self._process is not None

    def describe(self) -> pb.Process:
        described = pb.Process(output_start=self._output.start, output_end=self._output.end)
        described.MergeFrom(self._record)
        return described

    async def run(self, workspaces: Workspaces) -> None:
        record, state = self._record, pb.Process.STOPPED
        try:
            with self._scope:
                async with workspaces.for_command(record.sandbox_id, notices_into(record)) as (box, access):
                    asked = self.asked
                    argv = list(asked.argv) or commands.shell_argv(asked.command or _INTERACTIVE_SHELL)
                    size = _size(asked.terminal) if asked.HasField("terminal") else None
                    command = Command(argv, access.variables(asked.env), asked.cwd, terminal=size)
                    await self._attend(await box.spawn(command))
                state = pb.Process.EXITED
        except Exception as error:
            cause = first_cause(error)
            if self._process is None:
                self.failure = cause
            elif isinstance(cause, SandlotError | OSError):
                notices_into(record)(pb.Notice(kind=pb.Notice.WARNING, message=str(cause)))
            else:
                log.exception("a background process failed", extra={"sandbox_id": record.sandbox_id})
        finally:
            record.state = state
            record.end_time.GetCurrentTime()
            if not record.HasField("exit_code"):
                record.exit_code = commands.shell_exit_code(-signal.SIGKILL)
            self._ended.set()
            self.begun.set()
            self._output.finish()

    async def _attend(self, process: Process) -> None:
        async def keep(stream: ByteReceiveStream, name: Chunk.Stream.ValueType) -> None:
            async for data in stream:
                await self._output.append(name, data)

        self._process = process
        self._record.start_time.GetCurrentTime()
        self.begun.set()
        try:
            async with anyio.create_task_group() as readers:
                readers.start_soon(keep, process.stdout, Chunk.STDOUT)
                readers.start_soon(keep, process.stderr, Chunk.STDERR)
                code = await process.wait()
                await process.kill()
            self._record.exit_code = commands.shell_exit_code(code)
        finally:
            with anyio.CancelScope(shield=True):
                await process.aclose()

    async def stop(self) -> None:
        self._scope.cancel()
        await self._ended.wait()

    def discard(self) -> None:
        self._output.close()

    async def write(self, data: bytes, offset: int | None, *, close: bool) -> None:
        await self._writing.acquire()  # a caller that gives up here has written nothing

        async def whole() -> None:
            try:
                await self._write(data, self._record.input_end if offset is None else offset, close)
            finally:
                self._writing.release()

        await self._spawn(whole)()

    async def _write(self, data: bytes, offset: int, close: bool) -> None:
        assert self._process
        given = self._record.input_end
        if not 0 <= offset <= given:
            raise OutOfRange("BAD_OFFSET", f"The process has had {given} bytes of input. Go on from there.")
        closed = (anyio.BrokenResourceError, anyio.ClosedResourceError)
        if data := data[given - offset :]:
            with contextlib.suppress(*closed):
                if self.running and not self._input_closed:
                    await self._process.stdin.send(data)
                    self._record.input_end += len(data)
            if self._record.input_end == given:
                raise FailedPrecondition("INPUT_CLOSED", "The process has ended, or its input is closed.")
        if close and self.running and not self._input_closed:
            self._input_closed = not self.asked.HasField("terminal")
            with contextlib.suppress(*closed):
                await self._process.stdin.aclose()

    async def signal(self, name: str) -> None:
        assert self._process
        number = signal.Signals.__members__.get("SIG" + name.strip().upper().removeprefix("SIG"))
        if number is None:
            raise InvalidArgument(
                "BAD_SIGNAL", f"{name[:40]!r} is not a signal. Use a name such as TERM, INT or KILL."
            )
        if self.running and number == signal.SIGKILL:
            await self._spawn(self._process.kill)()
        elif self.running:
            await self._process.signal(number)

    async def resize(self, terminal: pb.Terminal) -> None:
        assert self._process
        await self._process.resize(_size(terminal))
        self._record.terminal.CopyFrom(terminal)

    def read(self, offset: int | None) -> pb.ProcessOutput:
        output = self._output.read(self._output.start if offset is None else offset)
        if not self.running and output.cursor == self._output.end:
            output.ended.CopyFrom(self.describe())
        return output

    async def watch(self, offset: int | None, heartbeat: float) -> AsyncGenerator[pb.ProcessOutput, None]:
        offset = self._output.start if offset is None else offset
        self._output.read(offset)  # a bad offset fails the call, not the stream
        with self._output.reader(offset) as reader:
            output = pb.ProcessOutput(cursor=offset)
            while not output.HasField("ended"):
                yield output
                reader.offset = output.cursor
                await self._output.wait(reader, heartbeat)
                output = self.read(reader.offset)
            yield output


def _size(terminal: pb.Terminal) -> TerminalSize:
    return TerminalSize(terminal.rows, terminal.columns)
