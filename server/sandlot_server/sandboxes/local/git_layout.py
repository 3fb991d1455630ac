"""Finds the repository that a workspace is part of, without running git.

An agent can write the files that point to a git folder. So one is believed only if that folder points back.
"""
# ruff: noqa: PTH112, PTH113 - these answer False for a path that may not be seen, where Path's raise

import os
from pathlib import Path
from typing import NamedTuple

from sandlot_server.sandboxes.contract import Site
from sandlot_server.sandboxes.local import git_config


class Repository(NamedTuple):
    """What git needs outside the workspace."""

    checkouts: tuple[Path, ...] = ()  # to read
    git_folders: tuple[Path, ...] = ()  # to write


def around(site: Site, workspace: Path) -> Repository:
    # A repository of dotfiles must not open up the whole home folder.
    too_wide = {site.user_home, *site.user_home.parents, site.data_dir}
    roots = site.config.workspace_roots

    def may_see(folder: Path) -> bool:
        in_roots = roots is None or any(folder.is_relative_to(root.resolve()) for root in roots)
        return folder not in too_wide and (in_roots or folder.is_relative_to(site.folder("")))

    for top in (workspace, *workspace.parents):
        if top != workspace and not may_see(top):
            break
        if not os.path.lexists(top / ".git"):
            continue
        if (common := _common_folder(site, top)) is None:
            break
        checkouts = filter(may_see, {top, common.parent if common.name == ".git" else top})
        return Repository(
            tuple(sorted(folder for folder in checkouts if not folder.is_relative_to(workspace))),
            () if common.is_relative_to(workspace) else (common,),
        )
    return Repository()


def _common_folder(site: Site, top: Path) -> Path | None:
    folder = target_of(top / ".git")
    if folder is None or not os.path.isfile(folder / "HEAD"):
        return None
    if folder == top / ".git":
        return folder
    if folder.parent.name == "worktrees" and target_of(folder / "gitdir") == top / ".git":
        common = folder.parent.parent
        return common if os.path.isfile(common / "HEAD") and os.path.isdir(common / "objects") else None
    settings = dict(git_config.parse(git_config.read(folder / "config"), site.environ) or ())
    if (checkout := settings.get("core.worktree")) and Path(os.path.realpath(folder / checkout)) == top:
        return folder  # of a submodule
    return None


def target_of(pointer: Path) -> Path | None:
    """The real path that a `.git`, or a git folder's `commondir` or `gitdir`, stands for."""
    if os.path.isdir(pointer):
        return Path(os.path.realpath(pointer))
    text = os.fsdecode(git_config.read(pointer)).removeprefix("gitdir: ").rstrip("\r\n").partition("\0")[0]
    return Path(os.path.realpath(pointer.parent / text)) if text else None
