"""A filter of system calls, for what neither mounts nor Landlock stop: above all, making a setuid file."""

import errno
import functools
import os
import stat
import struct
from pathlib import Path

_X86_64, _I386, _AARCH64, _ARM = 0xC000003E, 0x40000003, 0xC00000B7, 0x40000028
_ARCHITECTURES = (_X86_64, _I386, _AARCH64, _ARM)
_NUMBERS = {  # in that order
    "open": (2, 5, None, 5),
    "openat": (257, 295, 56, 322),
    "openat2": (437, 437, 437, 437),
    "creat": (85, 8, None, 8),
    "chmod": (90, 15, None, 15),
    "fchmod": (91, 94, 52, 94),
    "fchmodat": (268, 306, 53, 333),
    "fchmodat2": (452, 452, 452, 452),
    "mknod": (133, 14, None, 14),
    "mknodat": (259, 297, 33, 324),
    "truncate": (76, 92, 45, 92),
    "truncate64": (None, 193, None, 193),
    "io_uring_setup": (425, 425, 425, 425),
    "keyctl": (250, 288, 219, 311),
}
_MODE_ARGUMENT = {
    "creat": 1,
    "chmod": 1,
    "fchmod": 1,
    "mknod": 1,
    "fchmodat": 2,
    "fchmodat2": 2,
    "mknodat": 2,
}
_FLAGS_ARGUMENT = {"open": 1, "openat": 2}  # the mode follows
# A filter cannot see the modes that the first two are given; the last reads the user's keyrings.
_ABSENT = ("openat2", "io_uring_setup", "keyctl")
_CREATES = os.O_CREAT | 0o20000000  # or O_TMPFILE
_X32_BIT = 0x40000000

_LOAD, _AND, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x54, 0x15, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # offsets in struct seccomp_data


def _step(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> list[bytes]:
    return [struct.pack("=HBBI", code, skip_if_true, skip_if_false, value)]


def _when(test: int, value: int, then: list[bytes]) -> list[bytes]:
    return _step(test, value, 0, len(then)) + then


def _argument(index: int) -> list[bytes]:
    return _step(_LOAD, _ARGUMENTS + 8 * index)


def _fail(code: int) -> list[bytes]:
    return _step(_RETURN, 0x50000 | code)


_ALLOW = _step(_RETURN, 0x7FFF0000)


def program(workspace: Path, *, truncation: bool = False) -> bytes:
    """With `truncation`, a file can be cut short only by one who opens it for writing."""
    # In a group's shared folder, every folder is setgid, and git and `cp -a` must be able to keep it so.
    return _program(stat.S_ISUID | (stat.S_ISGID & ~workspace.stat().st_mode), truncation)


@functools.cache
def _program(modes: int, truncation: bool) -> bytes:
    def refuse_mode(index: int) -> list[bytes]:
        return _argument(index) + _when(_IF_ANY_BIT, modes, _fail(errno.EPERM))

    checks = {name: _fail(errno.ENOSYS) for name in _ABSENT}
    checks |= {name: refuse_mode(index) for name, index in _MODE_ARGUMENT.items()}
    for name, index in _FLAGS_ARGUMENT.items():
        checks[name] = _argument(index) + _when(_IF_ANY_BIT, _CREATES, refuse_mode(index + 1))
        if truncation:
            checks[name] += _argument(index) + _step(_AND, os.O_ACCMODE | os.O_TRUNC)
            for access in (os.O_RDONLY, os.O_ACCMODE):
                checks[name] += _when(_IF_EQUAL, access | os.O_TRUNC, _fail(errno.EACCES))
    if truncation:
        checks["truncate"] = checks["truncate64"] = _fail(errno.EACCES)

    steps = _step(_LOAD, _ARCHITECTURE)
    for column, architecture in enumerate(_ARCHITECTURES):
        calls = _step(_LOAD, _NUMBER) + _step(_AND, _X32_BIT - 1)
        for name, check in checks.items():
            if (number := _NUMBERS[name][column]) is not None:
                calls += _when(_IF_EQUAL, number, check + _ALLOW)
        steps += _when(_IF_EQUAL, architecture, calls + _ALLOW)
    return b"".join(steps + _ALLOW)
