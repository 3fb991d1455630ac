"""What bwrap is told."""

import functools
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from sandlot_server.sandboxes import commands
from sandlot_server.sandboxes.local.mounts import Mount
from sandlot_server.sandboxes.local.paths import Mapped

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

_PROGRAMS = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
# Not all of /etc: it holds secrets that the server's user can read.
_SETTINGS = (
    *("alternatives", "ld.so.cache", "passwd", "group", "nsswitch.conf", "hosts", "resolv.conf", "localtime"),
    *("os-release", "ssl/certs", "ssl/cert.pem", "pki/tls/certs", "pki/ca-trust", "ca-certificates"),
)


@functools.cache
def system_paths() -> Sequence[Path]:
    paths = (*map(Path, _PROGRAMS), *(Path("/etc", name) for name in _SETTINGS))
    return [path for path in paths if path.exists()]


@functools.cache
def isolation() -> Sequence[str]:
    """The same for every command. The network is left out: the command has already entered it."""
    arguments = [
        *("--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
        *("--cap-drop", "ALL", "--die-with-parent"),
        *("--proc", "/proc", "--dev", "/dev", "--perms", "1777", "--tmpfs", "/tmp", "--tmpfs", "/var/tmp"),
    ]
    if os.geteuid() == 0:
        # Root needs no capability to change the machine's settings in /proc/sys, which bwrap leaves writable.
        # Others keep a writable /proc, through which an agent sets up a sandbox of its own.
        arguments += ["--remount-ro", "/proc"]
    for path in system_paths():
        if str(path) in _PROGRAMS and path.is_symlink():
            arguments += ["--symlink", str(path.readlink()), str(path)]
        else:
            arguments += ["--ro-bind", str(path), str(path)]
    return arguments


def for_command(mounts: Sequence[Mount], paths: Mapped, env: Mapping[str, str], cwd: str) -> bytes:
    """Variables go here, and not to bwrap itself, where LD_PRELOAD would run code outside the sandbox."""
    arguments = [*isolation(), "--new-session", "--chdir", cwd]
    for path, access in mounts:
        if access == "hide":
            arguments += ["--tmpfs", paths.inside(path)]
        elif access == "blank":
            arguments += ["--ro-bind", os.devnull, paths.inside(path)]
        else:
            arguments += ["--bind" if access == "write" else "--ro-bind", str(path), paths.inside(path)]
    for cover in ("/", *(paths.inside(mount.path) for mount in mounts if mount.access == "hide")):
        arguments += ["--remount-ro", cover]
    for name, value in env.items():
        arguments += ["--setenv", name, value]
    return b"".join(os.fsencode(argument) + b"\0" for argument in arguments)


def check_reachable(program: str, search_path: str, cwd: str, mounts: Sequence[Mount], paths: Mapped) -> None:
    """bwrap would report these mistakes only as exit code 1."""
    roots = [*system_paths(), *(mount.path for mount in mounts if mount.access != "hide")]

    def inside(path: str) -> bool:
        return any(Path(os.path.normpath(path)).is_relative_to(root) for root in roots)

    if cwd not in ("/", "/tmp") and not (inside(real := paths.outside(cwd)) and Path(real).is_dir()):
        raise commands.bad_cwd(cwd, "No such folder")
    folders = [""] if "/" in program else search_path.split(":")
    places = (paths.outside(str(Path(cwd, folder, program))) for folder in folders)
    # A link's target may be a path that only the sandbox has.
    if not any((shutil.which(path) or Path(path).is_symlink()) and inside(path) for path in places):
        raise commands.cannot_run(program, "No such program")
