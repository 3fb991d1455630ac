"""Keeps the server within `max_live_agents`."""

from sandlot import v1 as pb
from sandlot_server.errors import ResourceExhausted
from sandlot_server.sessions.driver.live_session import LiveSession
from sandlot_server.sessions.machine import inputs


class Slots:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._holders: dict[LiveSession, None] = {}
        self._waiting: dict[LiveSession, None] = {}  # in the order in which they came

    def require_free(self, live: LiveSession | None = None) -> None:
        """New work is refused. Work that was accepted before, as by an earlier server, waits instead."""
        if len(self._holders) >= self._limit and live not in self._holders and live not in self._waiting:
            raise ResourceExhausted(
                "TOO_MANY_AGENTS",
                f"{self._limit} agents are running (limits.max_live_agents). Suspend one, or try later.",
            )

    def take(self, live: LiveSession) -> None:
        self._waiting[live] = None
        self.share_out()

    def release(self, live: LiveSession) -> None:
        self._holders.pop(live, None)
        self._waiting.pop(live, None)
        self.share_out()

    def share_out(self) -> None:
        """An idle agent gives way to a turn that waits."""
        while self._waiting and len(self._holders) < self._limit:
            live = next(iter(self._waiting))
            self._holders[live] = self._waiting.pop(live)
            live.submit(inputs.SlotTaken())
        for live in list(self._holders) if self._waiting else ():
            if sum(each.state.suspending for each in self._holders) >= len(self._waiting):
                return
            if live.state.session.state == pb.Session.IDLE and not live.items.origins():
                live.submit(inputs.Suspend())
