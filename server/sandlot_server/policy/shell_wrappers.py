"""Finds the commands that other commands run: `sudo rm x`, `sh -c 'rm x'`, `find -exec rm {} +`."""

import posixpath
import re
import time
from collections.abc import Iterator
from itertools import islice

from sandlot_server.policy.shell import MAX_SECONDS, UNKNOWN, Line, Word, Words, split

_MAX_UNWRAPPED = 200
_MAX_READINGS = 16

# Each runs its arguments as a command, after its options and this many operands.
_WRAPPERS = {
    **dict.fromkeys(("builtin", "busybox", "command", "coproc", "doas", "env", "exec", "ionice", "nice"), 0),
    **dict.fromkeys(("nohup", "setsid", "stdbuf", "strace", "sudo", "time", "unshare", "xargs"), 0),
    **dict.fromkeys(("chroot", "chrt", "flock", "taskset", "timeout"), 1),
}
_SHELLS = frozenset({"ash", "bash", "dash", "fish", "ksh", "sh", "su", "zsh"})


def wrapped_by(commands: list[Words]) -> Line:
    """All that they may run in turn. It errs on the side of too many."""
    found = Line()
    pending = list(commands)
    deadline = time.thread_time() + MAX_SECONDS
    while pending:
        for inner in _run_by(pending.pop()):
            if len(found.commands) > _MAX_UNWRAPPED or time.thread_time() > deadline:
                found.commands.append(UNKNOWN)
                return found
            line = split(inner) if isinstance(inner, str) else Line([inner])
            found.commands += line.commands
            found.piped += line.piped
            found.redirections += line.redirections
            pending += line.commands
    return found


def without_options(arguments: Words) -> list[Words]:
    """The ways to read them if the options that come first are left out: `push` for `-C folder push`."""
    return [
        rest
        for rest in islice(_after_options(arguments, assignments=False), _MAX_READINGS)
        if rest != arguments
    ]


def _run_by(words: Words) -> Iterator[Words | str]:
    """Commands, and scripts."""
    program, arguments = posixpath.basename(words[0].text), words[1:]
    if program in _SHELLS:
        yield from _run_by_shell(arguments)
    elif program in ("eval", "watch"):
        yield from (_script(*command) for command in _after_options(arguments, assignments=False))
    elif program == "trap":
        yield from (_script(command[0]) for command in _after_options(arguments, assignments=False))
    elif program == "alias":
        yield from (_script(Word(word.text.partition("=")[2], word.known)) for word in arguments)
    elif program in ("source", "."):
        if not all(map(_is_ordinary_file, arguments[:1])):
            yield UNKNOWN
    elif program == "find":
        for at, word in enumerate(arguments[:-1]):
            if word.text in ("-exec", "-execdir", "-ok", "-okdir"):
                yield arguments[at + 1 :]
    elif program in _WRAPPERS:
        yield from _run_by_wrapper(program, arguments)


def _run_by_wrapper(program: str, arguments: Words) -> Iterator[Words | str]:
    texts = [word.text for word in arguments]
    if program == "command" and texts[:1] in (["-v"], ["-V"]):
        return  # only looks the name up
    takes_script = {"env": r"-[iv]*S.*|--split.*", "flock": r"-c|--command", "sudo": r"-[si]"}.get(program)
    commands = list(_after_options(arguments, _WRAPPERS[program]))
    options = texts[: len(texts) - len(commands[-1])] if commands else texts
    if takes_script and any(re.fullmatch(takes_script, option, re.DOTALL) for option in options):
        yield UNKNOWN
    for command in commands:
        yield command + UNKNOWN if program == "xargs" else command


def _run_by_shell(arguments: Words) -> Iterator[Words | str]:
    if arguments in ((Word("--version"),), (Word("--help"),)):
        return
    flags = "".join(word.text for word in arguments if re.fullmatch(r"-[a-zA-Z]+", word.text))
    operands = [command[0] for command in _after_options(arguments, assignments=False)]
    if "c" in flags:
        after = next(at for at, word in enumerate(arguments) if re.fullmatch(r"-[a-zA-Z]*c\w*", word.text))
        yield from (
            _script(command[0]) for command in _after_options(arguments[after + 1 :], assignments=False)
        )
    elif "s" in flags or not operands or not all(map(_is_ordinary_file, operands)):
        yield UNKNOWN  # the script comes from its input


def _after_options(arguments: Words, operands: int = 0, assignments: bool = True) -> Iterator[Words]:
    """Where the command may start. The word after an option may be that option's value, or the command."""
    after_option = False
    for at, word in enumerate(arguments):
        if word.text.startswith(("-", "+")):
            after_option = "=" not in word.text and not word.text.endswith("{}")  # or it has its value
        elif (assignments and re.match(r"\w+=", word.text)) or (after_option and word.text == "{}"):
            after_option = False
        else:
            if after_option or not operands or not word.known:
                yield arguments[at:]
            if not after_option:
                if not operands:
                    return
                operands -= 1
            after_option = False


def _script(*words: Word) -> Words | str:
    return " ".join(word.text for word in words) if all(word.known for word in words) else UNKNOWN


def _is_ordinary_file(word: Word) -> bool:
    return word.known and not word.text.startswith(("/dev/", "/proc/"))
