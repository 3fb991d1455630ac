"""Which files count: those that git tracks or would offer to add, in every repository of the workspace.

Git gives the answer, but never from the user's git folder, whose config can name programs. It is asked in a
stand-in that has that folder's index and ignore rules, and nothing else.
"""

import builtins
import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from sandlot_server.sandboxes.checkpoints.git import Git, GitFailed, NoCheckpoint, fields, make_repository

_MAX_NESTING = 16
_OTHERS = ("ls-files", "-z", "--others", "--exclude-standard")
_CONFIG_VARIABLES = ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_")


class Listing(NamedTuple):
    files: frozenset[str]  # a tracked one may be missing
    ignored: frozenset[str]  # what is there and does not count; a folder's path ends in a slash
    nested: frozenset[str]  # the folders of repositories inside, each with a slash


class Lister:
    def __init__(self, git: Git, workspace: Path, environ: Mapping[str, str], hidden: Iterable[Path]) -> None:
        self._git = git
        self._workspace = workspace
        self._environ = {name: value for name, value in environ.items() if name.startswith(_CONFIG_VARIABLES)}
        self.hidden = tuple(
            f"{each.relative_to(workspace)}/" for each in hidden if each.is_relative_to(workspace)
        )
        self._views: dict[str, _View] = {}
        self._parts: dict[str, Listing] = {}
        self._whole = Listing(frozenset(), frozenset(), frozenset())

    @property
    def prefix(self) -> str:
        """The way from the top of the repository to the workspace, as of the latest listing."""
        way = self._workspace.relative_to(self._views[""].top)
        return f"{way}/" if way.parts else ""

    def list(self) -> Listing:
        """The same object as the last time, if nothing differs."""
        parts: dict[str, Listing] = {}
        level = [""]
        for _ in range(_MAX_NESTING):
            with contextlib.ExitStack() as running:
                waiting = {prefix: self._view(prefix).start(running) for prefix in level[:16]}
                parts |= {prefix: finish() for prefix, finish in waiting.items()}
            parts |= {prefix: self._list_one(prefix) for prefix in level[16:]}
            inside = (prefix + folder for prefix in level for folder in parts[prefix].nested)
            if not (level := [folder for folder in inside if self._can_enter(folder)]):
                break
        else:
            raise NoCheckpoint(f"Its repositories are nested over {_MAX_NESTING} deep.", lasting=True)
        if parts != self._parts:
            files, ignored = (self._merged(parts, field) for field in ("files", "ignored"))
            self._parts, self._whole = parts, Listing(files, ignored, frozenset(parts) - {""})
        return self._whole

    def untracked(self, prefix: str = "") -> "dict[str, builtins.list[str]]":
        """By the folder of the repository and each submodule: what git would offer to add."""
        paths, submodules = self._view(prefix).untracked()
        found = {prefix: paths} if paths else {}
        for folder in filter(self._can_enter, (prefix + each for each in submodules)):
            found |= self.untracked(folder)
        return found

    def _list_one(self, prefix: str) -> Listing:
        with contextlib.ExitStack() as running:
            return self._view(prefix).start(running)()

    def _merged(self, parts: Mapping[str, Listing], field: str) -> frozenset[str]:
        paths = (prefix + path for prefix, part in parts.items() for path in getattr(part, field))
        return frozenset(path for path in paths if not path.startswith(self.hidden))

    def _can_enter(self, prefix: str) -> bool:
        folder = self._workspace / prefix
        with contextlib.suppress(OSError):
            is_real = os.path.realpath(folder) == str(folder)
            return is_real and not prefix.startswith(self.hidden) and any(folder.iterdir())
        return False

    def _view(self, prefix: str) -> "_View":
        if prefix not in self._views:
            name = hashlib.sha256(os.fsencode(prefix)).hexdigest()[:16]
            stand_in = self._git.folder / "views" / name
            self._views[prefix] = _View(
                self._git, stand_in, self._workspace / prefix, self._environ, not prefix
            )
        return self._views[prefix]


class _View:
    """One repository's opinion of one folder. A folder outside any is seen as if it had just become one."""

    def __init__(
        self, git: Git, stand_in: Path, folder: Path, environ: Mapping[str, str], look_above: bool
    ) -> None:
        self.top = folder
        self._git = git
        self._stand_in = stand_in
        self._folder = folder
        self._environ = environ
        self._look_above = look_above
        self._env: dict[str, str] = {}
        self._sources: list[Path] = []  # the files that the stand-in was made from
        self._seen: object = None
        self._tracked = self._submodules = frozenset[str]()
        self._last: tuple[tuple[bytes, bytes], Listing] | None = None

    def start(self, running: contextlib.ExitStack) -> Callable[[], Listing]:
        self._refresh()
        others, ignored = (
            running.enter_context(self._git.start(*_OTHERS, *options, cwd=self._folder, env=self._env))
            for options in ((), ("--ignored", "--directory"))
        )
        return lambda: self._parse((others(0), ignored(0)))

    def untracked(self) -> tuple[list[str], frozenset[str]]:
        self._refresh()
        found = self._git.run(
            *_OTHERS, "--directory", "--no-empty-directory", cwd=self._folder, env=self._env
        )
        return fields(found), self._submodules

    def _parse(self, outputs: tuple[bytes, bytes]) -> Listing:
        if self._last is None or self._last[0] != outputs:
            others, ignored = fields(outputs[0]), set(fields(outputs[1])) - {"./"}
            nested = {path for path in others if path.endswith("/")}
            # A folder that merely holds nothing but ignored files is listed together with them.
            ignored -= {path.rstrip("/").rpartition("/")[0] + "/" for path in ignored}
            files = self._tracked.union(others) - nested
            self._last = outputs, Listing(files, frozenset(ignored), self._submodules | nested)
        return self._last[1]

    def _refresh(self) -> None:
        top = top_of(self._folder) if self._look_above else self._folder
        git_folder = _git_folder(top)
        if self._seen != (top, git_folder, _signature(self._sources)):
            self._make_stand_in(top, git_folder)
        # A repository that ignores the whole folder, such as one of dotfiles, is not about its files.
        if self.top != self._folder and not self._tracked and self._is_ignored():
            self._make_stand_in(self._folder, None)

    def _is_ignored(self) -> bool:
        way = os.fsencode(f"./{self._folder.relative_to(self.top)}\0")
        check = ("check-ignore", "--no-index", "-z", "--stdin")
        return bool(self._git.run(*check, stdin=way, cwd=self.top, env=self._env, ok=1))

    def _make_stand_in(self, top: Path, git_folder: Path | None) -> None:
        self.top, self._seen, self._last = top, None, None
        shutil.rmtree(self._stand_in, ignore_errors=True)
        make_repository(self._stand_in, b"")
        self._env = {"GIT_DIR": str(self._stand_in), "GIT_WORK_TREE": str(top)}
        links: dict[str, Path] = {}
        self._sources = self._global_files("config") + self._global_files("ignore")
        if git_folder:
            common = git_folder / _first_line(git_folder / "commondir")
            links = {"index": git_folder / "index", "info/exclude": common / "info/exclude"}
            self._sources += [*links.values(), common / "config", git_folder / "config.worktree"]
            self._sources += [git_folder / "HEAD"]  # config can depend on the branch
            links |= {file.name: file for file in git_folder.glob("sharedindex.*")}
            if (common / "objects").is_dir():  # a sparse index is filled in from them
                self._env["GIT_OBJECT_DIRECTORY"] = str(common / "objects")
        signature = _signature(self._sources)
        settings, included = self._read_config(git_folder or self._stand_in)
        for name, file in links.items():
            if file.is_file():  # not a pipe, on which git would wait
                (self._stand_in / name).symlink_to(file)
        self._configure(settings)
        stages = fields(self._git.run("ls-files", "-z", "--stage", cwd=self._folder, env=self._env))
        entries = [line.partition("\t") for line in stages]
        self._tracked = frozenset(path for _, _, path in entries)
        self._submodules = frozenset(f"{path}/" for info, _, path in entries if info.startswith("160000"))
        self._sources += included
        self._seen = top, git_folder, signature + _signature(included)

    def _read_config(self, git_folder: Path) -> tuple[dict[str, str], list[Path]]:
        """The settings, and the files that they may come from. `git config` obeys none of them."""
        env = {"GIT_DIR": str(git_folder), "GIT_CONFIG_NOSYSTEM": "0", **self._environ}
        try:
            listed = fields(self._git.run("config", "-z", "--list", "--show-origin", env=env))
        except GitFailed:
            if git_folder == self._stand_in:
                raise
            return self._read_config(self._stand_in)  # a broken repository's files can still be restored
        settings, files = {}, set[Path]()
        for origin, setting in zip(listed[::2], listed[1::2], strict=True):
            key, has_value, value = setting.partition("\n")
            settings[key] = value if has_value else "true"
            if origin.startswith("file:"):
                files.add(file := Path(origin.removeprefix("file:")))
                if key.startswith("include") and key.endswith(".path"):
                    files.add(file.parent / self._expanded(value))
        if excludes := settings.get("core.excludesfile"):
            files.add(self.top / self._expanded(excludes))
        return settings, list(files)

    def _configure(self, settings: Mapping[str, str]) -> None:
        config = f"[core]\nignoreCase = {_is_true(settings.get('core.ignorecase', ''))}\n"
        if settings.get("extensions.objectformat") == "sha256":
            config += "repositoryFormatVersion = 1\n[extensions]\nobjectFormat = sha256\n"
        (self._stand_in / "config").write_text(config)
        named = settings.get("core.excludesfile")
        for file in self._global_files("ignore") if named is None else [self.top / self._expanded(named)]:
            if os.path.isfile(file):  # noqa: PTH113 - which is also false if it may not be looked at
                self._env |= {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "core.excludesFile"}
                self._env["GIT_CONFIG_VALUE_0"] = str(file)

    def _global_files(self, name: str) -> list[Path]:
        """Where git looks for the user's `config` or `ignore` file."""
        home = self._environ.get("HOME")
        folder = self._environ.get("XDG_CONFIG_HOME") or (home and f"{home}/.config")
        files = [folder and f"{folder}/git/{name}"]
        if name == "config":
            files += [home and f"{home}/.gitconfig", self._environ.get("GIT_CONFIG_GLOBAL")]
        return [Path(file) for file in files if file]

    def _expanded(self, path: str) -> str:
        if path.startswith("~/"):
            return self._environ.get("HOME", "") + path[1:]
        return os.path.expanduser(path)  # noqa: PTH111 - which leaves an unknown user's name as it is


def top_of(folder: Path) -> Path:
    """Of the repository that it is in, if any."""
    return next((each for each in (folder, *folder.parents) if _git_folder(each)), folder)


def _git_folder(top: Path) -> Path | None:
    with contextlib.suppress(OSError, ValueError):
        folder = top / ".git"
        if folder.is_file():  # in a worktree or a submodule
            folder = top / _first_line(folder).removeprefix("gitdir: ")
        if (folder / "HEAD").is_file():
            return folder
    return None


def _first_line(file: Path) -> str:
    if not file.is_file():
        return ""
    with file.open("rb") as opened:
        return os.fsdecode(opened.readline(4096).rstrip(b"\r\n").replace(b"\0", b""))


def _is_true(value: str) -> bool:
    return value.lower() in ("true", "yes", "on", "1")


def _signature(files: Iterable[Path]) -> list[object]:
    found: list[object] = []
    for file in files:
        try:
            info = file.stat()
            found.append((info.st_ino, info.st_size, info.st_ctime_ns))
        except OSError:
            found.append(None)
    return found
