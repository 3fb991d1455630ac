"""The patterns of permission rules. Matching never backtracks, so no pattern can make it slow."""

import functools
import glob
import posixpath
import re
import shlex


def matches(pattern: str, text: str) -> bool:
    """`*` matches anything, and nothing else is special."""
    if "*" not in pattern:
        return pattern == text
    head, *middle, tail = pattern.split("*")
    at, end = len(head), len(text) - len(tail)
    if at > end or not text.startswith(head) or not text.endswith(tail):
        return False
    for piece in middle:
        at = text.find(piece, at, end)
        if at < 0:
            return False
        at += len(piece)
    return True


@functools.lru_cache(maxsize=1024)
def command_pattern(written: str) -> str:
    """Without quotes and with single spaces, as commands are compared."""
    return " ".join(shlex.split(written))


def matches_command(written: str, command: str) -> bool:
    """`rm *` also matches `rm` alone."""
    pattern = command_pattern(written)
    return matches(pattern, command) or (pattern.endswith(" *") and matches(pattern[:-2], command))


def may_match_command(written: str, start: str) -> bool:
    """Whether it matches some command that starts with this text."""
    head, star, _ = command_pattern(written).partition("*")
    return f"{head} ".startswith(start) or (bool(star) and start.startswith(head))


def absolute(path: str, cwd: str) -> str:
    return "/" + posixpath.normpath(posixpath.join(cwd, path)).lstrip("/")


def matches_path(pattern: str, path: str, cwd: str) -> bool:
    """`path` is absolute. A pattern that ends in `/` means all of that folder."""
    wanted = _names(posixpath.normpath(f"{pattern}**" if pattern.endswith("/") else pattern))
    base = [] if pattern.startswith("/") else _names(absolute(cwd, "/"))
    while wanted[:1] == [".."]:
        wanted, base = wanted[1:], base[:-1]
    names = _names(path)
    if names[: len(base)] != base:  # compared as it is: a `*` in `cwd` is no pattern
        return False

    runs: list[list[str]] = [[]]
    for name in wanted:
        if name == "**":
            runs.append([])
        else:
            runs[-1].append(name)

    def fits(run: list[str], at: int) -> bool:
        return all(matches(name, names[at + offset]) for offset, name in enumerate(run))

    at, end = len(base) + len(runs[0]), len(names) - len(runs[-1])
    if len(runs) == 1:
        return at == len(names) and fits(runs[0], len(base))
    if at > end or not fits(runs[0], len(base)) or not fits(runs[-1], end):
        return False
    for run in runs[1:-1]:
        found = next((start for start in range(at, end - len(run) + 1) if fits(run, start)), None)
        if found is None:
            return False
        at = found + len(run)
    return True


def anchorings(pattern: str, cwd: str) -> list[tuple[str, str]]:
    """The pattern as the path that it starts with, which may lead through links, and the rest of it.

    If it has `**` before a name, a second entry is for where that stands for no folder: `.env` for `**/.env`.
    """
    whole = f"{pattern}**" if pattern.endswith("/") else pattern
    found = []
    for each in dict.fromkeys((whole, re.sub(r"(?<![^/])\*\*/", "", whole))):
        names = each.split("/")
        literal = next((at for at, name in enumerate(names) if "*" in name), len(names))
        start = "/".join(names[:literal]) or ("/" if each.startswith("/") else ".")
        found.append((absolute(start, cwd), "/".join(names[literal:]) or "."))
    return found


def loosely(start: str, rest: str) -> str:
    """For fnmatch, whose `*` crosses folders: all that `rest` matches under `start`, and more."""
    if rest == ".":
        return glob.escape(start)
    pieces = re.split(r"/?\*\*/?|\*", f"/{posixpath.normpath(rest)}")
    return glob.escape(start.rstrip("/")) + "*".join(map(glob.escape, pieces))


def _names(path: str) -> list[str]:
    return [name for name in path.split("/") if name not in ("", ".")]
