"""A process on this machine, held by a keeper."""

import contextlib
import fcntl
import marshal
import os
import signal
import socket
import sys
import termios
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import anyio

from sandlot_server.errors import ResourceExhausted, SandlotError
from sandlot_server.sandboxes import commands
from sandlot_server.sandboxes.contract import TerminalSize
from sandlot_server.sandboxes.local.launcher import Launcher
from sandlot_server.sandboxes.local.pipes import PipeReader, PipeWriter, TerminalWriter
from sandlot_server.sandboxes.local.strays import MARK_VARIABLE, any_below, kill_marked

_STDOUT_BYTES = 256 * 1024  # lets a fast writer go on while a batch is being stored


@dataclass(frozen=True)
class Start:
    """What a keeper is to start. See `keeper.Spec`."""

    argv: Sequence[str]
    env: Mapping[str, str]
    cwd: str
    mark: str
    terminal: TerminalSize | None = None
    namespaces: Sequence[int] = ()
    cgroups: Sequence[str] = ()
    files: Sequence[bytes] = ()
    ruleset: int | None = None
    capabilities: int = 0
    seccomp: bytes = b""
    wrappers: int = 0

    def encode(self) -> bytes:
        body = marshal.dumps(
            {
                "argv": [str(argument) for argument in self.argv],
                "env": {name: str(value) for name, value in self.env.items()} | {MARK_VARIABLE: self.mark},
                "cwd": self.cwd,
                "take_terminal": self.terminal is not None and not self.wrappers,
                "cgroups": list(self.cgroups),
                "files": list(self.files),
                "confined": self.ruleset is not None,
                "capabilities": self.capabilities,
                "seccomp": self.seccomp,
                "wrappers": self.wrappers,
            }
        )
        return len(body).to_bytes(4) + body


async def start_process(
    launcher: Launcher, start: Start, on_gone: Callable[["LocalProcess"], None] = lambda _: None
) -> "LocalProcess":
    with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
        try:
            our_ends, their_ends = _open_stdio(start.terminal, ours, theirs)
            ruleset = [] if start.ruleset is None else [start.ruleset]
            control = await launcher.new_keeper([*their_ends, *start.namespaces, *ruleset])
        except OSError as error:
            raise _exhausted(str(error.strerror)) from None
        ours.pop_all()
    process = LocalProcess(start, control, our_ends, on_gone)
    try:
        await process.begin()
    except BaseException:
        await process.aclose()
        raise
    return process


def _open_stdio(
    terminal: TerminalSize | None, ours: contextlib.ExitStack, theirs: contextlib.ExitStack
) -> tuple[list[int], list[int]]:
    def own(owner: contextlib.ExitStack, descriptor: int) -> int:
        owner.callback(os.close, descriptor)
        return descriptor

    def share(our_end: int, their_end: int) -> tuple[int, int]:
        return own(ours, our_end), own(theirs, their_end)

    stderr, their_stderr = share(*os.pipe())
    if terminal:
        master, slave = share(*os.openpty())
        termios.tcsetwinsize(master, terminal)
        return [own(ours, os.dup(master)), master, stderr], [slave] * 3
    stdin, their_stdin = share(*reversed(os.pipe()))
    stdout, their_stdout = share(*os.pipe())
    if sys.platform == "linux":
        with contextlib.suppress(PermissionError):
            fcntl.fcntl(stdout, fcntl.F_SETPIPE_SZ, _STDOUT_BYTES)
    return [stdin, stdout, stderr], [their_stdin, their_stdout, their_stderr]


def _exhausted(cause: str) -> SandlotError:
    return ResourceExhausted(
        "TOO_MANY_PROCESSES",
        f"Could not start a process: {cause}. Check the server's limits on open files and processes.",
    )


class LocalProcess:
    def __init__(
        self,
        start: Start,
        control: socket.socket,
        stdio: Sequence[int],
        on_gone: Callable[["LocalProcess"], None],
    ) -> None:
        self.stdin = TerminalWriter(stdio[0]) if start.terminal else PipeWriter(stdio[0])
        self.stdout = PipeReader(stdio[1])
        self.stderr = PipeReader(stdio[2])
        self._start = start
        self._control = control
        self._on_gone = on_gone
        self._listening = anyio.Lock()
        self._killing = anyio.Lock()
        self._unparsed = b""
        self._heard: dict[str, list[str]] = {}
        self._sent = set[int]()

    async def begin(self) -> None:
        rest = memoryview(self._start.encode())
        while rest:
            try:
                rest = rest[self._control.send(rest) :]
            except BlockingIOError:
                await anyio.wait_writable(self._control)
            except OSError:
                break
        await self._hear("started", "failed")
        if failure := self._heard.get("failed"):
            cause = os.strerror(int(failure[0]))
            if failure[1] == "cwd":
                raise commands.bad_cwd(self._start.cwd, cause)
            raise (
                commands.cannot_run(self._start.argv[0], cause) if failure[1] == "exec" else _exhausted(cause)
            )
        if "started" not in self._heard:
            raise _exhausted("its keeper did not start")

    async def _hear(self, *words: str) -> None:
        """Until the keeper says one of these, or has ended."""
        while self._heard.keys().isdisjoint((*words, "ended")):
            known = len(self._heard)
            async with self._listening:
                if len(self._heard) > known:
                    continue
                await anyio.wait_readable(self._control)
                try:
                    data = self._control.recv(4096)
                except BlockingIOError:
                    continue
                except OSError:
                    data = b""
                *lines, self._unparsed = (self._unparsed + (data or b"ended\n")).split(b"\n")
                for word, *rest in (line.decode().split() for line in lines):
                    self._heard[word] = rest

    def has_strays(self) -> bool:
        keeper = self._heard.get("started")
        return bool(keeper and "ended" not in self._heard and any_below(int(keeper[0]), self._start.wrappers))

    async def signal(self, number: int) -> None:
        commands.check_signal(number)
        self._sent.add(number)
        with contextlib.suppress(OSError):
            self._control.send(bytes([number]))

    async def resize(self, size: TerminalSize) -> None:
        commands.check_resize(self._start.terminal, size)
        with contextlib.suppress(OSError, termios.error, anyio.ClosedResourceError):
            termios.tcsetwinsize(self.stdout.fileno(), size)

    async def wait(self) -> int:
        await self._hear("exit")
        code = int(self._heard["exit"][0]) if "exit" in self._heard else -signal.SIGKILL.value
        return commands.exit_code(code, self._sent) if self._start.wrappers else code

    async def kill(self) -> None:
        with anyio.CancelScope(shield=True):
            async with self._killing:
                if self._control.fileno() < 0:
                    return
                if sys.platform != "linux":  # while parents still live, their children can be found
                    await anyio.to_thread.run_sync(kill_marked, self._start.mark)
                with contextlib.suppress(OSError):
                    self._control.shutdown(socket.SHUT_WR)
                await self._hear("clean")
                if "clean" not in self._heard:
                    await anyio.to_thread.run_sync(kill_marked, self._start.mark)
                self._heard["ended"] = []
                self._control.close()
                self.stdout.finish()
                self.stderr.finish()
                self._on_gone(self)

    async def aclose(self) -> None:
        try:
            await self.kill()
        finally:
            for stream in (self.stdin, self.stdout, self.stderr):
                stream.close()
