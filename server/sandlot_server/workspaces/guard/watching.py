"""When a sandbox is watched: during a turn or a command, and while a process that one left is running.

At other times a change is the user's own, and becomes part of the next baseline.
"""

import contextlib
import logging
import pickle
import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from sandlot import v1 as pb
from sandlot_server.sandboxes.contract import Sandbox, Site
from sandlot_server.sandboxes.local.git_search import Search
from sandlot_server.sandboxes.local.sandbox import LocalSandbox
from sandlot_server.workspaces.guard import baseline as baselines
from sandlot_server.workspaces.guard import trees
from sandlot_server.workspaces.guard.baseline import Baseline

log = logging.getLogger(__name__)

Notify = Callable[[pb.Notice], None]

_POLL_SECONDS = 1
_SAVED = "baseline"  # in the sandbox's folder, for the server that follows one that was killed
_MAX_NAMED = 20


@dataclass
class _Watch:
    sandbox_id: str
    sandbox: Sandbox | None = None
    baseline: Baseline | None = None
    holders: dict[Hashable, Notify] = field(default_factory=dict)
    untold: list[pb.Notice] = field(default_factory=list)
    search: Search = field(default_factory=Search)
    lock: anyio.Lock = field(default_factory=anyio.Lock)


class Guard:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._watches: dict[str, _Watch] = {}
        self._files = threading.Lock()  # sandboxes may share a repository
        self._begun = anyio.Event()

    async def begin(self, record: pb.Sandbox, sandbox: Sandbox, holder: Hashable, notify: Notify) -> None:
        watch = self._watches.setdefault(record.id, _Watch(record.id))
        async with watch.lock:
            if watch.baseline is None:
                await anyio.to_thread.run_sync(self._take, watch, Path(record.workspace))
            watch.sandbox, watch.holders[holder] = sandbox, notify
        self._begun.set()
        while watch.untold:
            notify(watch.untold.pop(0))

    async def end(self, sandbox_id: str, holder: Hashable) -> None:
        """Harmless if that holder never began."""
        if (watch := self._watches.get(sandbox_id)) and holder in watch.holders:
            with anyio.CancelScope(shield=True):
                async with watch.lock:
                    try:
                        await self._check(watch, last=len(watch.holders) == 1 and not _has_strays(watch))
                    finally:
                        watch.holders.pop(holder, None)

    async def stopped(self, sandbox_id: str) -> None:
        """Its processes are gone, perhaps with an earlier server."""
        saved = self._site.folder(sandbox_id) / _SAVED
        if sandbox_id not in self._watches and not saved.exists():
            return
        watch = self._watches.setdefault(sandbox_id, _Watch(sandbox_id))
        async with watch.lock:
            if watch.baseline is None:
                with contextlib.suppress(Exception):  # none, or one that a power cut left unfinished
                    watch.baseline = pickle.loads(saved.read_bytes())
            await self._check(watch, last=True)
            watch.holders.clear()
        if not watch.untold:
            self.forget(sandbox_id)

    def forget(self, sandbox_id: str) -> None:
        self._watches.pop(sandbox_id, None)

    async def poll_forever(self) -> None:
        """The user's editor runs git all the time, so a change must not wait for the end of the turn."""
        while True:
            await self._begun.wait()
            self._begun = anyio.Event()
            while any(watch.baseline for watch in self._watches.values()):
                await anyio.sleep(_POLL_SECONDS)
                for watch in [watch for watch in self._watches.values() if not watch.lock.locked()]:
                    async with watch.lock:
                        is_over = watch.baseline is not None and not (watch.holders or _has_strays(watch))
                        await self._check(watch, last=is_over, search=is_over)

    async def _check(self, watch: _Watch, *, last: bool, search: bool = True) -> None:
        if not (baseline := watch.baseline):
            return
        try:
            messages = await anyio.to_thread.run_sync(self._put_back, watch, baseline, search)
        except Exception:
            log.exception("could not check a workspace", extra={"sandbox_id": watch.sandbox_id})
            messages = ["Git's hooks and config could not be checked. Look at them before you run git."]
        if last:
            watch.baseline = None
            (self._site.folder(watch.sandbox_id) / _SAVED).unlink(missing_ok=True)
        for message in messages:
            notice = pb.Notice(kind=pb.Notice.WARNING, message=message.encode(errors="replace").decode())
            for notify in watch.holders.values():
                notify(notice)
            if not watch.holders and notice not in watch.untold:
                log.warning(notice.message, extra={"sandbox_id": watch.sandbox_id})
                watch.untold.append(notice)

    def _others(self, baseline: Baseline) -> list[Baseline]:
        watches = list(self._watches.values())
        return [other for watch in watches if (other := watch.baseline) and other is not baseline]

    def _take(self, watch: _Watch, workspace: Path) -> None:
        baseline = baselines.take(self._site, workspace, watch.search)
        with self._files:
            for other in self._others(baseline):  # what is there now may be that sandbox's doing
                baseline.trees |= {path: tree for path, tree in other.trees.items() if path in baseline.trees}
            saved = self._site.folder(watch.sandbox_id) / _SAVED
            saved.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(OSError):  # a full disk is reported where it matters
                saved.write_bytes(pickle.dumps(baseline))
            watch.baseline = baseline

    def _put_back(self, watch: _Watch, baseline: Baseline, search: bool) -> list[str]:
        found = baselines.search_in(self._site, baseline, watch.search) if search else None
        with self._files:
            if found:
                baselines.add_new(baseline, found)
            undone = dict(baselines.put_back(self._site, baseline, pointers=search))
            for other in self._others(baseline):
                other.trees |= {path: baseline.trees[path] for path in undone if path in other.trees}
        messages = []
        if undone:
            messages.append(
                f"Put back {_listed(baseline, undone)}: what is there would run outside the sandbox. If you "
                f"want the change, make it yourself between turns. Copies are in {baseline.kept}."
            )
        if search and not (isinstance(watch.sandbox, LocalSandbox) and watch.sandbox.stops_setuid):
            files = (
                file for root in baseline.searched for file in trees.clear_setuid(root, baseline.time_ns)
            )
            if cleared := dict.fromkeys(files, ""):
                messages.append(f"Took the setuid and setgid bits from {_listed(baseline, cleared)}.")
        return messages


def _has_strays(watch: _Watch) -> bool:
    return isinstance(watch.sandbox, LocalSandbox) and watch.sandbox.has_strays()


def _listed(baseline: Baseline, notes: dict[Path, str]) -> str:
    named = [
        str(path).removeprefix(f"{baseline.workspace}/") + (f" ({note[:300]})" if note else "")
        for path, note in notes.items()
    ]
    more = len(named) - _MAX_NAMED
    return ", ".join(named[:_MAX_NAMED]) + (f" and {more} more" if more > 0 else "")
