"""Makes the repositories in a copied workspace independent of the original.

A linked worktree or a submodule has a `.git` file that points to its git folder, and that folder points back.
Left as they are, these lead nowhere, or into the original.
"""

import os
from pathlib import Path

from sandlot_server.errors import FailedPrecondition
from sandlot_server.sandboxes.local import git_config
from sandlot_server.sandboxes.local.paths import remove_folder
from sandlot_server.workspaces.folder_copy import FolderCopy

# What a linked worktree shares with the rest of its repository.
_SHARED = {"config", "hooks", "info", "lfs", "logs", "objects", "packed-refs", "refs", "rr-cache", "shallow"}
_TIES = {"commondir", "gitdir", "locked"}


def make_independent(source: Path, target: Path, copier: FolderCopy) -> None:
    """Call it once `copier` has copied `source` to `target`."""
    places = {source: target}  # where each folder was copied to
    own_folders, linked = [], set[Path]()
    for entry in sorted(copier.git_entries, key=lambda path: len(path.parts)):
        original = source / entry.parent.relative_to(target)
        if _is_real(entry) and entry.is_dir():
            own_folders.append(entry)
        elif pointer := _pointer(entry):
            entry.unlink()
            folder = Path(os.path.realpath(original / pointer))
            if root := next(filter(folder.is_relative_to, reversed(places)), None):
                linked.add(copied := places[root] / folder.relative_to(root))
                own_folders += _link(entry, copied)
            elif _adopt(folder, original, entry, copier):
                places[folder] = entry
                own_folders.append(entry)
    for folder in own_folders:
        _own(folder, linked)


def _pointer(entry: Path) -> str:
    if entry.is_symlink():
        return str(entry.readlink())
    text = os.fsdecode(_read(entry))
    return (
        text.removeprefix("gitdir: ").rstrip("\r\n")
        if text.startswith("gitdir: ") and "\0" not in text
        else ""
    )


def _link(entry: Path, folder: Path) -> list[Path]:
    """Ties a `.git` file and its folder together. Returns the folder unless it is a worktree's."""
    entry.write_bytes(b"gitdir: %b\n" % os.fsencode(os.path.relpath(folder, entry.parent)))
    if _read(folder / "gitdir"):
        (folder / "gitdir").write_bytes(os.fsencode(entry) + b"\n")
        return []
    _set_work_tree(folder, os.path.relpath(entry.parent, folder))
    return [folder]


def _adopt(folder: Path, original: Path, entry: Path, copier: FolderCopy) -> bool:
    """Copies in an outside git folder, but only one that points back: an agent can write a `.git` file."""

    def leads_to(pointer: str, place: Path) -> bool:
        return bool(pointer) and "\0" not in pointer and Path(os.path.realpath(folder / pointer)) == place

    back = os.fsdecode(_read(folder / "gitdir")).rstrip("\n")
    if folder.parent.name == "worktrees" and leads_to(back, original / ".git"):
        if (folder / "reftable").exists():
            raise FailedPrecondition(
                "COPY_FAILED",
                "A linked worktree of a repository in the reftable format cannot be copied. Let the fork "
                "share the folder, or work in a clone.",
            )
        copier.copy(folder.parent.parent, entry, _SHARED.__contains__)
    elif not leads_to(
        dict(git_config.parse(_read(folder / "config"), os.environ) or ()).get("core.worktree", ""), original
    ):
        return False
    copier.copy(folder, entry, lambda name: name not in _TIES)
    _set_work_tree(entry, "..")
    return True


def _own(folder: Path, linked: set[Path]) -> None:
    """Forgets the original's other worktrees, which `git worktree` would change from here."""
    if not _is_real(folder):
        return
    (folder / "index.lock").unlink(missing_ok=True)
    if _is_real(folder / "worktrees"):
        for other in set((folder / "worktrees").glob("*")) - linked:
            remove_folder(other)
    if folder.name == ".git" and b"worktree" in _read(folder / "config").lower():
        _set_work_tree(folder, "..")


def _set_work_tree(folder: Path, work_tree: str) -> None:
    for file in (folder / "config", folder / "config.worktree"):
        settings = list(git_config.parse(_read(file), os.environ) or ())
        values = {"core.worktree": work_tree, "core.bare": "false"}
        if (changed := [(key, values.get(key, value)) for key, value in settings]) != settings:
            file.write_bytes(git_config.render(changed))


def _is_real(path: Path) -> bool:
    return os.path.realpath(path) == str(path)


def _read(file: Path) -> bytes:
    """Empty unless it is a small file with no link on its way, and so safe to write as well."""
    is_plain = _is_real(file) and file.is_file() and file.stat().st_size <= git_config.MAX_FILE_BYTES
    return file.read_bytes() if is_plain else b""
