"""What every store has in common: the newest events in memory, and the waking of those who wait for more."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

import anyio

from sandlot_server.concurrency import Wakeup
from sandlot_server.errors import AlreadyExists, FailedPrecondition, NotFound
from sandlot_server.scoping import project_of
from sandlot_server.store.contract import DRAFT_PREFIX, Batch, StoredEvent
from sandlot_server.store.index import Changes, index_events
from sandlot_server.store.tails import Tails

PAGE_BYTES = 2 << 20


def session_exists(session_id: str) -> AlreadyExists:
    return AlreadyExists("SESSION_EXISTS", f"There is already a session {session_id!r}. Use another id.")


def out_of_sequence(session_id: str) -> FailedPrecondition:
    return FailedPrecondition("OUT_OF_SEQUENCE", f"Session {session_id!r} has another writer.")


class BaseStore(ABC):
    feed_poll_seconds = math.inf  # for what other servers commit

    def __init__(self) -> None:
        self._fed: defaultdict[str, Wakeup] = defaultdict(Wakeup)  # by project
        self._tails = Tails()
        self._appending: dict[str, asyncio.Future[None]] = {}

    @abstractmethod
    def _commit(self, session_id: str, batch: Batch, changes: Changes) -> asyncio.Future[None]: ...

    @abstractmethod
    async def _read(
        self, session_id: str, after: int, limit: int, max_bytes: int
    ) -> Sequence[StoredEvent]: ...

    @abstractmethod
    async def _head(self, session_id: str) -> int: ...

    @abstractmethod
    async def _has_fed(self, project: str, after: int) -> bool: ...

    async def append(self, session_id: str, batch: Batch) -> None:
        changes = index_events(session_id, batch.events)
        committed = self._appending[session_id] = self._commit(session_id, batch, changes)

        def announce(done: asyncio.Future[None]) -> None:
            if self._appending.get(session_id) is done:
                del self._appending[session_id]
            if done.cancelled() or done.exception():
                self._tails.drop(session_id)  # it may have been committed all the same
            elif changes.events and not session_id.startswith(DRAFT_PREFIX):
                self._tails.extend(session_id, changes.events)
            if changes.feeds:
                self._fed[project_of(session_id)].notify()

        # Watchers must hear of the commit even if the caller is cancelled.
        committed.add_done_callback(announce)
        await asyncio.shield(committed)

    async def read(self, session_id: str, after: int, limit: int, max_bytes: int) -> Sequence[StoredEvent]:
        recent = self._tails.read(session_id, after, limit, max_bytes)
        if recent == [] and (appending := self._appending.get(session_id)):
            # Another query may already have shown its commit, which this one must then not deny.
            await asyncio.wait([appending])
            recent = self._tails.read(session_id, after, limit, max_bytes)
        return await self._read(session_id, after, limit, max_bytes) if recent is None else recent

    async def wait(self, session_id: str, after: int) -> None:
        with self._tails.listen(session_id, after) as changed, suppress(NotFound):
            if (self._tails.head(session_id) or await self._head(session_id)) <= after:
                await changed.wait()

    async def wait_for_feed(self, project: str, after: int) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._cancel_if_fed, project, after, tasks.cancel_scope)
            await self._fed[project].wait(anyio.current_time() + self.feed_poll_seconds)
            tasks.cancel_scope.cancel()

    async def _cancel_if_fed(self, project: str, after: int, waiting: anyio.CancelScope) -> None:
        """For a commit that came just before the wait."""
        if await self._has_fed(project, after):
            waiting.cancel()
