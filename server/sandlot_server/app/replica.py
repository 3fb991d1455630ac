"""A server as one replica of several: it takes over from the dead, stops when deposed, and drains."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio

from sandlot_server.concurrency import in_background
from sandlot_server.config.schema import ReplicasConfig
from sandlot_server.errors import SandlotError, first_cause
from sandlot_server.sessions.driver.registry import Registry
from sandlot_server.workspaces.shared import SharedWorkspaces

_SWEEPS_PER_LEASE = 5
_SWEEPS_PER_TIDYING = 15
_DRAIN_POLL_SECONDS = 0.2

logger = logging.getLogger(__name__)


class Replica:
    def __init__(self, registry: Registry, workspaces: SharedWorkspaces, config: ReplicasConfig) -> None:
        self.registry = registry
        self.workspaces = workspaces
        self._leases = workspaces.leases
        self._config = config
        self._address = ""
        self._set_ready: Callable[[bool], Awaitable[None]] | None = None

    async def begin(self, address: str, set_ready: Callable[[bool], Awaitable[None]]) -> None:
        self._address, self._set_ready = address, set_ready
        await self._leases.announce(address, accepting=True)

    async def run_forever(self) -> None:
        while True:
            async with in_background(self._sweep_forever):
                await self._leases.lapsed.wait()
            logger.warning("this replica's leases have run out; stopping its agents")
            await self._show_readiness()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self.registry.abandon_all)
                tasks.start_soon(self.workspaces.abandon_all)
            await self._leases.rejoin()
            logger.info("this replica is a member again")
            await self._show_readiness()

    async def drain(self) -> None:
        """Hands each sandbox over as soon as its sessions have paused. Their turns go with it."""
        kept = None
        await self._show_readiness()
        with suppress(SandlotError):
            await self._leases.announce(self._address, accepting=False)
            while kept != set() and not self._leases.lapsed.is_set():
                if (in_use := self._sandboxes_in_use()) == kept:
                    await anyio.sleep(_DRAIN_POLL_SECONDS)
                else:
                    await self.workspaces.hand_over(keep=in_use)
                    kept = in_use

    async def _sweep_forever(self) -> None:
        while True:
            for sweep in range(_SWEEPS_PER_TIDYING):
                try:
                    if not self.registry.draining:
                        # First, or a turn that keeps looking for its workspace would keep its lease too.
                        await self._leases.release(self._sandboxes_in_use(), only_borrowed=True)
                        await self.registry.recover_all()
                    if sweep == 0:
                        await self.workspaces.tidy()
                except Exception as error:  # one bad session must not bring down each replica in turn
                    logger.warning(
                        "could not look for work that other replicas left",
                        extra={"error": str(first_cause(error))},
                    )
                await anyio.sleep(self._config.lease_seconds / _SWEEPS_PER_LEASE)

    def _sandboxes_in_use(self) -> set[str]:
        return {live.state.session.sandbox_id for live in self.registry.drivers()}

    async def _show_readiness(self) -> None:
        if self._set_ready:
            await self._set_ready(not self.registry.draining and not self._leases.lapsed.is_set())
