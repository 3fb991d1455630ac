"""The rules for commands that are the same in every sandbox."""

import signal
from collections.abc import Container, Mapping

from sandlot_server.errors import FailedPrecondition, InvalidArgument, SandlotError
from sandlot_server.sandboxes.contract import Command, TerminalSize

LOOPBACK_NAMES = "localhost,127.0.0.1,::1"
_MAX_TERMINAL_SIDE = 65535
_LOCALE = (
    "LANG",
    "LANGUAGE",
    "LC_ALL",
    "LC_COLLATE",
    "LC_CTYPE",
    "LC_MESSAGES",
    "LC_NUMERIC",
    "LC_TIME",
    "TZ",
)


def shell_argv(line: str) -> list[str]:
    return ["sh", "-c", line]


def shell_exit_code(code: int) -> int:
    """What a shell would report for a result of `Process.wait`."""
    return code if code >= 0 else 128 - code


def locale_variables(environ: Mapping[str, str]) -> dict[str, str]:
    return {"LANG": "C.UTF-8"} | {name: environ[name] for name in _LOCALE if name in environ}


def environment(base: Mapping[str, str], command: Command, home: str) -> dict[str, str]:
    terminal = {"TERM": "xterm-256color"} if command.terminal else {}
    return {**base, **terminal, "HOME": home, **command.env}


def check(command: Command) -> None:
    if not command.argv or not command.argv[0]:
        raise InvalidArgument("BAD_COMMAND", "The command is empty. Name a program to run.")
    if any("\0" in text for text in (*command.argv, command.cwd, *command.env, *command.env.values())):
        raise InvalidArgument(
            "BAD_COMMAND", "A command, its folder and its variables cannot hold a NUL character."
        )
    for name in command.env:
        if not name or "=" in name:
            raise InvalidArgument("BAD_COMMAND", "A variable's name cannot be empty or hold `=`.")
    if command.terminal:
        check_resize(command.terminal, command.terminal)


def check_signal(number: int) -> None:
    if not 0 < number < signal.NSIG:
        raise InvalidArgument("BAD_SIGNAL", f"{number} is not a signal. Use 1 to {signal.NSIG - 1}.")


def check_resize(terminal: TerminalSize | None, size: TerminalSize) -> None:
    if terminal is None:
        raise FailedPrecondition("NO_TERMINAL", "The process has no terminal to resize. Start it with one.")
    if not all(0 < side <= _MAX_TERMINAL_SIDE for side in size):
        raise InvalidArgument(
            "BAD_TERMINAL_SIZE", f"A terminal's rows and columns are each 1 to {_MAX_TERMINAL_SIDE}."
        )


def exit_code(reported: int, sent: Container[int]) -> int:
    """A wrapper reports death by a signal as a shell does, which `exit 137` can imitate."""
    return 128 - reported if reported - 128 in sent else reported


def cannot_run(program: str, cause: str) -> SandlotError:
    return FailedPrecondition(
        "SPAWN_FAILED",
        f"Cannot run {program[:300]!r}: {cause}. Check that it is installed in the sandbox, and executable.",
    )


def bad_cwd(cwd: str, cause: str) -> SandlotError:
    return InvalidArgument(
        "BAD_CWD", f"Cannot run in {cwd[:300]!r}: {cause}. Name a folder that the sandbox has."
    )
