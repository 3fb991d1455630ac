"""What the servicers call."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import anyio

from sandlot_server.sessions.driver.registry import Registry
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.reading.watching import Watchers

if TYPE_CHECKING:
    from sandlot_server.workspaces.shared import SharedWorkspaces

_STOP_SECONDS = 15


@dataclass(frozen=True)
class Core:
    services: Services
    registry: Registry
    watchers: Watchers

    async def stop(self) -> None:
        """Ends running turns and agents, and then the streams, which so get the last events."""
        with anyio.move_on_after(_STOP_SECONDS, shield=True):
            await self.registry.stop()
        self.watchers.close()


class Replica(Protocol):
    registry: Registry
    workspaces: "SharedWorkspaces"

    async def begin(self, address: str, set_ready: Callable[[bool], Awaitable[None]]) -> None: ...
