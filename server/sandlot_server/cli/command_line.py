"""Takes secrets out of this process's command line, which any process can read, an agent's too."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

_ARGUMENTS_START = 45  # among the fields of /proc/self/stat that follow the program's name


def hide_values(flags: Collection[str]) -> None:
    """Overwrites these flags' values. `sys.argv` is a copy, and keeps them."""
    with contextlib.suppress(OSError), Path("/proc/self/mem").open("r+b", buffering=0) as memory:
        words = Path("/proc/self/cmdline").read_bytes().split(b"\0")
        for index, word in enumerate(words[:-1]):
            flag, equals, value = word.partition(b"=")
            if os.fsdecode(flag) not in flags:
                continue
            if equals:
                words[index] = flag + equals + b"*" * len(value)
            else:
                words[index + 1] = b"*" * len(words[index + 1])
        memory.seek(int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[_ARGUMENTS_START]))
        memory.write(b"\0".join(words))
