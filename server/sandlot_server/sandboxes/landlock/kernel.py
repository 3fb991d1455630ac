"""Landlock's system calls. Each version of its ABI restricts more than the one before."""

import contextlib
import ctypes
import functools
import os
import stat
import struct
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

_CREATE_RULESET, _ADD_RULE = 444, 445  # the same on every architecture
_ASK_VERSION = _PATH_BENEATH = 1

EXECUTE, WRITE_FILE, READ_FILE, READ_DIR, REMOVE_DIR, REMOVE_FILE, MAKE_CHAR, MAKE_DIR, MAKE_REG = (
    1 << bit for bit in range(9)
)
MAKE_SOCK, MAKE_FIFO, MAKE_BLOCK, MAKE_SYM, REFER, TRUNCATE, IOCTL_DEV, RESOLVE_UNIX = (
    1 << bit for bit in range(9, 17)
)
_ALL = (1 << 17) - 1
READ = EXECUTE | READ_FILE | READ_DIR
WRITE = _ALL & ~(MAKE_CHAR | MAKE_BLOCK)
_OF_A_FILE = EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE | IOCTL_DEV | RESOLVE_UNIX

SINCE = {REFER: 2, TRUNCATE: 3, IOCTL_DEV: 5, RESOLVE_UNIX: 9}
SCOPES_SINCE = 6
_SCOPES = 0b11  # abstract sockets and signals

_libc = ctypes.CDLL(None, use_errno=True)


def _call(number: int, *arguments: int | bytes | None) -> int:
    result: int = _libc.syscall(
        *(ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments))
    )
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


@functools.cache
def abi() -> int:
    """0 if this kernel has no Landlock, or a container forbids it."""
    try:
        return _call(_CREATE_RULESET, None, 0, _ASK_VERSION) if sys.platform == "linux" else 0
    except OSError:
        return 0


@contextlib.contextmanager
def ruleset(rules: Iterable[tuple[Path, int]]) -> Iterator[int]:
    """The descriptor of a ruleset that allows these rights beneath these real paths, and nothing else."""
    handled = _ALL & ~sum(right for right, version in SINCE.items() if abi() < version)
    attributes = struct.pack("=QQQ", handled, 0, _SCOPES if abi() >= SCOPES_SINCE else 0)
    descriptor = _call(_CREATE_RULESET, attributes, len(attributes), 0)
    try:
        for path, rights in rules:
            _allow(descriptor, path, rights & handled)
        yield descriptor
    finally:
        os.close(descriptor)


def _allow(ruleset: int, path: Path, rights: int) -> None:
    try:
        opened = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return
    try:
        mode = os.fstat(opened).st_mode
        # A link that was put into the path since it was chosen must not carry the grant elsewhere.
        if stat.S_ISLNK(mode) or os.readlink(f"/proc/self/fd/{opened}") != str(path):  # noqa: PTH115
            return
        if rights := rights if stat.S_ISDIR(mode) else rights & _OF_A_FILE:
            _call(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, opened), 0)
    finally:
        os.close(opened)
