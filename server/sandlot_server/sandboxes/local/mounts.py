"""Which of this machine's files a command in an isolating sandbox sees."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition
from sandlot_server.sandboxes.contract import SET_UP, Site
from sandlot_server.sandboxes.local import git_layout, git_programs
from sandlot_server.sandboxes.local.git_search import Search, add_pointer


class Mount(NamedTuple):
    path: Path
    access: Literal["write", "read", "hide", "blank"]  # a folder is hidden, and a file is blanked


def private_folders(site: Site, workspace: str) -> list[Path]:
    """The server's own folders and private files that lie inside this workspace."""
    own = (site.data_dir, site.agents_dir, *site.own_files.private)
    return [path for path in own if path.is_relative_to(workspace)]


def require_real(workspace: Path) -> None:
    if workspace.resolve() != workspace or not workspace.is_dir():
        raise FailedPrecondition(
            "SANDBOX_GONE",
            f"The workspace {workspace} was removed or replaced by a link. Restore the folder.",
        )


def plan(
    site: Site, record: pb.Sandbox, home: Path, wanted: Iterable[Path], system: Sequence[Path]
) -> list[Mount]:
    """Outermost first. `system` is what the provider has already made readable."""
    require_real(workspace := Path(record.workspace))
    repository = git_layout.around(site, workspace)
    mounts = [Mount(folder, "read") for folder in system]

    def access(path: Path) -> str:
        around = [mount for mount in mounts if path.is_relative_to(mount.path)]
        return max(reversed(around), key=_depth).access if around else "hide"

    def protect(folder: Path, how: Literal["read", "hide", "blank"]) -> None:
        # A mount point cannot be renamed, so this keeps the folder from being moved out from under its cover.
        for parent in reversed(folder.parents):
            if parent != workspace and access(parent) == "write":
                mounts.append(Mount(parent, "write"))
        mounts.append(Mount(folder, how))

    def hide_within(path: Path) -> None:
        for own in site.hidden:
            if not (own.is_relative_to(real := path.resolve()) and own.exists()):
                continue
            if own == site.own_files.config and own.is_relative_to(workspace):
                protect(own, "read")  # it is one of the project's files, which git must be able to read
            else:
                protect(path / own.relative_to(real), "hide" if own.is_dir() else "blank")

    def widen(paths: Iterable[Path], how: Literal["read", "write"]) -> None:
        for path in sorted(paths):
            if access(path) not in (how, "write") and path.exists():
                mounts.append(Mount(path, how))
                hide_within(path)

    for folder in system:
        hide_within(folder)
    mounts.append(Mount(workspace, "write"))
    hide_within(workspace)
    widen([*site.config.writable, *repository.git_folders], "write")
    widen([*site.config.readable, *repository.checkouts], "read")
    if access(site.agents_dir) == "write":
        site.agents_dir.mkdir(parents=True, exist_ok=True)
        protect(site.agents_dir, "read")
    # An environment's set-up may install hooks, in a clone that is the server's own.
    for path in () if record.owner_session_id == SET_UP else _run_by_git(site, workspace, repository):
        if path != workspace and access(path) == "write" and path.exists() and not path.is_symlink():
            protect(path, "read")
    mounts.append(Mount(home, "write"))
    widen(wanted, "read")
    return sorted({mount.path: mount for mount in mounts[len(system) :]}.values(), key=_depth)


def _run_by_git(site: Site, workspace: Path, repository: git_layout.Repository) -> list[Path]:
    """Of the workspace's own repository, with its submodules and worktrees. The guard sees to the rest."""
    own = workspace / ".git"
    found = Search().run([*repository.git_folders, *([own] if own.is_dir() and not own.is_symlink() else [])])
    for checkout in (workspace, *repository.checkouts):
        add_pointer(found, checkout / ".git")
    spots = git_programs.spots(site, workspace, found)
    return sorted(
        [*(path for path in spots if spots[path].role != "way"), *filter(Path.is_file, found.pointers)]
    )


def _depth(mount: Mount) -> int:
    return len(mount.path.parts)
