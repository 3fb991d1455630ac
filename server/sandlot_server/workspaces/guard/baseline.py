"""What git would run when a sandbox began its work, and putting that back. All of it blocks."""

import os
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from sandlot_server.sandboxes.contract import Site
from sandlot_server.sandboxes.local import git_config, git_layout, git_programs
from sandlot_server.sandboxes.local.git_programs import Spot
from sandlot_server.sandboxes.local.git_search import Found, Search, add_pointer, is_git_folder
from sandlot_server.workspaces.guard import trees
from sandlot_server.workspaces.guard.harmless import is_harmless
from sandlot_server.workspaces.guard.trees import Tree

_KEPT = "sandlot-set-aside"
_CLOCK_TICK_NS = 10**8  # a file's times lag the clock


@dataclass
class Baseline:
    workspace: Path
    searched: list[Path]  # the workspace, and its repository's git folder
    writable: list[Path]  # those, and what the operator adds
    kept: Path  # where copies of what was undone go
    time_ns: int
    spots: dict[Path, Spot] = field(default_factory=dict)
    trees: dict[Path, Tree] = field(default_factory=dict)

    def covers(self, path: Path) -> bool:
        return any(path.is_relative_to(root) for root in self.writable)


def take(site: Site, workspace: Path, search: Search) -> Baseline:
    repository = git_layout.around(site, workspace)
    searched = [workspace, *repository.git_folders]
    home = searched[-1] if repository.git_folders else workspace / ".git"
    baseline = Baseline(
        workspace,
        searched,
        [*searched, *(path.resolve() for path in site.config.writable)],
        (home if is_git_folder(home) else site.data_dir) / _KEPT,
        time.time_ns() - _CLOCK_TICK_NS,
    )
    found = search_in(site, baseline, search)
    for checkout in repository.checkouts:
        add_pointer(found, checkout / ".git")
    spots = git_programs.spots(site, workspace, found) | _pointers(found)
    if config := site.own_files.config:
        spots[config] = Spot("program", Path("/"))
    baseline.spots = {path: spot for path, spot in spots.items() if baseline.covers(path.parent)}
    baseline.trees = {path: _capture(path, spot) for path, spot in baseline.spots.items()}
    return baseline


def search_in(site: Site, baseline: Baseline, search: Search) -> Found:
    return search.run(baseline.searched, (site.data_dir, site.agents_dir))


def add_new(baseline: Baseline, found: Found) -> None:
    """Repositories that were made meanwhile began with no hook and no setting."""
    new = _pointers(found)
    for folder in found.git_folders:
        new |= git_programs.of_a_new_folder(folder)
    for path, spot in new.items():
        if path not in baseline.spots and baseline.covers(path.parent):
            baseline.spots[path], baseline.trees[path] = spot, {}


def put_back(site: Site, baseline: Baseline, *, pointers: bool) -> Iterator[tuple[Path, str]]:
    """Yields each spot that it changed or failed to, with a note for people.

    A pointer can be judged only just after a search, which has found the folder that it leads to.
    """
    for path, spot in sorted(baseline.spots.items()):
        old = baseline.trees[path]
        if (now := _capture(path, spot)) == old or (spot.role == "pointer" and not pointers):
            continue
        if spot.git_folder != Path("/") and not is_git_folder(spot.git_folder):
            continue  # the whole repository was removed or moved
        wanted, note = _judge(site, baseline, path, old, now)
        if not (names := trees.differences(wanted, now)):
            continue
        try:
            for name in names:
                trees.write(path / name, wanted.get(name))
        except OSError as error:
            note = f"which could NOT be put back: {error.strerror}"
        _keep(baseline, path, {name: now[name] for name in names if name in now})
        yield path, note or ", ".join(filter(None, names[:10]))


def _judge(site: Site, baseline: Baseline, path: Path, old: Tree, now: Tree) -> tuple[Tree, str]:
    """What should be there, and which settings go."""
    role, git_folder = baseline.spots[path]
    mode, data = now.get("", (0, b""))
    if role == "way":
        was_link = stat.S_ISLNK(old.get("", (0, b""))[0])
        return old if stat.S_ISLNK(mode) or (now and was_link) else now, ""
    if role == "pointer":
        target = git_layout.target_of(path)
        return now if target is None or baseline.covers(target) else old, ""
    if role == "program":
        is_empty_folder = stat.S_ISDIR(mode) and len(now) == 1 and mode & stat.S_IRUSR
        went_with_its_checkout = not now and git_folder not in path.parents[:2]
        return now if went_with_its_checkout or (len(old) <= 1 and is_empty_folder) else old, ""
    old_mode, old_data = old.get("", (mode, b""))
    entries = git_config.parse(data, site.environ)
    if entries is None or (now and not (stat.S_ISREG(mode) and 0 < len(data) < git_config.MAX_FILE_BYTES)):
        return now if stat.S_ISREG(mode) and not data and os.access(path, os.R_OK) else old, ""
    known = set(git_config.parse(old_data, site.environ) or ())
    added = [entry for entry in entries if entry not in known]
    kept = [entry for entry in added if is_harmless(*entry, git_folder, baseline.covers, site.data_dir)]
    if kept == added:
        return now, ""
    text = old_data + (b"\n" if kept and old_data[-1:] not in b"\n" else b"") + git_config.render(kept)
    keys = dict.fromkeys(key for key, value in added if (key, value) not in kept)
    return {"": (old_mode, text)}, ", ".join(list(keys)[:10])


def _keep(baseline: Baseline, path: Path, tree: Tree) -> None:
    """The change may have been the user's own, so nothing is lost. The copies cannot be run."""
    for name, (mode, data) in tree.items():
        if stat.S_ISREG(mode):
            copy = baseline.kept / f"{time.strftime('%Y%m%dT%H%M%S')}-{time.time_ns() % 10**6}"
            try:
                trees.write(Path(f"{copy}-{(path / name).name[:100]}.txt"), (stat.S_IFREG | 0o600, data))
            except OSError:
                return


def _pointers(found: Found) -> dict[Path, Spot]:
    return dict.fromkeys(found.pointers, Spot("pointer", Path("/")))


def _capture(path: Path, spot: Spot) -> Tree:
    return trees.capture(path, deep=spot.role == "program")
