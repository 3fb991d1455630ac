"""Disk space set aside, so that on a full disk turns can still be ended and sessions deleted."""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

RESERVE_BYTES = 16 << 20  # the write-ahead log must be moved into the file before its space is free
_NEARLY_NOTHING_BYTES = 256 << 10


class Reserve:
    def __init__(self, path: Path) -> None:
        self._path = path
        self.held = False

    def take(self) -> bool:
        """Sets the space aside, if as much again is left over."""
        with suppress(OSError):
            self.held = self._path.exists() and self._path.stat().st_size == RESERVE_BYTES
            if not self.held and self._free() > 2 * RESERVE_BYTES:
                with self._path.open("wb") as file:
                    if sys.platform == "linux":
                        os.posix_fallocate(file.fileno(), 0, RESERVE_BYTES)
                    else:
                        file.write(bytes(RESERVE_BYTES))
                self.held = True
        return self.held

    def release(self) -> None:
        self.held = False
        with suppress(OSError):
            self._path.unlink()

    def disk_is_full(self) -> bool:
        with suppress(OSError):
            return self._free() < _NEARLY_NOTHING_BYTES
        return False

    def _free(self) -> int:
        return shutil.disk_usage(self._path.parent).free
