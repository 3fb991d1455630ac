"""Gathers a repository's instruction files, and the files that they import, into one text."""

import posixpath
import re
from collections.abc import Callable, Iterator, Sequence

from sandlot_server.agents.contract import RepositoryUse
from sandlot_server.errors import SandlotError
from sandlot_server.repository.tree import Outside, Tree

MAX_BYTES = 256 << 10
# Those of subfolders may never be needed, so past this the model is only told where they are.
_MAX_NESTED_BYTES = 32 << 10
_MAX_IMPORT_DEPTH = 5
_MAX_IMPORTS = 1000  # of one file

OUTSIDE = "leads out of the repository"
DENIED = "is kept from the agent by a permission rule"

_INTRODUCTION = "Follow these instructions from the repository. Where they differ, the nearest file's hold."
_FENCE = re.compile(r"\s*(?:```|~~~)")
_IMPORT = re.compile(r"(?<!\S)@((?:\\ |[^\s`])+)")


class Instructions:
    def __init__(self, tree: Tree, use: RepositoryUse, denied: Callable[[Sequence[str]], set[str]]) -> None:
        self.refused: dict[str, str] = {}  # why, by the file's name
        self.warnings: list[str] = []
        self._tree = tree
        self._use = use
        self._denied = denied
        self._sections: list[str] = []
        self._seen: set[str] = set()
        self._room = MAX_BYTES

    @property
    def text(self) -> str:
        return "\n\n".join([_INTRODUCTION, *self._sections]) if self._sections else ""

    def gather(self, folders: Sequence[str], subfolders: Sequence[str]) -> None:
        for folder in folders:
            self._add_folder(folder, nested=False)
        self._room = min(self._room, _MAX_NESTED_BYTES)
        for folder in subfolders:
            self._add_folder(folder, nested=True)

    def _add_folder(self, folder: str, nested: bool) -> None:
        present = self._tree.entries(folder)
        scope = folder if nested else ""
        for name in self._use.instructions:
            if name.partition("/")[0] in present and self._add(posixpath.join(folder, name), scope):
                break
        for name in self._use.more_instructions:
            if name.partition("/")[0] in present:
                files, outside = self._tree.files_at(start := posixpath.join(folder, name))
                for path in (*files, *outside):
                    if path == start or path.endswith((".md", ".mdc")):
                        self._add(path, scope)

    def _add(self, path: str, scope: str, depth: int = 0, name: str = "") -> bool:
        """Whether the file is there, and may be read."""
        shown = self._tree.shown(path)
        try:
            real, kind = self._tree.resolve(path)
        except Outside:
            self.refused[name or shown] = OUTSIDE
            return False
        if kind != "file":
            return False
        if self._denied([path]):
            self.refused[name or shown] = DENIED
            return False
        if real in self._seen:
            return True
        self._seen.add(real)
        try:
            data = self._tree.read(real, MAX_BYTES + 1)
        except (OSError, SandlotError) as error:
            self.warnings.append(f"{shown} is left out of the agent's instructions: {error}")
            return False
        self._write(shown, scope, data)
        if self._use.imports and depth < _MAX_IMPORT_DEPTH:
            for _, target in zip(range(_MAX_IMPORTS), _imports(as_text(data)), strict=False):
                name = f"@{target[:200]} in {shown}"
                if target.startswith("~/"):
                    self.refused[name] = OUTSIDE
                else:
                    self._add(posixpath.join(posixpath.dirname(real), target), scope, depth + 1, name)
        return True

    def _write(self, shown: str, scope: str, data: bytes) -> None:
        heading = f"# {shown}" + (f" (only for files in {self._tree.shown(scope)}/)" if scope else "")
        if len(data) <= self._room:
            self._room -= len(data)
            self._sections.append(f"{heading}\n\n{as_text(data)}")
        elif scope:
            self._sections.append(f"{heading}\n\nRead this file before you work there.")
        else:
            start, self._room = as_text(data[: self._room]), 0
            self._sections.append(f"{heading}\n\n{start}\n\n(Cut here. Read the rest in the file.)")
            self.warnings.append(
                f"{shown} is cut short: the agent gets {MAX_BYTES >> 10} KiB of the repository's "
                "instructions, and is told to read the rest. Shorten them."
            )


def as_text(data: bytes) -> str:
    return data.decode("utf-8-sig", "replace").replace("\r\n", "\n").strip()


def _imports(text: str) -> Iterator[str]:
    """The paths after an `@`, outside of code."""
    in_block = False
    for line in text.splitlines():
        if _FENCE.match(line):
            in_block = not in_block
        elif not in_block:
            for written in _IMPORT.findall(" ".join(line.split("`")[::2])):
                if path := written.replace("\\ ", " ").partition("#")[0].rstrip(".,;:!?)"):
                    yield path
