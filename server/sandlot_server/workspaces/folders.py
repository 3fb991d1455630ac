"""The workspaces that the server makes. One lasts as long as any sandbox uses it, as a fork may."""

import contextlib
import os
from pathlib import Path

from sandlot import v1 as pb
from sandlot_server.errors import AlreadyExists, FailedPrecondition
from sandlot_server.sandboxes.contract import Site
from sandlot_server.sandboxes.local.paths import remove_folder

_WORKSPACE = "workspace"
_USERS = "users"  # beside it: an empty file for each sandbox that uses it


def managed_workspace(site: Site, sandbox_id: str) -> Path:
    return site.folder(sandbox_id) / _WORKSPACE


def maker_of(site: Site, folder: Path) -> str:
    """The id of the sandbox for which the workspace that holds this folder was made, if any."""
    everything = site.folder("")
    parts = folder.relative_to(everything).parts if folder.is_relative_to(everything) else ()
    return parts[0] if parts[1:2] == (_WORKSPACE,) else ""


def is_made_by_server(workspace: str) -> bool:
    """On whichever machine."""
    return Path(workspace).match(f"sandboxes/*/{_WORKSPACE}")


def inode_of(workspace: Path) -> int | None:
    return workspace.stat().st_ino if workspace.is_dir() and workspace.resolve() == workspace else None


def gone(workspace: str, how: str = "is gone") -> FailedPrecondition:
    remedy = (
        "set allow_empty_workspace on a turn, to go on in an empty one"
        if is_made_by_server(workspace)
        else "make an empty one in its place"
    )
    return FailedPrecondition(
        "WORKSPACE_GONE", f"The workspace {workspace} {how}. Bring it back, or {remedy}."
    )


def repository_root(site: Site, workspace: Path) -> Path:
    """The nearest folder with a `.git` that a session could work in; or else the workspace itself.

    A home folder is often under git for its settings' sake, which does not make it one project.
    """
    roots, home = site.config.workspace_roots, Path(site.environ.get("HOME", "/")).resolve()
    maker = maker_of(site, workspace)
    for folder in (workspace, *workspace.parents):
        allowed = maker or roots is None or any(folder.is_relative_to(root.resolve()) for root in roots)
        if not allowed or home.is_relative_to(folder) or maker_of(site, folder) != maker:
            break
        if os.path.lexists(folder / ".git"):
            return folder
    return workspace


def require_free(site: Site, sandbox_id: str) -> None:
    if _users(site, sandbox_id) - {sandbox_id}:
        raise AlreadyExists(
            "SANDBOX_EXISTS",
            f"The workspace of an earlier sandbox {sandbox_id} is still in use. Choose another id.",
        )


def claim(site: Site, sandbox: pb.Sandbox) -> None:
    """Repeatable."""
    if maker := maker_of(site, Path(sandbox.workspace)):
        for name in (_WORKSPACE, _USERS):
            (site.folder(maker) / name).mkdir(parents=True, exist_ok=True)
        (site.folder(maker) / _USERS / sandbox.id).touch()


def remove(site: Site, sandbox: pb.Sandbox) -> None:
    """Removes all that is kept of it, but for a workspace that another still uses. Repeatable."""
    own = site.folder(sandbox.id)
    with contextlib.suppress(FileNotFoundError):
        for entry in own.iterdir():
            if entry.name not in (_WORKSPACE, _USERS):
                remove_folder(entry)
    if maker := maker_of(site, Path(sandbox.workspace)):
        (site.folder(maker) / _USERS / sandbox.id).unlink(missing_ok=True)
    for sandbox_id in {sandbox.id, maker or sandbox.id}:
        if not _users(site, sandbox_id):
            remove_folder(site.folder(sandbox_id))


def _users(site: Site, sandbox_id: str) -> set[str]:
    return {file.name for file in (site.folder(sandbox_id) / _USERS).glob("*")}
