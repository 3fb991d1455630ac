"""`sandlot cp`."""

import os
import posixpath
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated

from click import BadParameter

import sandlot
from sandlot import v1 as pb
from sandlot_server.cli.isolation import find_sandbox
from sandlot_server.cli.options import Server
from sandlot_server.cli.parsing import Argument, Option

_REMOTE = re.compile(r"([A-Za-z0-9_-]+):(.*)", re.DOTALL)


def copy(
    *,
    source: Annotated[str, Argument(metavar="SOURCE", help="A path here, - for stdin, or SANDBOX:PATH.")],
    target: Annotated[str, Argument(metavar="TARGET", help="SANDBOX:PATH, a path here, or - for stdout.")],
    quiet: Annotated[bool, Option("--quiet", "-q", help="Show no progress.")] = False,
    server: Server,
) -> None:
    """Copy a file or a folder to or from a sandbox, or a session's.

    As with cp, a TARGET that is a folder gets it under its own name, and FOLDER/. stands for what it holds.
    """
    inside_source, inside_target = _REMOTE.fullmatch(source), _REMOTE.fullmatch(target)
    remote = inside_source or inside_target
    if not remote or (inside_source and inside_target):
        raise BadParameter(
            "write one side, and only one, as SANDBOX:PATH. A local name with `:` needs ./ first."
        )
    with server.connect() as client, _progress(shown=sys.stderr.isatty() and not quiet) as on_progress:
        sandbox, path = find_sandbox(client, remote[1]), remote[2]
        if inside_source and target == "-":
            sandbox.download(path, sys.stdout.buffer, on_progress=on_progress)
        elif inside_source:
            into = Path(target).is_dir() or target.endswith(os.sep)
            sandbox.download(path, Path(target, _name(path) if into else ""), on_progress=on_progress)
        elif source == "-":
            sandbox.upload(sys.stdin.buffer, path, on_progress=on_progress)
        else:
            path = posixpath.join(path, _name(source)) if _is_folder(sandbox, path) else path
            sandbox.upload(source, path, on_progress=on_progress)


def _name(path: str) -> str:
    name = posixpath.basename(path.rstrip("/"))
    return "" if name in (".", "..") else name


def _is_folder(sandbox: sandlot.Sandbox, path: str) -> bool:
    with suppress(sandlot.NotFound):
        return path.endswith("/") or sandbox.stat(path).kind == pb.File.DIRECTORY
    return False


@contextmanager
def _progress(*, shown: bool) -> Iterator[Callable[[int, int | None], None] | None]:
    if not shown:
        yield None
        return
    from rich import console, progress

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    with progress.Progress(*columns, console=console.Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("", total=None, visible=False)
        yield lambda done, total: bar.update(task, completed=done, total=total, visible=True)
