"""Runs a command as on a kernel that has no Landlock: `python without_landlock.py COMMAND...`."""

import ctypes
import errno
import os
import struct
import sys

CREATE_RULESET = 444  # on every processor
NO_NEW_PRIVILEGES, SET_SECCOMP, FILTER = 38, 22, 2
STEPS = [
    (0x20, 0, 0, 0),  # load the call's number
    (0x15, 0, 1, CREATE_RULESET),
    (0x06, 0, 0, 0x50000 | errno.ENOSYS),
    (0x06, 0, 0, 0x7FFF0000),  # allow
]

if __name__ == "__main__":
    prctl = ctypes.CDLL(None).prctl
    steps = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *step) for step in STEPS))
    program = struct.pack("HP", len(STEPS), ctypes.addressof(steps))
    assert prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0) == prctl(SET_SECCOMP, FILTER, program, 0, 0) == 0
    os.execvp(sys.argv[1], sys.argv[1:])
