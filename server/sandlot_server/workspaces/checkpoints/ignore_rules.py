"""The ignore rules that hold in a workspace but are written elsewhere. git finds those inside by itself."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

_MAX_FILE_BYTES = 1 << 20


def outside_rules(workspace: Path) -> bytes:
    """From the repository's info/exclude and, for a folder inside a repository, from the folders above it."""
    chain = [workspace, *workspace.parents]
    top = next((folder for folder in chain if os.path.lexists(folder / ".git")), workspace)
    above = [(folder / ".gitignore", folder) for folder in reversed(chain[1 : chain.index(top) + 1])]
    rules = []
    for file, folder in [(top / ".git/info/exclude", top), *above]:
        way = [os.fsencode(name) for name in workspace.relative_to(folder).parts]
        rules += [rule for line in _lines(file) for rule in _seen_from_below(line, way)]
    # A rule that ignores everything, as in a repository of dotfiles, is not about this folder's files.
    return b"" if top != workspace and b"*" in rules else b"\n".join(rules)


def _lines(file: Path) -> list[bytes]:
    # An agent may have put a pipe or a link there.
    flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
    with suppress(OSError), os.fdopen(os.open(file, flags), "rb") as opened:
        if stat.S_ISREG(os.fstat(opened.fileno()).st_mode):
            lines = opened.read(_MAX_FILE_BYTES).removeprefix(b"\xef\xbb\xbf").splitlines()
            return [line for line in lines if line.strip() and not line.startswith(b"#")]
    return []


def _seen_from_below(rule: bytes, way: Sequence[bytes]) -> Iterator[bytes]:
    """What a rule means in the folder that `way` leads to."""
    negation, pattern = (b"!", rule[1:]) if rule.startswith(b"!") else (b"", rule)
    if not way or b"/" not in pattern.rstrip(b"/ "):
        yield rule
        return
    first, _, rest = pattern.removeprefix(b"/").partition(b"/")
    if first == b"**":
        yield rule
    elif rest and fnmatchcase(way[0], first):
        yield from _seen_from_below(negation + b"/" + rest, way[1:])
