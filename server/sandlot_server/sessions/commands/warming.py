"""Keeps the warm pool full, and fresh."""

import copy
import logging
import math
from contextlib import suppress

import anyio

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition, SandlotError
from sandlot_server.scoping import DEFAULT, scoped
from sandlot_server.sessions.commands.lifecycle import delete_session, fill_in, start_cold
from sandlot_server.sessions.driver.registry import Registry
from sandlot_server.sessions.driver.warm_pool import Warm
from sandlot_server.sessions.log.ids import new_id
from sandlot_server.sessions.machine import notes
from sandlot_server.settings import validation
from sandlot_server.store.contract import DRAFT_PREFIX

_LOOK_SECONDS = 5  # for agents that have ended, and for room that has come free
_FRESH_SECONDS = 60  # each look at an environment is a call to its git host
_YIELD_SECONDS = 0.5  # a start would slow the first turn of the session that has just taken one
_PROJECT_SECONDS = 3600  # for how long a project that has used a profile has agents kept for it
_LONGEST_PAUSE_SECONDS = 300

logger = logging.getLogger(__name__)


async def keep_warm(registry: Registry, profile: pb.Profile) -> None:
    pool, checked = registry.warm, -math.inf
    pauses: dict[str, tuple[float, float]] = {}  # by project, after a failure: how long, and until when
    while not (registry.draining or registry.stopping):
        now = anyio.current_time()
        asked = {project: at for (project, its), at in pool.asked.items() if its == profile.id}
        projects = {DEFAULT, *(project for project, at in asked.items() if now < at + _PROJECT_SECONDS)}
        checks = now > checked + _FRESH_SECONDS or max(asked.values(), default=-math.inf) > checked
        checked = now if checks else checked
        with suppress(SandlotError):  # the store may be away for a while
            await _drop_useless(registry, profile, projects, checks)
        for project in projects:
            pause, until = pauses.get(project, (_LOOK_SECONDS / 2, 0))
            try:
                if now >= until:
                    await _fill(registry, profile, project)
                    pauses.pop(project, None)
            except SandlotError as error:
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
                pauses[project] = pause, anyio.current_time() + pause
                about = {"profile": profile.id, "project": project, "error": error.message}
                logger.warning("a warm agent could not be started", extra=about)
        if max(pool.asked.values(), default=-math.inf) < now:
            await pool.changed.wait(anyio.current_time() + _LOOK_SECONDS)
        await anyio.sleep(_YIELD_SECONDS)


async def _fill(registry: Registry, profile: pb.Profile, project: str) -> None:
    """One at a time, so that the starts leave room for real work."""
    services, pool = registry.services, registry.warm
    while sum(each.key == (project, profile.id) for each in pool.entries) < profile.warm:
        if not registry.slots.has_spare(project):
            return
        asked = await _settings(registry, profile, project)
        session, secrets = copy.copy(asked), dict(asked.secrets)
        session.ClearField("secrets")
        await validation.check_session(services, session, secrets)
        await services.store.check_room()
        if session.environment:
            await services.environments.build_if_missing(asked)  # first, since the recipe names the build
        recipe = await pool.recipe(asked)
        driver = await start_cold(registry, session, secrets, notes.SessionNote(b""))
        try:
            await driver.until(lambda: session.state != pb.Session.STARTING)  # noqa: B023
            if session.HasField("error"):
                raise FailedPrecondition("AGENT_FAILED", session.error.message)
        except SandlotError:
            await delete_session(registry, driver.id)
            raise
        pool.entries.append(Warm(driver, recipe))


async def _drop_useless(registry: Registry, profile: pb.Profile, projects: set[str], checks: bool) -> None:
    """Those that have ended or are not wanted; with `checks`, also those that are stale."""
    pool = registry.warm
    while pool.spent:
        await registry.services.store.delete_session(pool.spent.pop())
    recipes = {}
    for project in {each.key[0] for each in pool.entries if each.key[1] == profile.id} if checks else ():
        recipes[project] = b""
        with suppress(SandlotError):  # the project may no longer use the profile
            recipes[project] = await pool.recipe(await _settings(registry, profile, project))
    for warm in [each for each in pool.entries if each.key[1] == profile.id]:
        project = warm.key[0]
        is_useful = warm.is_ready and project in projects and recipes.get(project, warm.recipe) == warm.recipe
        if not is_useful and warm in pool.entries:
            pool.entries.remove(warm)
            await delete_session(registry, warm.driver.id)


async def drop_all(registry: Registry) -> None:
    """At the server's stop, so that no rented sandbox is left behind."""
    for warm in list(registry.warm.entries):
        registry.warm.entries.remove(warm)
        with suppress(SandlotError):
            await delete_session(registry, warm.driver.id)


async def _settings(registry: Registry, profile: pb.Profile, project: str) -> pb.Session:
    session = pb.Session(
        id=DRAFT_PREFIX + scoped(project, new_id("warm")), profile=profile.id, started_warm=True
    )
    await fill_in(registry.services, session)
    return session
