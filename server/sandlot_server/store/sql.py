"""The queries that SQLite and PostgreSQL both take."""

import itertools
import time
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from sandlot import v1 as pb
from sandlot_server.store.base import PAGE_BYTES, BaseStore
from sandlot_server.store.contract import (
    DRAFT_PREFIX,
    WAKE_NOTE,
    Amounts,
    FeedEntry,
    Kind,
    Resource,
    StoredEvent,
    StoredSession,
    Waiting,
    no_such_session,
)
from sandlot_server.store.index import (
    DAY_NS,
    FEED_PAYLOADS,
    PAYLOAD_NUMBERS,
    current_session,
)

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

_FEED_NUMBERS = tuple(sorted(PAYLOAD_NUMBERS[name] for name in FEED_PAYLOADS))
_PAST_ALL = 1 << 62


class SqlStore(BaseStore):
    @abstractmethod
    async def _change(self, sql: str, *values: object) -> object: ...

    @abstractmethod
    async def _rows(
        self, sql: str, *values: object, session_id: str | None = None, max_bytes: int | None = None
    ) -> Sequence[Any]:
        """With `session_id`, the first `?` is that session's position, and there must be such a session.

        With `max_bytes`, the last column is `data`, and the rows end with the one that reaches that size.
        """

    @abstractmethod
    async def feed_head(self) -> int: ...

    async def _read(self, session_id: str, after: int, limit: int, max_bytes: int) -> Sequence[StoredEvent]:
        sql = """SELECT sequence, turn_id, payload, data FROM events
                 WHERE session = ? AND sequence > ? ORDER BY sequence LIMIT ?"""
        rows = await self._rows(sql, after, limit, session_id=session_id, max_bytes=max_bytes)
        return list(map(StoredEvent._make, rows))

    async def _head(self, session_id: str) -> int:
        sql = "SELECT last_sequence FROM sessions WHERE position = ?"
        return int((await self._rows(sql, session_id=session_id))[0][0])

    async def get_session(self, session_id: str) -> pb.Session:
        for stored in await self._sessions("s.id = ?", session_id):
            return stored.session
        raise no_such_session(session_id)

    async def list_sessions(self, project: str, before: int | None, limit: int) -> Sequence[StoredSession]:
        where = "s.project = ? AND s.position < ? ORDER BY s.position DESC LIMIT ?"
        return await self._sessions(where, project, before or _PAST_ALL, limit)

    async def list_waiting(self, project: str, after: Sequence[int], limit: int) -> Sequence[Waiting]:
        sql = f"""SELECT i.time_ns, i.session, i.sequence, queued.data AS turn, e.data FROM inbox i
                  JOIN sessions s ON s.position = i.session
                  JOIN events e ON e.session = i.session AND e.sequence = i.sequence
                  LEFT JOIN resources t ON t.session = i.session AND t.kind = {Kind.TURN} AND t.id = e.turn_id
                  LEFT JOIN events queued ON queued.session = i.session AND queued.sequence = t.first_sequence
                  WHERE i.project = ? AND (i.time_ns, i.session, i.sequence) > (?, ?, ?) AND s.project <> ''
                  ORDER BY i.time_ns, i.session, i.sequence LIMIT ?"""
        rows = await self._rows(sql, project, *after, limit, max_bytes=PAGE_BYTES)
        sessions: dict[int, pb.Session] = {}
        while missing := {row[1] for row in rows} - sessions.keys():
            found = await self._sessions(f"s.position IN ({', '.join(map(str, missing))})")
            sessions |= dict(found) or dict.fromkeys(missing, pb.Session())  # they were just deleted
        return [
            Waiting(
                (time_ns, at, sequence),
                sessions[at],
                pb.Event.FromString(data),
                pb.Event.FromString(turn or b"").turn_queued,
            )
            for time_ns, at, sequence, turn, data in rows
        ]

    async def read_feed(self, project: str, after: int, limit: int) -> Sequence[FeedEntry]:
        sql = f"""SELECT f.position, f.deleted_id, coalesce(e.data, ?) AS data FROM (
                      SELECT * FROM feed WHERE project = ? AND position > ? AND position <= ?
                      ORDER BY position LIMIT ?
                  ) f LEFT JOIN events e ON e.session = f.session AND e.payload IN {_FEED_NUMBERS}
                      AND e.sequence BETWEEN f.first_sequence AND f.last_sequence
                  ORDER BY f.position, e.sequence"""
        values = b"", project, after, await self.feed_head()
        rows = await self._rows(sql, *values, limit, max_bytes=PAGE_BYTES)
        if sum(len(row[2]) for row in rows) >= PAGE_BYTES:  # the last commit may be cut short
            rows = [row for row in rows if row[0] != rows[-1][0]] or await self._rows(sql, *values, 1)
        return [
            FeedEntry(position, deleted_id, [row[2] for row in group if row[2]])
            for (position, deleted_id), group in itertools.groupby(rows, lambda row: (row[0], row[1]))
        ]

    async def _has_fed(self, project: str, after: int) -> bool:
        sql = "SELECT 1 FROM feed WHERE project = ? AND position > ? AND position <= ? LIMIT 1"
        return bool(await self._rows(sql, project, after, await self.feed_head()))

    async def sum_spend(
        self, project: str | None, start_ns: int, end_ns: int, by: Sequence[str]
    ) -> Sequence[tuple[tuple[str | int, ...], Amounts]]:
        """Whole days come from their sums, and only the rest from single entries."""
        first_day = -(-start_ns // DAY_NS)
        end_day = max(end_ns // DAY_NS, first_day)
        ours, amounts = "project = ?" if project else "project <> ?", ", ".join(Amounts._fields)
        columns = f"project, payer, agent, model, labels, {amounts}"
        entries = (
            f"SELECT time_ns / {DAY_NS}, {columns} FROM spend WHERE time_ns >= ? AND time_ns < ? AND {ours}"
        )
        sums = [f"coalesce(sum({name}), 0)" for name in Amounts._fields]
        sql = f"""SELECT {", ".join([*by, *sums])} FROM (
                      SELECT day, {columns} FROM daily_spend WHERE day >= ? AND day < ? AND {ours}
                      UNION ALL {entries} UNION ALL {entries}
                  ) spent {f"GROUP BY {', '.join(by)}" if by else ""}"""
        spans = (first_day, end_day), (start_ns, min(first_day * DAY_NS, end_ns)), (end_day * DAY_NS, end_ns)
        rows = await self._rows(sql, *(value for span in spans for value in (*span, project or "")))
        return [
            (tuple(row[: len(by)]), Amounts._make([*map(int, row[len(by) : -1]), row[-1]])) for row in rows
        ]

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
        sql = f"""SELECT s.position, s.id, s.state, s.usage, s.last_sequence, s.update_ns, e.data
                  FROM sessions s JOIN events e ON e.session = s.position AND e.sequence = s.snapshot_sequence
                  WHERE {where}"""
        rows = await self._rows(sql, *values, max_bytes=PAGE_BYTES)
        return [StoredSession(position, current_session(data, *rest)) for position, *rest, data in rows]

    async def _resources(self, session_id: str, kind: Kind, where: str, *values: object) -> list[Resource]:
        sql = f"""SELECT r.first_sequence, e.data FROM resources r
                  JOIN events e ON e.session = r.session AND e.sequence = r.last_sequence
                  WHERE r.session = ? AND r.kind = ? AND {where}"""
        rows = await self._rows(sql, kind, *values, session_id=session_id, max_bytes=PAGE_BYTES)
        return [Resource(first_sequence, pb.Event.FromString(data)) for first_sequence, data in rows]
