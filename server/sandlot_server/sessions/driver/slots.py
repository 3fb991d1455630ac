"""Keeps the server, and each project, within its `max_live_agents`."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import anyio

from sandlot import v1 as pb
from sandlot_server.errors import ResourceExhausted, SandlotError
from sandlot_server.projects.directory import Directory
from sandlot_server.scoping import project_of
from sandlot_server.sessions.driver.live_session import LiveSession
from sandlot_server.sessions.machine import inputs
from sandlot_server.store.contract import Leases

_ASK_AGAIN_SECONDS = 0.5


class Slots:
    def __init__(self, limit: int, directory: Directory, leases: Leases | None) -> None:
        self._limit, self._directory, self._leases = limit, directory, leases
        self._holders: dict[LiveSession, str] = {}  # each with its project
        self._waiting: dict[LiveSession, str] = {}  # in the order in which they came
        self._shares: dict[str, int] = {}  # among replicas: how much of a project's limit this one has
        self._changed = anyio.Event()

    async def require_free(self, session_id: str, live: LiveSession | None = None) -> None:
        """New work is refused. Work that was accepted before, as by an earlier server, waits instead."""
        if live in self._holders or live in self._waiting:
            return
        project = project_of(session_id)
        working = [its for live, its in self._holders.items() if not live.is_warm]  # a warm one gives way
        if (limit := self._limit_of(project)) != math.inf:
            elsewhere = (await self._leases.agents_elsewhere(project))[0] if self._leases else 0
            if elsewhere + [*working, *self._waiting.values()].count(project) >= limit:
                raise _full(limit, "the project's max_live_agents")
        if len(working) >= self._limit:
            raise _full(self._limit, "limits.max_live_agents")

    def has_spare(self, project: str) -> bool:
        """For a warm agent. Under a limit that replicas share, it could not give way in time."""
        limit = self._limit_of(project)
        if self._waiting or len(self._holders) >= self._limit or (self._leases and limit != math.inf):
            return False
        return list(self._holders.values()).count(project) < limit

    def take(self, live: LiveSession) -> None:
        self._waiting[live] = project_of(live.id)
        self._changed.set()
        self.share_out()

    def release(self, live: LiveSession) -> None:
        self._holders.pop(live, None)
        self._waiting.pop(live, None)
        self._changed.set()
        self.share_out()

    def share_out(self) -> None:
        """One whose project is full is passed over. An idle agent gives way to a turn that waits."""
        while self._waiting and len(self._holders) < self._limit and (live := next(self._admissible(), None)):
            self._holders[live] = self._waiting.pop(live)
            live.submit(inputs.SlotTaken())
        if self._waiting:
            admissible = list(self._admissible())
            self._make_room(len(admissible), None)
            full = Counter(project for live, project in self._waiting.items() if live not in admissible)
            for project, count in (
                () if self._leases else full.items()
            ):  # or else once the others have answered
                self._make_room(count, project)

    async def share_with_replicas(self) -> None:
        """Takes as much of each project's limit as is needed here, and gives the rest back."""
        while self._leases:
            self._changed, is_settled = anyio.Event(), False
            with suppress(SandlotError):
                for project in {*self._shares, *self._holders.values(), *self._waiting.values()}:
                    await self._reserve(self._leases, project)
                is_settled = not self._shares
            self.share_out()
            with anyio.move_on_after(math.inf if is_settled else _ASK_AGAIN_SECONDS):
                await self._changed.wait()

    def limits_changed(self) -> None:
        self._changed.set()
        self.share_out()

    async def _reserve(self, leases: Leases, project: str) -> None:
        limit, share = self._limit_of(project), self._shares.get(project, 0)
        running = 0 if limit == math.inf else list(self._holders.values()).count(project)
        wanted = 0 if limit == math.inf else running + list(self._waiting.values()).count(project)
        if wanted != share or (project in self._shares and not wanted):
            self._shares[project] = kept = min(share, wanted)  # what may be used until the answer is in
            self._shares[project] = await leases.reserve_agents(
                project, max(running, kept), wanted, int(min(limit, 1 << 30))
            )
            if not wanted:
                del self._shares[project]
        if running:
            elsewhere, waiting_there = await leases.agents_elsewhere(project)
            self._make_room(int(min(elsewhere + waiting_there + wanted - limit, running)), project)

    def _admissible(self) -> Iterator[LiveSession]:
        running = Counter(self._holders.values())
        for live, project in list(self._waiting.items()):
            limit = self._limit_of(project)
            if running[project] < (
                min(limit, self._shares.get(project, 0)) if self._leases and limit != math.inf else limit
            ):
                yield live

    def _make_room(self, count: int, project: str | None) -> None:
        holders = [live for live, its in self._holders.items() if project in (None, its)]
        for live in sorted(holders, key=lambda live: not live.is_warm):
            if sum(each.state.suspending for each in holders) >= count:
                return
            if live.is_warm or (live.state.session.state == pb.Session.IDLE and not live.items.origins()):
                live.submit(inputs.Suspend())

    def _limit_of(self, project: str) -> float:
        found = self._directory.projects.get(project)
        return (found and found.max_live_agents) or math.inf


def _full(limit: float, setting: str) -> ResourceExhausted:
    return ResourceExhausted(
        "TOO_MANY_AGENTS", f"{limit} agents are running ({setting}). Suspend one, or try later."
    )
