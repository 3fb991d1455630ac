"""Puts the session core together, and takes it apart in order."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from sandlot_server.app.retention import enforce_forever
from sandlot_server.config import Retention
from sandlot_server.errors import Elsewhere, SandlotError
from sandlot_server.rpc.core import Core
from sandlot_server.sessions.commands import warming
from sandlot_server.sessions.commands.delegation import Delegation
from sandlot_server.sessions.driver.registry import Registry
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.reading.watching import Watchers

logger = logging.getLogger(__name__)


@asynccontextmanager
async def open_core(services: Services, retention: Retention) -> AsyncIterator[Core]:
    async with anyio.create_task_group() as tasks:
        core = Core(
            services, Registry(services, tasks, Delegation), Watchers(services.store, services.limits)
        )
        try:
            await _destroy_ownerless_sandboxes(services)
            tasks.start_soon(core.registry.slots.share_with_replicas)
            await core.registry.recover_all()
            tasks.start_soon(enforce_forever, core.registry, retention)
            tasks.start_soon(core.registry.wake_forever)
            for profile in services.profiles.all():
                if profile.warm:
                    tasks.start_soon(warming.keep_warm, core.registry, profile)
            yield core
        finally:
            await core.stop()
            tasks.cancel_scope.cancel()


async def _destroy_ownerless_sandboxes(services: Services) -> None:
    """A crash can come between making a session's sandbox and storing the session."""
    after = ""
    while page := await services.workspaces.list(after, 1000):
        after = page[-1].id
        owners = {sandbox.owner_session_id for sandbox in page} - {""}
        gone = owners - await services.store.existing_sessions(owners)
        for sandbox in page:
            if sandbox.owner_session_id in gone:
                try:
                    await services.workspaces.destroy(sandbox.id)
                except Elsewhere:  # another replica is just making that session
                    pass
                except (SandlotError, OSError) as error:  # the next start tries again
                    logger.warning(
                        "a sandbox could not be removed",
                        extra={"sandbox_id": sandbox.id, "error": str(error)},
                    )
