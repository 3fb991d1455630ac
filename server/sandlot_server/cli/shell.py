"""`sandlot exec` and `sandlot shell`: joins this process's streams to one in a sandbox."""

import os
import queue
import signal
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any

import click
from click import BadParameter

import sandlot
from sandlot import v1 as pb
from sandlot_server.cli.isolation import SandboxName, find_sandbox
from sandlot_server.cli.options import RESTART_SECONDS, Server, duration, pairs
from sandlot_server.cli.parsing import Argument, Option
from sandlot_server.cli.screen import Screen

TIMED_OUT = 124  # as `timeout` has it
_STDIN = 0

Words = Annotated[
    list[str] | None,
    Argument(metavar="COMMAND", help="One shell line, or a program and its arguments. Options go before it."),
]
Cwd = Annotated[str, Option(metavar="DIR", help="Its folder. [default: the workspace]")]
Env = Annotated[list[str] | None, Option("--env", "-e", metavar="NAME=VALUE", help="A variable for it.")]


class Command(click.Command):
    """Our options end where COMMAND begins, so that the -i of `grep -i` stays grep's."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.params if isinstance(each, click.Option)]
        valued = {name for each in options if not each.is_flag for name in each.opts}
        at, named = 0, False
        while at < len(args) and (word := args[at]) != "--":
            if word.startswith("--"):
                at += word in valued
            elif word.startswith("-"):  # of several letters, the first that takes a value takes the rest
                takes = [f"-{letter}" in valued for letter in word[1:]]
                at += any(takes) and not any(takes[:-1])
            elif named:
                return super().parse_args(ctx, [*args[:at], "--", *args[at:]])
            else:
                named = True
            at += 1
        return super().parse_args(ctx, args)


def execute(
    *,
    name: SandboxName,
    words: Words = None,
    stdin: Annotated[bool, Option("--stdin", "-i", help="Pass on stdin, which is else closed.")] = False,
    timeout: Annotated[str | None, Option(metavar="DURATION", help="Kill it then, and exit 124.")] = None,
    detach: Annotated[bool, Option("--detach", "-d", help="Leave it running, and print its id.")] = False,
    cwd: Cwd = "",
    env: Env = None,
    server: Server,
) -> None:
    """Run a command in a sandbox. Its output and its exit code are the command's; Ctrl-C kills it."""
    if not words:
        raise BadParameter("name a command, or use `sandlot shell`.", param_hint="COMMAND")
    if detach and (stdin or timeout):
        raise BadParameter("it takes neither --stdin nor --timeout.", param_hint="--detach")
    seconds = duration(timeout, "--timeout").total_seconds() if timeout else None
    with server.connect() as client:
        process = find_sandbox(client, name).start(_command(words), cwd=cwd, env=pairs(env, "--env"))
        if detach:
            print(process.id)
            return
        client.retry_for = RESTART_SECONDS
        late = threading.Event()

        def kill_when_late() -> None:
            late.wait(seconds)
            late.set()
            process.signal("KILL")

        with _owning(client, process):
            _aside(lambda: _pass_input(process) if stdin else process.write(close=True))
            if seconds is not None:
                _aside(kill_when_late)
            copy_output(process)
            code = TIMED_OUT if late.is_set() else process.info.exit_code
    raise click.exceptions.Exit(code)


def shell(*, name: SandboxName, words: Words = None, cwd: Cwd = "", env: Env = None, server: Server) -> None:
    """Open a shell, or run a command, on a terminal in a sandbox."""
    if not (os.isatty(_STDIN) and sys.stdout.isatty()):
        raise BadParameter("this is not a terminal. Use `sandlot exec --stdin`.")
    variables = {"TERM": os.environ.get("TERM") or "xterm"} | pairs(env, "--env")
    resized: queue.SimpleQueue[None] = queue.SimpleQueue()
    signal.signal(signal.SIGWINCH, lambda *_: resized.put(None))
    with server.connect() as client:
        process = find_sandbox(client, name).start(_command(words), cwd=cwd, env=variables, terminal=_size())

        def pass_sizes() -> None:
            while True:
                resized.get()
                process.resize(*_size())

        # Not for as long as `exec` waits for a server that is away: here Ctrl-C is only a key.
        client.retry_for = 10
        with _owning(client, process), _raw_terminal():
            _aside(lambda: _pass_input(process))
            _aside(pass_sizes)
            copy_output(process)
    raise click.exceptions.Exit(process.info.exit_code)


def copy_output(process: sandlot.Process, offset: int | None = 0) -> None:
    for chunk in process.output(offset=offset):
        write_chunk(chunk)


def write_chunk(chunk: pb.ProcessOutput.Chunk) -> None:
    stream = sys.stderr.buffer if chunk.stream == chunk.STDERR else sys.stdout.buffer
    stream.write(chunk.data)
    stream.flush()


def _command(words: list[str] | None) -> str | list[str]:
    return words if words and len(words) > 1 else "".join(words or ())


def _size() -> tuple[int, int]:
    rows, columns = termios.tcgetwinsize(_STDIN)
    return rows or 24, columns or 80


def _pass_input(process: sandlot.Process) -> None:
    with suppress(OSError):
        while data := os.read(_STDIN, 1 << 20):
            process.write(data)
    process.write(close=True)


def _aside(work: Callable[[], None]) -> None:
    """Runs work that ends with the process, whose own stream tells why."""

    def run() -> None:
        with suppress(sandlot.SandlotError, ValueError):  # gRPC's word for a channel that was closed
            work()

    threading.Thread(target=run, daemon=True).start()


@contextmanager
def _owning(client: sandlot.Client, process: sandlot.Process) -> Iterator[None]:
    """The process ends with this command, however that ends."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        client.retry_for = 0
        with suppress(sandlot.Unavailable):
            process.delete()
    for notice in process.info.notices:
        Screen().note(f"sandlot: {notice.message}", "yellow")
    if process.info.state == pb.Process.STOPPED:
        Screen().note("sandlot: The command was stopped: it was deleted, or its sandbox suspended.", "yellow")


@contextmanager
def _raw_terminal() -> Iterator[None]:
    before = termios.tcgetattr(_STDIN)
    tty.setraw(_STDIN, termios.TCSADRAIN)
    try:
        yield
    finally:
        with suppress(termios.error):  # it has hung up
            termios.tcsetattr(_STDIN, termios.TCSADRAIN, before)
