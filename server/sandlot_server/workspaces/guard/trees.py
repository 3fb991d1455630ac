"""Copies of small files and folders, and writing them back without following any link on the way."""

import contextlib
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path

from sandlot_server.sandboxes.local import git_config
from sandlot_server.sandboxes.local.paths import remove_tree

# By path below its top, which is "": a mode, and a file's content or a link's target.
Tree = dict[str, tuple[int, bytes]]

_ENTER = os.O_DIRECTORY | os.O_NOFOLLOW | getattr(os, "O_PATH", os.O_RDONLY)
_MAX_BYTES = 64 << 20


def capture(top: Path, *, deep: bool) -> Tree:
    tree, pending, room = Tree(), [""], _MAX_BYTES
    while pending and room > 0:
        path = top / (name := pending.pop())
        with contextlib.suppress(OSError):
            mode = path.lstat().st_mode
            tree[name] = mode, b""
            if stat.S_ISLNK(mode):
                tree[name] = mode, bytes(path.readlink())
            elif stat.S_ISREG(mode):
                tree[name] = mode, git_config.read(path)
            elif stat.S_ISDIR(mode) and deep:
                inside = sorted(entry.name for entry in path.iterdir() if entry.suffix != ".sample")
                pending += (str(Path(name, each)) for each in inside)
            room -= len(tree[name][1]) + 4096
    return tree


def differences(old: Tree, new: Tree) -> list[str]:
    """Outermost first."""
    return sorted(name for name in {*old, *new} if old.get(name) != new.get(name))


def write(path: Path, node: tuple[int, bytes] | None) -> None:
    """Replaces whatever is there, or with None removes it."""
    if node is None and os.path.realpath(path.parent) != str(path.parent):
        return
    with contextlib.suppress(FileNotFoundError), _folder(path.parent, make=node is not None) as parent:
        mode, data = node or (0, b"")
        if not (stat.S_ISDIR(mode) and path.is_dir() and not path.is_symlink()):
            if not stat.S_ISREG(mode) or path.is_dir():
                remove_tree(path.name, parent)
            if stat.S_ISDIR(mode):
                os.mkdir(path.name, dir_fd=parent)
        if stat.S_ISDIR(mode):
            os.chmod(path.name, stat.S_IMODE(mode), dir_fd=parent, follow_symlinks=False)
        elif stat.S_ISLNK(mode):
            os.symlink(data, path.name, dir_fd=parent)
        elif stat.S_ISREG(mode):
            draft = f".sandlot-{secrets.token_hex(8)}"
            with os.fdopen(os.open(draft, os.O_CREAT | os.O_EXCL | os.O_WRONLY, dir_fd=parent), "wb") as file:
                file.write(data)
                os.fchmod(file.fileno(), mode & 0o777)
                if os.geteuid() == 0:  # the repository may be another user's
                    os.fchown(file.fileno(), (owner := os.fstat(parent)).st_uid, owner.st_gid)
            os.rename(draft, path.name, src_dir_fd=parent, dst_dir_fd=parent)


def clear_setuid(root: Path, since_ns: int) -> Iterator[Path]:
    """Takes the setuid and setgid bits from each file that has changed since then, and yields it."""
    pending, bits = [str(root)], stat.S_ISUID | stat.S_ISGID
    while pending:
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(pending.pop())):
                with contextlib.suppress(OSError):
                    status = entry.stat(follow_symlinks=False)
                    if stat.S_ISDIR(status.st_mode):
                        pending.append(entry.path)
                    elif status.st_mode & bits and status.st_ctime_ns >= since_ns:
                        with _folder(Path(entry).parent, make=False) as parent:
                            os.chmod(entry.name, status.st_mode & 0o777, dir_fd=parent, follow_symlinks=False)
                        yield Path(entry)


@contextlib.contextmanager
def _folder(path: Path, *, make: bool) -> Iterator[int]:
    with contextlib.ExitStack() as opened:
        above = here = os.open("/", _ENTER)
        opened.callback(os.close, here)
        for name in path.parts[1:]:
            if make:
                with contextlib.suppress(OSError):  # opening it says what is wrong
                    os.mkdir(name, dir_fd=here)
            above, here = here, os.open(name, _ENTER, dir_fd=here)
            opened.callback(os.close, here)
        if (mode := os.fstat(here).st_mode) & stat.S_IRWXU != stat.S_IRWXU:  # locked against this very thing
            os.chmod(path.name, stat.S_IMODE(mode) | stat.S_IRWXU, dir_fd=above, follow_symlinks=False)
        yield here
