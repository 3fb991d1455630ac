"""Where telemetry and webhooks attach to the core. These classes are what happens without them: nothing."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from sandlot import v1 as pb


class Telemetry:
    def call(self, method: str, metadata: Mapping[str, Any]) -> AbstractContextManager[object]:
        """Surrounds an RPC."""
        return nullcontext()

    def follow(self, session: pb.Session) -> Callable[[pb.Event], None]:
        """What is to be called with each event of a session, whose settings change in place."""
        return lambda _: None

    def count_warm(self, profile: str, *, hit: bool) -> None:
        """A new session of a profile with `warm` has found an agent ready, or has not."""


class Outbox:
    async def around(
        self, session_id: str, events: Sequence[pb.Event], commit: Callable[[], Awaitable[None]]
    ) -> None:
        """Surrounds the commit of events."""
        await commit()
