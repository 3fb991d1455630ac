"""The files that decide what git runs: its hooks, its config, and the files that this names."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from sandlot_server.sandboxes.contract import Site
from sandlot_server.sandboxes.local import git_config
from sandlot_server.sandboxes.local.git_layout import target_of
from sandlot_server.sandboxes.local.git_search import Found

# A "program" is a file or a folder of them. A "way" is a folder or a link that leads to one of the others.
Role = Literal["config", "program", "pointer", "way"]

_INCLUDE = re.compile(r"include\.path|includeif\..*\.path", re.DOTALL)
_COMMAND = re.compile(
    r".*(fsmonitor|command|cmd|program|driver|clean|smudge|process|textconv|external|helper|editor|pager|askpass)"
)
_HOOKS = (
    *("applypatch-msg", "pre-applypatch", "post-applypatch", "pre-commit", "pre-merge-commit", "commit-msg"),
    *("prepare-commit-msg", "post-commit", "pre-rebase", "post-checkout", "post-merge", "pre-push"),
    *("pre-receive", "update", "proc-receive", "post-receive", "post-update", "reference-transaction"),
    *("push-to-checkout", "pre-auto-gc", "post-rewrite", "sendemail-validate", "post-index-change"),
)
_MAX_LINKS = 8


class Spot(NamedTuple):
    role: Role
    git_folder: Path  # whose it is


def of_a_new_folder(git_folder: Path) -> dict[Path, Spot]:
    """What git reads in any repository, whatever its config says."""
    roles: dict[str, Role] = {"config": "config", "config.worktree": "config", "hooks": "program"}
    return {git_folder / name: Spot(role, git_folder) for name, role in roles.items()}


def spots(site: Site, workspace: Path, found: Found) -> dict[Path, Spot]:
    """By real path, whether they exist or not."""
    result: dict[Path, Spot] = {}
    users = git_config.of_the_user(site.environ, workspace) if found.git_folders else []
    checkouts: dict[Path | None, list[Path]] = {}
    for pointer in found.pointers:
        if pointer.name == ".git" and (own := target_of(pointer)):
            for folder in {own, target_of(own / "commondir")}:
                checkouts.setdefault(folder, []).append(pointer.parent)
    for folder in found.git_folders:
        for path, role in _named_by(site, folder, checkouts.get(folder, [folder]), users):
            for step in _steps_to(path):
                if not folder.is_relative_to(step):
                    result.setdefault(step, Spot("way", folder))
            result[Path(os.path.realpath(path))] = Spot(role, folder)
    return result


def _named_by(
    site: Site, folder: Path, checkouts: Sequence[Path], users: Sequence[git_config.Entry]
) -> Iterator[tuple[Path, Role]]:
    def expand(value: str, base: Path) -> Path:
        return site.user_home / value[2:] if value.startswith("~/") else base / value

    settings, hooks = list(users), [folder / "hooks"]
    pending, read = [folder / "config", folder / "config.worktree"], set[str]()
    while pending:
        if (real := os.path.realpath(file := pending.pop())) in read:
            continue
        read.add(real)
        yield file, "config"
        entries = git_config.parse(git_config.read(file), site.environ) or ()
        pending += (expand(value, file.parent) for key, value in entries if _INCLUDE.fullmatch(key))
        settings += entries
    for key, value in settings:
        if key == "core.hookspath" and re.search("hook|husky", value, re.IGNORECASE):
            hooks += (expand(value, checkout) for checkout in checkouts)
        elif key == "core.hookspath":  # a folder that holds other things too, such as `scripts`
            yield from ((expand(value, top) / name, "program") for top in checkouts for name in _HOOKS)
        elif _COMMAND.fullmatch(key):
            words = (expand(word, top) for word in re.findall(r"[^\s'\";|&!]+", value) for top in checkouts)
            yield from ((path, "program") for path in words if os.path.isfile(path))  # noqa: PTH113 - never raises
    for each in hooks:
        yield each, "program"
        yield from ((each / name, "program") for name in _HOOKS if os.path.islink(each / name))  # noqa: PTH114


def _steps_to(path: Path, links: int = 0) -> Iterator[Path]:
    here = Path("/")
    for part in path.parts[1:]:
        here = here.parent if part == ".." else here / part
        yield here
        if os.path.islink(here) and links < _MAX_LINKS:  # noqa: PTH114 - never raises
            yield from _steps_to(here.parent / here.readlink(), links + 1)
            here = Path(os.path.realpath(here))
