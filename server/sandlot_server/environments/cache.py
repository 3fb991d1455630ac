"""The builds that this machine keeps: for each set of settings, the newest good one.

A session gets a copy, so removing a build harms none.
"""

import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import anyio
import msgspec

from sandlot_server.environments.mirrors import Source
from sandlot_server.sandboxes.local.paths import remove_folder

UNUSED_SECONDS = 7 * 86_400
_SOURCE = "source.json"  # written last, so a build that lacks it is unfinished


class Kept(NamedTuple):
    workspace: Path
    source: Source


class Cache:
    """A key starts with its environment's id and a dot."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        self._folder, self._scratch = folder, scratch
        self._readers = Counter[Path]()

    @contextmanager
    def newest(self, key: str) -> Iterator[Kept | None]:
        """It stays until the block ends."""
        if (build := self._newest(self._folder / key)) is None:
            yield None
            return
        os.utime(build.parent)
        self._readers[build] += 1
        try:
            yield Kept(build / "workspace", msgspec.json.decode((build / _SOURCE).read_bytes(), type=Source))
        finally:
            self._readers -= Counter([build])

    def add(self, key: str, workspace: Path, source: Source) -> None:
        (build := self._folder / key / f"{time.time_ns():020}").mkdir(parents=True)
        workspace.rename(build / "workspace")
        (build / "new").write_bytes(msgspec.json.encode(source))
        (build / "new").rename(build / _SOURCE)

    async def tidy(self, deleted: str = "") -> None:
        """Removes the replaced, the unused, and those of an environment that was deleted."""
        removed = []
        for folder in self._folder.glob("*"):
            is_over = folder.name.partition(".")[0] == deleted or is_unused(folder)
            keep = {*self._readers, None if is_over else self._newest(folder)}
            removed += [self._set_aside(build) for build in set(folder.iterdir()) - keep]
            if not any(folder.iterdir()):
                folder.rmdir()
        for folder in removed:
            await anyio.to_thread.run_sync(remove_folder, folder)

    def _set_aside(self, build: Path) -> Path:
        """At once, since removing takes long, and nobody must begin to copy it meanwhile."""
        return build.rename(self._scratch / f"{build.parent.name}.{build.name}")

    def _newest(self, folder: Path) -> Path | None:
        return max((file.parent for file in folder.glob(f"*/{_SOURCE}")), default=None)


def is_unused(folder: Path) -> bool:
    return time.time() - folder.stat().st_mtime > UNUSED_SECONDS
