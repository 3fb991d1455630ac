"""Finds the processes that a command left running."""

import contextlib
import os
import time
from pathlib import Path

MARK_VARIABLE = "SANDBOX_PROCESS_TREE"
_KILL_SECONDS = 10


def any_below(keeper: int, wrappers: int) -> bool:
    """Whether the command has an orphan, or a job in a session of its own, like an agent's commands."""
    command = keeper
    for _ in range(wrappers + 1):
        if len(children := _children(command)) != 1:
            return bool(children)
        [command] = children
    pending = _children(command)
    while pending:
        with contextlib.suppress(OSError):
            if os.getsid(process := pending.pop()) != os.getsid(command):
                return True
            pending += _children(process)
    return False


def _children(pid: int) -> list[int]:
    found: list[int] = []
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):
                found += map(int, (thread / "children").read_text().split())
    return found


def kill_marked(prefix: str) -> None:
    """Kills each process that inherited this random mark, and its descendants. Blocks until they are gone.

    It is for those that no keeper holds: on macOS, and after a keeper was itself killed.
    """
    import psutil

    deadline = time.monotonic() + _KILL_SECONDS
    doomed: set[psutil.Process] = set()
    while time.monotonic() < deadline:
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                if process.environ().get(MARK_VARIABLE, "").startswith(prefix):
                    doomed.update([process, *process.children(recursive=True)])
        alive = set()
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE:
                    process.kill()  # psutil refuses if the id now belongs to another process
                    alive.add(process)
        if not (doomed := alive):
            return
        time.sleep(0.01)
