"""What the stores have in common: the queries that every SQL dialect takes, and the newest events."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from sandlot import v1 as pb
from sandlot_server.errors import AlreadyExists, FailedPrecondition, NotFound
from sandlot_server.store.contract import (
    DRAFT_PREFIX,
    WAKE_NOTE,
    Batch,
    Kind,
    Resource,
    StoredEvent,
    StoredSession,
    no_such_session,
)
from sandlot_server.store.index import Changes, current_session, index_events
from sandlot_server.store.tails import Tails

IS_DRAFT = f"s.id LIKE '{DRAFT_PREFIX}%'"
# Its one value is the present time, as in a wake note.
IS_AT_REST = f"""(s.state = {pb.Session.SUSPENDED}
    AND NOT EXISTS (SELECT 1 FROM resources r WHERE r.session = s.position AND r.open))"""
UNFINISHED_SESSIONS = f"""
    SELECT s.id FROM sessions s WHERE NOT {IS_DRAFT} AND s.position IN (
        SELECT position FROM sessions WHERE state <> {pb.Session.SUSPENDED}
        UNION SELECT session FROM resources WHERE open
        UNION SELECT session FROM notes WHERE name = '{WAKE_NOTE}' AND length(value) > 0
    ) AND NOT EXISTS (SELECT 1 FROM notes WHERE session = s.position AND name = '{WAKE_NOTE}' AND value > ?)
"""

_PAGE_BYTES = 2 << 20
_PAST_ALL = 1 << 62


def session_exists(session_id: str) -> AlreadyExists:
    return AlreadyExists("SESSION_EXISTS", f"There is already a session {session_id!r}. Use another id.")


def out_of_sequence(session_id: str) -> FailedPrecondition:
    return FailedPrecondition("OUT_OF_SEQUENCE", f"Session {session_id!r} has another writer.")


class SqlStore(ABC):
    def __init__(self) -> None:
        self._tails = Tails()
        self._appending: dict[str, asyncio.Future[None]] = {}

    @abstractmethod
    def _commit(self, session_id: str, batch: Batch, changes: Changes) -> asyncio.Future[None]: ...

    @abstractmethod
    async def _change(self, sql: str, *values: object) -> object: ...

    @abstractmethod
    async def _rows(
        self, sql: str, *values: object, session_id: str | None = None, max_bytes: int | None = None
    ) -> Sequence[Any]:
        """With `session_id`, the first `?` is that session's position, and there must be such a session.

        With `max_bytes`, the last column is `data`, and the rows end with the one that reaches that size.
        """

    async def append(self, session_id: str, batch: Batch) -> None:
        changes = index_events(batch.events)
        committed = self._appending[session_id] = self._commit(session_id, batch, changes)

        def announce(done: asyncio.Future[None]) -> None:
            if self._appending.get(session_id) is done:
                del self._appending[session_id]
            if done.cancelled() or done.exception():
                self._tails.drop(session_id)  # it may have been committed all the same
            elif changes.events and not session_id.startswith(DRAFT_PREFIX):
                self._tails.extend(session_id, changes.events)

        # Watchers must hear of the commit even if the caller is cancelled.
        committed.add_done_callback(announce)
        await asyncio.shield(committed)

    async def read(self, session_id: str, after: int, limit: int, max_bytes: int) -> Sequence[StoredEvent]:
        recent = self._tails.read(session_id, after, limit, max_bytes)
        if recent == [] and (appending := self._appending.get(session_id)):
            # Another query may already have shown its commit, which this one must then not deny.
            await asyncio.wait([appending])
            recent = self._tails.read(session_id, after, limit, max_bytes)
        if recent is not None:
            return recent
        sql = """SELECT sequence, turn_id, payload, data FROM events
                 WHERE session = ? AND sequence > ? ORDER BY sequence LIMIT ?"""
        rows = await self._rows(sql, after, limit, session_id=session_id, max_bytes=max_bytes)
        return list(map(StoredEvent._make, rows))

    async def wait(self, session_id: str, after: int) -> None:
        with self._tails.listen(session_id, after) as changed, suppress(NotFound):
            sql = "SELECT last_sequence FROM sessions WHERE position = ?"
            head = self._tails.head(session_id) or (await self._rows(sql, session_id=session_id))[0][0]
            if head <= after:
                await changed.wait()

    async def get_session(self, session_id: str) -> pb.Session:
        for stored in await self._sessions("s.id = ?", session_id):
            return stored.session
        raise no_such_session(session_id)

    async def list_sessions(self, before: int | None, limit: int) -> Sequence[StoredSession]:
        where = f"NOT {IS_DRAFT} AND s.position < ? ORDER BY s.position DESC LIMIT ?"
        return await self._sessions(where, before or _PAST_ALL, limit)

    async def sessions_by_age(self, limit: int) -> Sequence[pb.Session]:
        where = f"NOT {IS_DRAFT} AND {IS_AT_REST} ORDER BY s.update_ns LIMIT ?"
        return [stored.session for stored in await self._sessions(where, limit)]

    async def next_wake_time(self) -> int | None:
        sql = f"""SELECT value FROM notes WHERE name = '{WAKE_NOTE}' AND length(value) > 0 AND value > ?
                  ORDER BY value LIMIT 1"""
        return next(
            (int.from_bytes(value) for (value,) in await self._rows(sql, time.time_ns().to_bytes(8))), None
        )

    async def unfinished_sessions(self, now_ns: int) -> Sequence[str]:
        return [session_id for (session_id,) in await self._rows(UNFINISHED_SESSIONS, now_ns.to_bytes(8))]

    async def get_resource(self, session_id: str, kind: Kind, resource_id: str) -> Resource | None:
        found = await self._resources(session_id, kind, "r.id = ?", resource_id)
        return found[0] if found else None

    async def list_resources(
        self,
        session_id: str,
        kind: Kind,
        *,
        after: int = 0,
        limit: int,
        only_open: bool = False,
        turn_id: str = "",
        newest_first: bool = False,
    ) -> Sequence[Resource]:
        past, order = ("<", "DESC") if newest_first else (">", "ASC")
        where = f"""{"r.open AND" if only_open else ""} r.first_sequence {past} ? AND ? IN ('', r.turn_id)
                    ORDER BY r.first_sequence {order} LIMIT ?"""
        start = _PAST_ALL if newest_first and not after else after
        return await self._resources(session_id, kind, where, start, turn_id, limit)

    async def list_contents(self, session_id: str) -> Sequence[str]:
        rows = await self._rows("SELECT id FROM contents WHERE session = ?", session_id=session_id)
        return [content_id for (content_id,) in rows]

    async def get_note(self, session_id: str, name: str) -> bytes | None:
        sql = "SELECT value FROM notes WHERE session = ? AND name = ?"
        rows = await self._rows(sql, name, session_id=session_id)
        return rows[0][0] if rows else None

    async def put_record(self, kind: str, key: str, value: bytes) -> None:
        sql = """INSERT INTO records VALUES (?, ?, ?)
                 ON CONFLICT (kind, key) DO UPDATE SET value = excluded.value"""
        await self._change(sql, kind, key, value)

    async def get_record(self, kind: str, key: str) -> bytes | None:
        rows = await self._rows("SELECT value FROM records WHERE kind = ? AND key = ?", kind, key)
        return rows[0][0] if rows else None

    async def list_records(
        self, kind: str, after: str = "", limit: int = 1000
    ) -> Sequence[tuple[str, bytes]]:
        sql = "SELECT key, value FROM records WHERE kind = ? AND key > ? ORDER BY key LIMIT ?"
        return [(key, value) for key, value in await self._rows(sql, kind, after, limit)]

    async def delete_record(self, kind: str, key: str) -> None:
        await self._change("DELETE FROM records WHERE kind = ? AND key = ?", kind, key)

    async def _sessions(self, where: str, *values: object) -> list[StoredSession]:
        sql = f"""SELECT s.position, s.state, s.usage, s.last_sequence, s.update_ns, e.data FROM sessions s
                  JOIN events e ON e.session = s.position AND e.sequence = s.snapshot_sequence
                  WHERE {where}"""
        rows = await self._rows(sql, *values, max_bytes=_PAGE_BYTES)
        return [StoredSession(position, current_session(data, *rest)) for position, *rest, data in rows]

    async def _resources(self, session_id: str, kind: Kind, where: str, *values: object) -> list[Resource]:
        sql = f"""SELECT r.first_sequence, e.data FROM resources r
                  JOIN events e ON e.session = r.session AND e.sequence = r.last_sequence
                  WHERE r.session = ? AND r.kind = ? AND {where}"""
        rows = await self._rows(sql, kind, *values, session_id=session_id, max_bytes=_PAGE_BYTES)
        return [Resource(first_sequence, pb.Event.FromString(data)) for first_sequence, data in rows]
