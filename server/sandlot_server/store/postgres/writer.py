"""Group commit: the batches that arrive during one commit go together in the next, as one statement."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from sandlot_server.errors import Elsewhere, SandlotError
from sandlot_server.scoping import project_of
from sandlot_server.store.base import out_of_sequence, session_exists
from sandlot_server.store.contract import Batch, no_such_session
from sandlot_server.store.index import Changes, spend_row
from sandlot_server.store.postgres.database import Database, storable, unavailable

_GROUP_BYTES = 16 << 20
_APPEND = "SELECT append_all($1, $2, $3, b) FROM unnest($4::project_batch[]) b"
_REFUSALS: dict[str, Callable[[str], SandlotError]] = {
    "missing": no_such_session,
    "exists": session_exists,
    "out of sequence": out_of_sequence,
    "fenced": lambda _: Elsewhere(),
}


class _Job(NamedTuple):
    session_id: str
    row: tuple[Any, ...]
    size: int
    result: asyncio.Future[None]


class Writer:
    def __init__(self, database: Database, replica: str, run: str) -> None:
        self._database = database
        self._identity = replica, run
        self._waiting: deque[_Job] = deque()
        self._committing: list[_Job] = []
        self._work = asyncio.Event()

    def submit(self, session_id: str, batch: Batch, changes: Changes) -> asyncio.Future[None]:
        result: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        events = changes.events
        if any(
            event.sequence != expected
            for expected, event in enumerate(events, events[0].sequence if events else 0)
        ):
            result.set_exception(out_of_sequence(session_id))
            return result
        size = sum(len(event.data) for event in events) + sum(map(len, batch.contents.values()))
        self._waiting.append(_Job(session_id, _row(session_id, batch, changes), size, result))
        self._work.set()
        return result

    def abandon(self) -> None:
        """Fails every batch at once, be the database never so slow to answer."""
        _finish([*self._committing, *self._waiting], unavailable("this replica's leases have run out"))
        self._waiting.clear()

    async def write_forever(self) -> None:
        while True:
            await self._work.wait()
            self._work.clear()
            while self._waiting:
                room = _GROUP_BYTES
                while self._waiting and room > 0:
                    self._committing.append(job := self._waiting.popleft())
                    room -= job.size
                await self._commit(self._committing)
                self._committing = []

    async def _commit(self, group: list[_Job], tried: bool = False) -> None:
        rows = [job.row for job in group]
        try:
            answers = await self._database.run(
                lambda db, again: db.fetch(_APPEND, *self._identity, again or tried, rows)
            )
        except SandlotError as error:
            if len(group) == 1 or error.reason != "STORE_FAILED":
                _finish(group, error)
                return
            for job in group:  # so that one bad batch fails no other session
                await self._commit([job], tried=True)
        else:
            for job, (refusal,) in zip(group, answers, strict=True):
                _finish([job], _REFUSALS[refusal](job.session_id) if refusal else None)


def _finish(jobs: list[_Job], error: SandlotError | None) -> None:
    for job in jobs:
        if job.result.done():
            continue
        if error:
            job.result.set_exception(error)
        else:
            job.result.set_result(None)


def _row(session_id: str, batch: Batch, changes: Changes) -> tuple[Any, ...]:
    """A value of the SQL type `project_batch`."""
    resources: dict[tuple[int, str], tuple[Any, ...]] = {}  # one statement can write a row only once
    for kind, resource_id, turn_id, sequence, still_open in changes.resources:
        start = resources.get((kind, resource_id), (kind, storable(resource_id), storable(turn_id), sequence))
        resources[kind, resource_id] = (*start[:4], sequence, still_open)
    log = (
        storable(session_id),
        changes.sandbox_id and storable(changes.sandbox_id),
        changes.update_ns,
        changes.state,
        changes.snapshot_sequence,
        changes.usage,
        [(sequence, storable(turn_id), payload, data) for sequence, turn_id, payload, data in changes.events],
        list(resources.values()),
        [(storable(name), data) for name, data in batch.contents.items()],
        [(storable(name), value) for name, value in batch.notes.items()],
    )
    spend = [spend_row(session_id, each) for each in batch.spend]
    return log, storable(project_of(session_id)), changes.feeds, changes.waiting, spend
