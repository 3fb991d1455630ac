"""Finds, in a tar file from a stranger, what would make git run a program or reach outside the folder."""

import os
import posixpath
import re
import tarfile
from pathlib import PurePosixPath

from sandlot_server.sandboxes.local import git_config
from sandlot_server.workspaces.guard import harmless

# Within a git folder.
_UNSAFE = re.compile(
    r"(hooks|worktrees|rebase-merge|remotes|branches)/.*|commondir|config\.worktree|objects/info/.*alternates",
    re.DOTALL,
)
_REMOTE = re.compile(r"(https?://|ssh://|git://|\w[\w.-]*@)\w[^\s]*|\w[\w.-]*", re.ASCII)


def vet(archive: tarfile.TarFile) -> dict[tarfile.TarInfo, bytes | None]:
    """The members that must be left out (None), or must get other content."""
    # Some file systems ignore case.
    paths = {member: PurePosixPath(member.name.casefold()) for member in archive}
    names, links = set(paths.values()), {path for member, path in paths.items() if member.issym()}
    folders = {path.parent for path in names if path.name == "head"}
    folders &= {
        parent.parent
        for path in names
        for parent in (path, *path.parents)
        if parent.name in ("objects", "commondir")
    }
    changes: dict[tarfile.TarInfo, bytes | None] = {}
    for member, path in paths.items():
        owners = [parent for parent in path.parents if parent in folders or parent.name == ".git"]
        inner = [str(path.relative_to(owner)) for owner in owners]
        is_sample = path.suffix == ".sample" and path.parent.name == "hooks"
        if member.isdir() and not any(name.startswith("worktrees/") for name in inner):
            continue
        if member.issym():
            if owners or path.name == ".git":
                changes[member] = None
        elif any(map(_UNSAFE.fullmatch, inner)) and not is_sample:
            changes[member] = None
        elif path.name == ".git":
            pointer = _read(archive, member).decode(errors="replace").removeprefix("gitdir: ").rstrip("\r\n")
            folder = _follow(path.parent, pointer, links)
            if folder not in folders or "worktrees" in folder.parts:
                changes[member] = None
        elif "config" in inner:
            settings = git_config.parse(_read(archive, member), os.environ)
            kept = tuple(each for each in settings or () if _is_safe(*each, path.parent, links))
            if kept != settings:
                changes[member] = git_config.render(kept)
    return changes


def _is_safe(key: str, value: str, folder: PurePosixPath, links: set[PurePosixPath]) -> bool:
    if key == "core.worktree":
        return not _follow(folder, value, links).is_absolute()
    return bool(_REMOTE.fullmatch(value) if harmless.REMOTE.fullmatch(key) else harmless.PLAIN.fullmatch(key))


def _follow(start: PurePosixPath, relative: str, links: set[PurePosixPath]) -> PurePosixPath:
    """Where a path leads within the archive; `/` if it may lead anywhere else."""
    for part in PurePosixPath(relative.casefold()).parts:
        start = PurePosixPath(posixpath.normpath(start / part))
        if start.is_absolute() or ".." in start.parts or start in links:
            return PurePosixPath("/")
    return start


def _read(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    content = archive.extractfile(member)
    assert content
    data = content.read(git_config.MAX_FILE_BYTES)
    return b"[" if content.read(1) else data  # too long: neither a config nor a pointer
