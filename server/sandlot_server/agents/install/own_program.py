"""What a program that the config names needs in order to start in a sandbox: its install, and its runtime."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import anyio

from sandlot_server.agents.install.installer import Program
from sandlot_server.agents.install.node import NodeTools
from sandlot_server.agents.install.steps import Progress

_SHEBANG = re.compile(rb"#!\s*(\S+)(?:[ \t]+(?:-\S+[ \t]+)*(\S+))?")


async def own_program(
    command: Sequence[str], path: str, node_tools: NodeTools, progress: Progress
) -> Program:
    """`command` starts with an absolute path, and `path` is the PATH on which the program would run."""
    mounts = await anyio.to_thread.run_sync(lambda: set(_needs(command, path)))
    script = Path(command[0])
    if not (packages := _packages_around(script.resolve())):
        return Program(command, sorted(mounts))
    # As under `npm run`, it finds the programs that were installed with it: pi-acp starts `pi`.
    folders = [path, str(packages / ".bin")]
    if _interpreter_of(script).rpartition("/")[2] == "node":
        oldest = await anyio.to_thread.run_sync(_oldest_node, script.resolve(), packages)
        node = await node_tools.node(oldest, progress)
        mounts.update(node.mounts)
        if shutil.which("node", path=path) != str(node.executable):
            folders.insert(0, str(node.executable.parent))
    return Program(command, sorted(mounts), {"PATH": os.pathsep.join(folders)})


def _needs(command: Sequence[str], path: str) -> Iterator[Path]:
    files = [Path(word) for word in command if word.startswith("/") and os.path.isfile(word)]  # noqa: PTH113
    if interpreter := shutil.which(_interpreter_of(Path(command[0])), path=path):
        files.append(Path(interpreter))
    for file in files:
        installs = [*filter(None, map(_packages_around, (file, file.resolve()))), *_virtual_environment(file)]
        yield from installs
        yield from (each for each in (file, file.resolve()) if not any(map(each.is_relative_to, installs)))


def _interpreter_of(script: Path) -> str:
    with suppress(OSError), script.open("rb") as file:
        if found := _SHEBANG.match(file.readline(1024)):
            return os.fsdecode(found[2] if found[1].endswith(b"/env") and found[2] else found[1])
    return ""


def _packages_around(file: Path) -> Path | None:
    """The outermost node_modules, since a package's dependencies may be beside it."""
    return next((folder for folder in reversed(file.parents) if folder.name == "node_modules"), None)


def _virtual_environment(file: Path) -> Iterator[Path]:
    """The one that the file is a program of, and the libraries of the Python that it was made from."""
    if (file.parent.parent / "pyvenv.cfg").is_file():
        yield file.parent.parent
        python = (file.parent / "python").resolve()
        yield from _links_from(file.parent / "python")
        yield from (python, *(python.parent.parent / "lib").glob("*python3*"))


def _links_from(link: Path) -> Iterator[Path]:
    """Each step on the way to the real file, for those that lie outside the environment."""
    for _ in range(8):
        if link.is_symlink():
            yield (link := link.parent / link.readlink())


def _oldest_node(script: Path, packages: Path) -> str:
    """By the `engines` of its package, and of the other programs that it may start."""
    versions = [[0]]
    for program in (script, *(each.resolve() for each in packages.glob(".bin/*"))):
        for folder in (each for each in program.parents if packages in each.parents):
            with suppress(OSError, ValueError, LookupError, TypeError):
                wanted = json.loads((folder / "package.json").read_bytes())["engines"]["node"]
                versions.append([int(part) for part in re.findall(r"\d+(?:\.\d+)*", wanted)[0].split(".")])
    return ".".join(map(str, max(versions)))
