import math
from collections.abc import Callable

import anyio


class Wakeup:
    """Lets tasks wait for a condition on state that plain functions change."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait(self, deadline: float = math.inf) -> None:
        """Until the next `notify` or the deadline."""
        event = self._event = self._event or anyio.Event()
        if deadline == math.inf:
            await event.wait()
        else:
            with anyio.CancelScope(deadline=deadline):
                await event.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.wait()
