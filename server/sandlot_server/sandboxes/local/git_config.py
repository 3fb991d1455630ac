"""Reads and writes git's config files. `git config` does the parsing, and runs nothing that they name."""

import functools
import os
import shutil
import stat
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path

Entry = tuple[str, str]

MAX_FILE_BYTES = 16 << 20
_SECONDS = 10
_FINDS_THE_USERS = (
    "HOME",
    "XDG_CONFIG_HOME",
    "GIT_CONFIG_GLOBAL",
    "GIT_CONFIG_SYSTEM",
    "GIT_CONFIG_NOSYSTEM",
)
# All that a sandbox gets of the user's settings. None names a program or holds a credential.
_SHARED = (
    *(f"{role}.{key}" for role in ("user", "author", "committer") for key in ("name", "email")),
    *("init.defaultbranch", "core.autocrlf", "safe.directory"),
)


def read(file: Path) -> bytes:
    """Empty unless it is a regular file: an agent may have left a pipe in its place."""
    try:
        with os.fdopen(os.open(file, os.O_RDONLY | os.O_NONBLOCK), "rb") as opened:
            return opened.read(MAX_FILE_BYTES) if stat.S_ISREG(os.fstat(opened.fileno()).st_mode) else b""
    except OSError:
        return b""


def parse(text: bytes, environ: Mapping[str, str]) -> tuple[Entry, ...] | None:
    """Without following includes. None if it is malformed, or the server has no git."""
    return _parse(text, environ.get("PATH", os.defpath)) if text else ()


@functools.lru_cache(64)
def _parse(text: bytes, search_path: str) -> tuple[Entry, ...] | None:
    fields = _list(["--file", "-", "--no-includes"], {"PATH": search_path}, Path("/"), text)
    return None if fields is None else tuple(map(_entry, fields))


def of_the_user(environ: Mapping[str, str], workspace: Path) -> list[Entry]:
    """The system's and the user's settings, as they apply in that folder."""
    env = {name: environ[name] for name in ("PATH", *_FINDS_THE_USERS) if name in environ}
    fields = _list(["--show-scope"], env, workspace) or []
    pairs = zip(fields[::2], fields[1::2], strict=True)
    return [_entry(field) for scope, field in pairs if scope in ("system", "global")]


def share_identity(environ: Mapping[str, str], workspace: Path, home: Path) -> None:
    """Gives a private HOME the user's name, e-mail and ignore rules. A repository's own still come first."""
    settings = of_the_user(environ, workspace)
    entries = [("user.email", environ["EMAIL"])] if environ.get("EMAIL") else []
    entries += [(key, value) for key, value in settings if key in _SHARED]
    for key in _SHARED:
        if value := environ.get(f"GIT_{key.replace('.', '_').upper()}"):
            entries.append((key, value))
    if user_home := environ.get("HOME"):
        default = Path(environ.get("XDG_CONFIG_HOME") or f"{user_home}/.config", "git/ignore")
        named = dict(settings).get("core.excludesfile", "")
        file = Path(user_home, named[2:]) if named.startswith("~/") else Path(named or default)
        if file.is_absolute() and (rules := read(file)):
            _create(home / ".gitignore_global", rules)
            entries.append(("core.excludesfile", "~/.gitignore_global"))
    if entries:
        _create(home / ".gitconfig", render(entries))


def render(entries: Iterable[Entry]) -> bytes:
    def quoted(text: str) -> str:
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

    lines = []
    for key, value in entries:
        section, _, rest = key.partition(".")
        subsection, dot, name = rest.rpartition(".")
        lines.append(f"[{section}{f' {quoted(subsection)}' if dot else ''}]\n\t{name} = {quoted(value)}\n")
    return os.fsencode("".join(lines))


def _create(file: Path, data: bytes) -> None:
    try:
        with file.open("xb") as opened:  # which follows no link
            opened.write(data)
    except FileExistsError:
        return


def _entry(field: str) -> Entry:
    key, has_value, value = field.partition("\n")
    return key, value if has_value else "true"


def _list(options: list[str], env: Mapping[str, str], cwd: Path, text: bytes = b"") -> list[str] | None:
    if not (git := shutil.which("git", path=env.get("PATH", os.defpath))):
        return None
    try:
        argv = [git, "config", "--list", "--null", *options]
        done = subprocess.run(
            argv, input=text, capture_output=True, cwd=cwd, env=env, timeout=_SECONDS, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return None
    return os.fsdecode(done.stdout).split("\0")[:-1]
