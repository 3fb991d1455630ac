"""Finds processes that no keeper holds: on macOS, and after a keeper was itself killed."""

import contextlib
import time

MARK_VARIABLE = "SANDBOX_PROCESS_TREE"
_KILL_SECONDS = 10


def kill_marked(prefix: str) -> None:
    """Kills each process that inherited this random mark, and its descendants. Blocks until they are gone."""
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
