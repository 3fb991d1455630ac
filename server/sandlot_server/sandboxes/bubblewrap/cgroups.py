"""Limits through control groups, version 1 or 2, made where the server is allowed to make them."""

import contextlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from sandlot import v1 as pb

_LIMIT_OF = {"memory": "memory_bytes", "cpu": "cpus", "pids": "max_processes"}
_PERIOD_MICROSECONDS = 100_000


class Parent(NamedTuple):
    folder: Path
    version: int


def find_parents(membership: str, root: Path = Path("/sys/fs/cgroup")) -> dict[str, Parent]:
    """For each limit that can be enforced, where its groups go. `membership` is /proc/self/cgroup."""
    parents: dict[str, Parent] = {}
    for line in membership.splitlines():
        _, names, path = line.split(":", 2)
        # A container may be shown its path on the host, and have only its own group mounted.
        own = root / names / path.lstrip("/")
        own = own if own.is_dir() else root / names
        if names:
            parent, controllers = Parent(own, 1), names.split(",")
        else:
            # In version 2 a group with processes in it can have no children, so ours go beside the server's.
            parent, controllers = Parent(own if own == root else own.parent, 2), []
            with contextlib.suppress(OSError):
                controllers = (parent.folder / "cgroup.subtree_control").read_text().split()
        if os.access(parent.folder, os.W_OK) and os.access(parent.folder / "cgroup.procs", os.W_OK):
            parents |= {_LIMIT_OF[name]: parent for name in controllers if name in _LIMIT_OF}
    return parents


def _settings(limit: str, value: float, version: int) -> dict[str, object]:
    if limit == "max_processes":
        return {"pids.max": value}
    if limit == "cpus":
        quota = round(value * _PERIOD_MICROSECONDS)
        if version == 1:
            return {"cpu.cfs_period_us": _PERIOD_MICROSECONDS, "cpu.cfs_quota_us": quota}
        return {"cpu.max": f"{quota} {_PERIOD_MICROSECONDS}"}
    if version == 1:
        return {"memory.limit_in_bytes": value, "memory.memsw.limit_in_bytes": value, "memory.swappiness": 0}
    return {"memory.max": value, "memory.swap.max": 0}


class Cgroups:
    """The groups of one sandbox."""

    def __init__(self, parents: Mapping[str, Parent], name: str, limits: pb.Sandbox.Limits) -> None:
        self._limits = [(field.name, value, parents[field.name]) for field, value in limits.ListFields()]
        self._name = name
        self.folders = sorted({str(parent.folder / name) for _, _, parent in self._limits})

    def make(self) -> None:
        for limit, value, parent in self._limits:
            folder = parent.folder / self._name
            folder.mkdir(exist_ok=True)
            for name, setting in _settings(limit, value, parent.version).items():
                if "sw" not in name or (folder / name).exists():  # a kernel may not account for swap
                    (folder / name).write_text(str(setting))

    def memory_kills(self) -> int:
        for limit, _, parent in self._limits:
            if limit == "memory_bytes":
                name = "memory.oom_control" if parent.version == 1 else "memory.events"
                with contextlib.suppress(OSError):
                    words = (parent.folder / self._name / name).read_text().split()
                    return int(dict(zip(words[::2], words[1::2], strict=True)).get("oom_kill", 0))
        return 0


def remove(folders: Iterable[str]) -> bool:
    """False while one of them still has a process."""
    try:
        for folder in folders:
            with contextlib.suppress(FileNotFoundError):
                Path(folder).rmdir()
    except OSError:
        return False
    return True
