"""What a command is granted. A grant covers all below it, so a folder with a secret is granted in parts."""

import os
import stat
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from sandlot_server.sandboxes.landlock import kernel

Rule = tuple[Path, int]

SYSTEM = tuple(
    map(Path, ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store", "/gnu/store", "/snap"))
)
# Landlock itself keeps a command from the environment and memory of other processes.
_STATUS = ("/proc", "/sys", "/var/lib/dpkg", "/var/cache/fontconfig", "/var/lib/ca-certificates")
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts")
_USE_DEVICE = kernel.READ_FILE | kernel.WRITE_FILE | kernel.TRUNCATE | kernel.IOCTL_DEV
# Semaphores, such as those of Python's multiprocessing, can live nowhere else. Others' names are not listed.
_SHARED_MEMORY = kernel.READ_FILE | kernel.WRITE_FILE | kernel.TRUNCATE | kernel.MAKE_REG | kernel.REMOVE_FILE


def system(private: Collection[Path]) -> list[Rule]:
    """What every command gets."""
    etc = Path("/etc")
    rules = [
        *around([*SYSTEM, *map(Path, _STATUS)], kernel.READ, private),
        *around([etc], kernel.READ, [*private, *_not_public(etc)]),
        (etc, kernel.READ_DIR),
        *((Path("/dev", name), _USE_DEVICE) for name in _DEVICES),
        (Path("/dev/shm").resolve(), _SHARED_MEMORY),
    ]
    if (resolver := (etc / "resolv.conf").resolve()).parent != etc:
        # A name service replaces the file in its own folder whenever the network changes.
        has_own_folder = resolver.is_relative_to("/run") and resolver.parent != Path("/run")
        rules.append((resolver.parent if has_own_folder else resolver, kernel.READ))
    return rules


def around(paths: Iterable[Path], rights: int, holes: Collection[Path]) -> Iterator[Rule]:
    """Grants all that is in these paths, but for the holes."""
    hidden = set(holes)
    split = {above for hole in hidden for above in hole.parents}
    pending = [real for path in paths if hidden.isdisjoint((real := Path(os.path.realpath(path))).parents)]
    while pending:
        if (path := pending.pop()) in hidden:
            continue
        if path in split:
            pending += (Path(entry) for entry in _entries(path) if not entry.is_symlink())
        else:
            yield path, rights


def _not_public(folder: Path | str) -> Iterator[Path]:
    """What the server's user may read and others may not, such as /etc/shadow for root."""
    for entry in _entries(folder):
        if entry.is_symlink() or not os.access(entry, os.R_OK):
            continue
        if not entry.stat().st_mode & stat.S_IROTH:
            yield Path(entry)
        elif entry.is_dir():
            yield from _not_public(entry.path)


def _entries(folder: Path | str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []
