"""Finds what the programs on the server's PATH need in order to run, and no more of the user's files.

An agent may be able to write in a folder on PATH, such as its workspace's virtual environment. So a link
found there leads only to what is a program by its content, and to the parts of an install around that.
"""
# ruff: noqa: PTH112, PTH113 - these answer False for a path that may not be seen, where Path's raise

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from sandlot_server.sandboxes.landlock.rules import SYSTEM

_PROGRAM_FOLDERS = ("bin", "sbin", "shims", ".bin")
_PARTS = ("bin", "sbin", "lib", "lib64", "libexec", "include", "share", "pyvenv.cfg")
# An install that has one of these is a toolchain and nothing else: Go, a JDK, conda, Homebrew, Maven.
_WHOLE_IF = ("pkg/tool", "lib/modules", "conda-meta", "Cellar", "bin/m2.conf")
# Each looks for its installs under HOME, unless this variable says otherwise.
_MANAGERS = {
    "PYENV_ROOT": ".pyenv",
    "RBENV_ROOT": ".rbenv",
    "NODENV_ROOT": ".nodenv",
    "GOENV_ROOT": ".goenv",
    "RUSTUP_HOME": ".rustup",
    "NVM_DIR": ".nvm",
    "VOLTA_HOME": ".volta",
    "SDKMAN_DIR": ".sdkman",
    "ASDF_DATA_DIR": ".asdf",
    "MISE_DATA_DIR": ".local/share/mise",
}
_UV_PYTHONS = ".local/share/uv/python"  # a project's virtual environment links there
_CREDENTIALS = ("vars", ".npmrc", ".condarc", "etc/npmrc", "versions/*/etc/npmrc", "versions/*/*/etc/npmrc")
_CHOICES = (
    *("VIRTUAL_ENV", "CONDA_PREFIX", "JAVA_HOME", "GOROOT", "DOTNET_ROOT", "ASDF_DIR"),
    *("PYENV_VERSION", "RBENV_VERSION", "NODENV_VERSION", "GOENV_VERSION", "RUSTUP_TOOLCHAIN"),
)
VERSION_FILES = (".python-version", ".ruby-version", ".node-version", ".nvmrc", ".tool-versions")
_INTERPRETER = re.compile(rb"#!\s*(/[^\s\0]+)")


class Toolchains:
    def __init__(self, home: Path) -> None:
        self.paths: set[Path] = set()
        self.credentials: set[Path] = set()  # inside those
        self.env: dict[str, str] = {}
        self._home = home
        self._shared = {*home.parents, home, home / ".local", home / ".local/share", home / ".config"}
        self._seen: set[Path] = set()

    def add_environment(self, environ: Mapping[str, str]) -> None:
        home = self._home
        self.env |= {name: environ[name] for name in _CHOICES if name in environ}
        for variable, default in _MANAGERS.items():
            if (root := Path(environ.get(variable) or home / default)).is_absolute() and os.path.isdir(root):
                self.env[variable] = str(root)
                self._add_whole(root.resolve())
        self._add_whole(Path(environ.get("UV_PYTHON_INSTALL_DIR") or home / _UV_PYTHONS).resolve())
        user_base = Path(environ.get("PYTHONUSERBASE") or home / ".local")
        if packages := list(user_base.glob("lib/python*/site-packages")):  # of `pip install --user`
            self.env["PYTHONUSERBASE"] = str(user_base)
            self.paths.update(packages)
        self.paths.update(map(Path, filter(None, environ.get("SSL_CERT_DIR", "").split(os.pathsep))))
        for folder in environ.get("PATH", os.defpath).split(os.pathsep):
            if folder.startswith("/"):
                self._add_folder(Path(os.path.realpath(folder)))

    def add_programs(self, programs: Iterable[Path]) -> None:
        for program in programs:
            real = Path(os.path.realpath(program))
            if real in self._seen or _is_system(real) or not (start := _start_of_program(real)):
                continue
            self._seen.add(real)
            self.paths.add(real)
            if "node_modules" in real.parts:
                self.paths.add(Path(*real.parts[: real.parts.index("node_modules") + 1]))
            elif real.parent.name in _PROGRAM_FOLDERS:
                self._add_install(real.parent.parent)
            if (line := _INTERPRETER.match(start)) and (
                python := Path(os.fsdecode(line[1]))
            ) not in self._seen:
                self.add_programs([python])
                if os.path.isfile(python.parent.parent / "pyvenv.cfg"):
                    self._add_install(python.parent.parent.resolve())

    def _add_folder(self, folder: Path) -> None:
        if folder in self._seen or not os.access(folder, os.R_OK | os.X_OK) or not folder.is_dir():
            return
        self._seen.add(folder)
        if _is_system(folder):  # its links may still lead elsewhere, such as to /opt
            self.add_programs(Path(entry) for entry in os.scandir(folder) if _leads_out(entry))
            return
        if folder.name in _PROGRAM_FOLDERS and folder not in self._shared:
            self.paths.add(folder)
            self._add_install(folder.parent)
        self.add_programs(folder.iterdir())

    def _add_install(self, prefix: Path) -> None:
        if prefix in self._shared or prefix / "pyvenv.cfg" in self._seen:
            return
        self._seen.add(settings := prefix / "pyvenv.cfg")
        if os.path.isfile(settings) and os.access(settings, os.R_OK):
            if base := re.search(r"^home *= *(/.*)$", settings.read_text(errors="replace"), re.M):
                self.add_programs(Path(base[1]).glob("python*"))
        elif any(
            os.path.realpath(mark := prefix / name) == str(mark) and mark.exists() for name in _WHOLE_IF
        ):
            self._add_whole(prefix)
        self.paths.update(prefix / name for name in _PARTS if not (prefix / name).is_symlink())

    def _add_whole(self, root: Path) -> None:
        if root not in self._shared:
            self.paths.add(root)
            self.credentials.update(file for pattern in _CREDENTIALS for file in root.glob(pattern))

    def outermost(self) -> list[Path]:
        return [path for path in self.paths if self.paths.isdisjoint(path.parents)]


def _is_system(path: Path) -> bool:
    return any(f"{path}/".startswith(f"{folder}/") for folder in SYSTEM)


def _leads_out(entry: os.DirEntry[str]) -> bool:
    target = os.readlink(entry) if entry.is_symlink() else ""  # noqa: PTH115 - there are thousands
    return "/" in target and not target.startswith(("/usr/", "../lib", "../share", "/etc/alternatives/"))


def _start_of_program(file: Path) -> bytes:
    """Empty if it is no program."""
    if not (os.path.isfile(file) and os.access(file, os.R_OK | os.X_OK)):
        return b""
    with file.open("rb") as opened:
        start = opened.read(256)
    return start if start.startswith((b"#!", b"\x7fELF")) else b""
