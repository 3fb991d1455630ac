"""Which of this machine's files a command in an isolating sandbox sees, each at its own path."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from sandlot_server.errors import FailedPrecondition
from sandlot_server.sandboxes.contract import Site


class Mount(NamedTuple):
    path: Path
    access: Literal["write", "read", "hide"]


def private_folders(site: Site, workspace: str) -> list[Path]:
    """The server's own folders that lie inside this workspace."""
    return [folder for folder in (site.data_dir, site.agents_dir) if folder.is_relative_to(workspace)]


def plan(
    site: Site, workspace: Path, home: Path, wanted: Iterable[Path], system: Sequence[Path]
) -> list[Mount]:
    """Outermost first. `system` is what the provider has already made readable."""
    if workspace.resolve() != workspace or not workspace.is_dir():
        raise FailedPrecondition(
            "SANDBOX_GONE",
            f"The workspace {workspace} was removed or replaced by a link. Restore the folder.",
        )
    mounts = [Mount(folder, "read") for folder in system]

    def access(path: Path) -> str:
        around = [mount for mount in mounts if path.is_relative_to(mount.path)]
        return max(reversed(around), key=_depth).access if around else "hide"

    def protect(folder: Path, how: Literal["read", "hide"]) -> None:
        # A mount point cannot be renamed, so this keeps the folder from being moved out from under its cover.
        for parent in reversed(folder.parents):
            if parent != workspace and access(parent) == "write":
                mounts.append(Mount(parent, "write"))
        mounts.append(Mount(folder, how))

    mounts.append(Mount(workspace, "write"))
    if access(site.data_dir) != "hide":
        protect(site.data_dir, "hide")
    if access(site.agents_dir) == "write":
        site.agents_dir.mkdir(parents=True, exist_ok=True)
        protect(site.agents_dir, "read")
    mounts.append(Mount(home, "write"))
    for path in sorted(wanted):
        if access(path) == "hide" and path.exists():
            mounts.append(Mount(path, "read"))
            if site.data_dir.is_relative_to(real := path.resolve()):
                mounts.append(Mount(path / site.data_dir.relative_to(real), "hide"))
    return sorted({mount.path: mount for mount in mounts[len(system) :]}.values(), key=_depth)


def _depth(mount: Mount) -> int:
    return len(mount.path.parts)
