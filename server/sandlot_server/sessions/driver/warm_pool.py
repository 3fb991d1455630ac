"""Sessions that are started ahead, as drafts, for a new session of the same settings to take over."""

from contextlib import suppress
from typing import NamedTuple

import anyio

from sandlot import v1 as pb
from sandlot_server.concurrency import Wakeup
from sandlot_server.config.merging import laid_over
from sandlot_server.errors import SandlotError
from sandlot_server.scoping import project_of
from sandlot_server.sessions.driver.driver import Driver
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.machine.session import UNKNOWN_TO_THE_AGENT


class Warm(NamedTuple):
    driver: Driver
    recipe: bytes  # stands for all that it was made from

    @property
    def key(self) -> tuple[str, str]:
        return project_of(self.driver.id), self.driver.state.session.profile

    @property
    def is_ready(self) -> bool:
        state = self.driver.state
        return bool(state.agent and state.agent.ready and not (state.agent.stopping or self.driver.closed))


class WarmPool:
    def __init__(self, services: Services) -> None:
        self.entries: list[Warm] = []
        self.asked: dict[tuple[str, str], float] = {}  # when each project last asked for each profile
        self.spent: list[str] = []  # drafts that are yet to be erased
        self.changed = Wakeup()
        self._services = services

    async def recipe(self, session: pb.Session) -> bytes:
        """Of a session that has its profile's settings and its secrets, and no sandbox yet."""
        services = self._services
        settings = laid_over(session, pb.Session(), ["id", "started_warm", *UNKNOWN_TO_THE_AGENT])
        found = b"".join(map(services.vault.fingerprint, (settings, services.directory.of(session.id))))
        return found + (await services.environments.edition(session) if session.environment else b"")

    async def take(self, session: pb.Session) -> Driver | None:
        """One with a running agent, if there is any. The caller must let it go."""
        profile = self._services.profiles.find(session.profile)
        if not (profile and profile.warm):
            return None
        self.asked[key := (project_of(session.id), profile.id)] = anyio.current_time()
        recipe = b""
        if any(each.key == key and each.is_ready for each in self.entries):
            with suppress(SandlotError):  # a cold start meets it again, and reports it
                recipe = await self.recipe(session)
        taken = next((each for each in self.entries if each.recipe == recipe and each.is_ready), None)
        self._services.telemetry.count_warm(profile.id, hit=bool(taken))
        self.changed.notify()
        if taken is None:
            return None
        self.entries.remove(taken)
        taken.driver.add_user(1)
        return taken.driver
