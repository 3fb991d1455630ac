"""The Store contract, on the keys that `layout` describes."""

import asyncio
import time
import weakref
from collections import defaultdict
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from msgspec import msgpack

from sandlot import v1 as pb
from sandlot_server.scoping import project_of
from sandlot_server.store.base import PAGE_BYTES, BaseStore, out_of_sequence, session_exists
from sandlot_server.store.contract import (
    DRAFT_PREFIX,
    Amounts,
    Batch,
    FeedEntry,
    Kind,
    Resource,
    Store,
    StoredEvent,
    StoredSession,
    Waiting,
    no_such_session,
)
from sandlot_server.store.index import DAY_NS, Changes, current_session
from sandlot_server.store.redis import layout
from sandlot_server.store.redis.connection import Connection, connect
from sandlot_server.store.redis.layout import Place, Row

_ALL_BYTES = 1 << 40
_MAX_EVENTS = 1000
_GROUP = ("project", "payer", "agent", "model", "labels", "day")


@asynccontextmanager
async def open_redis(url: str) -> AsyncIterator[Store]:
    async with connect(url) as connection:
        store = RedisStore(connection)
        for session_id in map(bytes.decode, await connection.call("HKEYS", "ids")):
            if session_id.startswith(DRAFT_PREFIX):
                await store.delete_session(session_id)
        yield store


class RedisStore(BaseStore):
    """A write first reads what it changes, under its session's lock. No other server writes."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._redis = connection
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    def _commit(self, session_id: str, batch: Batch, changes: Changes) -> asyncio.Future[None]:
        async def commit() -> None:
            async with self._lock(session_id):
                is_new = bool(changes.events) and changes.events[0].sequence == 1
                row = (
                    Row(session_id, await self._redis.call("INCR", "positions"))
                    if is_new
                    else await self._row(session_id)
                )
                if any(
                    event.sequence != expected for expected, event in enumerate(changes.events, row.head + 1)
                ):
                    raise out_of_sequence(session_id)
                # A commit whose connection was lost may yet arrive.
                unchanged = (
                    ("ids", session_id, "")
                    if is_new
                    else (f"session:{row.position}", "row", msgpack.encode(row))
                )
                places = await self._places(
                    row.position, {f"{it.kind:d}:{it.id}" for it in changes.resources}
                )
                if not await self._redis.commit(
                    [("EXPECT", *unchanged), *layout.appending(row, batch, changes, places)]
                ):
                    raise (session_exists if is_new else out_of_sequence)(session_id)

        return asyncio.ensure_future(commit())

    async def publish(self, draft_id: str, session_id: str) -> None:
        async with self._lock(draft_id):
            (row := await self._row(draft_id)).id = session_id
            commands = [("EXPECT", "ids", session_id, ""), ("HDEL", "ids", draft_id), *layout.saving(row)]
            if not await self._redis.commit(commands):
                raise session_exists(session_id)

    async def delete_session(self, session_id: str) -> None:
        async with self._lock(session_id):
            row, call = await self._row(session_id), self._redis.call
            waiting = await call("ZRANGEBYLEX", f"index:{row.position}", f"[{Kind.PERMISSION_REQUEST:d}", "+")
            names = (
                f"{it[:1]}:{it.split('/', 2)[2][16:]}"
                for it in map(bytes.decode, waiting)
                if it[1:].startswith("/open/")
            )
            contents, fed = (
                await call("SMEMBERS", f"contents:{row.position}"),
                await call("LRANGE", f"feeding:{row.position}", 0, -1),
            )
            await self._redis.commit(
                layout.erasing(row, await self._places(row.position, names), contents, fed)
            )
        self._tails.drop(session_id)
        self._fed[project_of(session_id)].notify()

    async def _read(self, session_id: str, after: int, limit: int, max_bytes: int) -> Sequence[StoredEvent]:
        row = await self._row(session_id)
        sequences = range(after + 1, min(row.head, after + limit, after + _MAX_EVENTS) + 1)
        return list(filter(None, await self._events([(row.position, each) for each in sequences], max_bytes)))

    async def _head(self, session_id: str) -> int:
        return (await self._row(session_id)).head

    async def get_session(self, session_id: str) -> pb.Session:
        for stored in await self._sessions([await self._row(session_id)]):
            return stored.session
        raise no_such_session(session_id)

    async def list_sessions(self, project: str, before: int | None, limit: int) -> Sequence[StoredSession]:
        newest = f"({before}" if before else "+inf"
        found = await self._redis.call(
            "ZREVRANGEBYSCORE", f"sessions:{project}", newest, 0, "LIMIT", 0, limit
        )
        return await self._sessions(await self._rows(found))

    async def sessions_by_age(self, limit: int) -> Sequence[pb.Session]:
        rows = await self._rows(await self._redis.call("ZRANGE", "resting", 0, limit - 1))
        return [stored.session for stored in await self._sessions(rows)]

    async def existing_sessions(self, session_ids: Collection[str]) -> set[str]:
        found = await self._redis.take([("ids", each) for each in session_ids], _ALL_BYTES)
        return {each for each, position in zip(session_ids, found, strict=True) if position}

    async def next_wake_time(self) -> int | None:
        now_ns = time.time_ns()
        return min((each for each in (await self._wake_times()).values() if each > now_ns), default=None)

    async def unfinished_sessions(self, now_ns: int) -> Sequence[str]:
        times = await self._wake_times()
        due = (
            at for at in {*await self._redis.call("SMEMBERS", "awake"), *times} if times.get(at, 0) <= now_ns
        )
        return [row.id for row in await self._rows(due) if not row.is_draft]

    async def list_waiting(self, project: str, after: Sequence[int], limit: int) -> Sequence[Waiting]:
        start = "(" + layout.inbox_member(after)
        members = await self._redis.call("ZRANGEBYLEX", f"inbox:{project}", start, "+", "LIMIT", 0, limit)
        places = [(int(it[:16], 16), int(it[16:32], 16), int(it[32:], 16)) for it in members]
        found = []
        for place, event in zip(
            places, await self._events([it[1:] for it in places], PAGE_BYTES), strict=False
        ):
            for row in await self._rows([place[1]]) if event else ():
                assert event
                turns = await self._places(row.position, [f"{Kind.TURN:d}:{event.turn_id}"])
                queued = await self._events([(row.position, it.first) for it in turns.values()], 1)
                turn = pb.Event.FromString(queued[0].data).turn_queued if queued and queued[0] else pb.Turn()
                sessions = [] if row.is_draft else await self._sessions([row])
                found.append(
                    Waiting(
                        place,
                        sessions[0].session if sessions else pb.Session(),
                        pb.Event.FromString(event.data),
                        turn,
                    )
                )
        return found

    async def read_feed(self, project: str, after: int, limit: int) -> Sequence[FeedEntry]:
        found = await self._redis.call(
            "ZRANGEBYSCORE", f"feed:{project}", f"({after}", "+inf", "WITHSCORES", "LIMIT", 0, limit
        )
        entries, room = [], PAGE_BYTES
        for member, score in zip(found[::2], found[1::2], strict=True):
            position, sequences, deleted_id = msgpack.decode(member)
            events = await self._events([(position, each) for each in sequences], _ALL_BYTES)
            entries.append(FeedEntry(int(score), deleted_id, [event.data for event in events if event]))
            if (room := room - sum(map(len, entries[-1].events))) <= 0:
                break
        return entries

    async def feed_head(self) -> int:
        return int(await self._redis.call("GET", "fed") or 0)

    async def _has_fed(self, project: str, after: int) -> bool:
        return bool(await self._redis.call("ZCOUNT", f"feed:{project}", f"({after}", "+inf"))

    async def sum_spend(
        self, project: str | None, start_ns: int, end_ns: int, by: Sequence[str]
    ) -> Sequence[tuple[tuple[str | int, ...], Amounts]]:
        """Whole days come from their sums, and only the rest from single entries."""
        sums: defaultdict[tuple[Any, ...], list[float]] = defaultdict(lambda: [0.0] * len(Amounts._fields))
        for day in map(
            int, await self._redis.call("ZRANGEBYSCORE", "days", start_ns // DAY_NS, end_ns // DAY_NS)
        ):
            if start_ns <= day * DAY_NS and (day + 1) * DAY_NS <= end_ns:
                whole = await self._redis.call("HGETALL", f"sums:{day}")
                parts: list[Any] = [
                    (*msgpack.decode(field), float(amount)) for field, amount in whole.items()
                ]
            else:
                entries = map(msgpack.decode, await self._redis.call("LRANGE", f"spend:{day}", 0, -1))
                parts = [
                    (group, *it)
                    for at, group, amounts in entries
                    if start_ns <= at < end_ns
                    for it in enumerate(amounts)
                ]
            for group, number, amount in parts:
                if project in (None, group[0]):
                    sums[tuple([*group, day][_GROUP.index(name)] for name in by)][number] += amount
        totals = sums.items() if by else [((), sums[()])]
        return [(key, Amounts._make([*map(round, amounts[:-1]), amounts[-1]])) for key, amounts in totals]

    async def get_resource(self, session_id: str, kind: Kind, resource_id: str) -> Resource | None:
        return next(
            iter(await self._resources((await self._row(session_id)).position, kind, [resource_id])), None
        )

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
        position, scope = (
            (await self._row(session_id)).position,
            layout.scope(kind, only_open=only_open, turn_id=turn_id),
        )
        if newest_first:
            name, bounds = "ZREVRANGEBYLEX", (f"({scope}{after:016x}" if after else f"({scope}g", f"[{scope}")
        else:
            name, bounds = "ZRANGEBYLEX", (f"[{scope}{after + 1:016x}", f"({scope}g")
        needs_both = only_open and turn_id
        found = await self._redis.call(
            name, f"index:{position}", *bounds, "LIMIT", 0, -1 if needs_both else limit
        )
        entries = [member.decode().removeprefix(scope) for member in found]
        if needs_both:
            of_turn = layout.scope(kind, turn_id=turn_id)
            entries = [
                it
                for it in entries
                if await self._redis.call("ZSCORE", f"index:{position}", of_turn + it) is not None
            ]
        return await self._resources(position, kind, [entry[16:] for entry in entries[:limit]])

    async def read_content(self, session_id: str, content_id: str, offset: int, size: int) -> bytes | None:
        key = f"content:{(await self._row(session_id)).position}:{content_id}"
        data = await self._redis.call("GETRANGE", key, offset, offset + size - 1) if size else b""
        return bytes(data) if data or await self._redis.call("EXISTS", key) else None

    async def list_contents(self, session_id: str) -> Sequence[str]:
        found = await self._redis.call("SMEMBERS", f"contents:{(await self._row(session_id)).position}")
        return [each.decode() for each in found]

    async def get_note(self, session_id: str, name: str) -> bytes | None:
        found: bytes | None = await self._redis.call(
            "HGET", f"notes:{(await self._row(session_id)).position}", name
        )
        return found

    async def put_record(self, kind: str, key: str, value: bytes) -> None:
        await self._redis.commit([("HSET", f"records:{kind}", key, value), ("ZADD", f"keys:{kind}", 0, key)])

    async def get_record(self, kind: str, key: str) -> bytes | None:
        found: bytes | None = await self._redis.call("HGET", f"records:{kind}", key)
        return found

    async def list_records(
        self, kind: str, after: str = "", limit: int = 1000
    ) -> Sequence[tuple[str, bytes]]:
        keys = await self._redis.call("ZRANGEBYLEX", f"keys:{kind}", f"({after}", "+", "LIMIT", 0, limit)
        values = await self._redis.call("HMGET", f"records:{kind}", *keys) if keys else []
        return [(key.decode(), value) for key, value in zip(keys, values, strict=True) if value is not None]

    async def delete_record(self, kind: str, key: str) -> None:
        await self._redis.commit([("HDEL", f"records:{kind}", key), ("ZREM", f"keys:{kind}", key)])

    async def size(self) -> int:
        return int(await self._redis.call("GET", "size") or 0)

    async def size_in_use(self) -> int:
        return sum(row.size for row in await self._rows(await self._redis.call("SMEMBERS", "awake")))

    async def check_room(self) -> None:
        await self._redis.check_room()

    def _lock(self, session_id: str) -> asyncio.Lock:
        return self._locks.setdefault(session_id, asyncio.Lock())

    async def _row(self, session_id: str) -> Row:
        if position := await self._redis.call("HGET", "ids", session_id):
            for row in await self._rows([position]):
                return row
        raise no_such_session(session_id)

    async def _rows(self, positions: Iterable[bytes | int]) -> list[Row]:
        found = await self._redis.take([(f"session:{int(at)}", "row") for at in positions], _ALL_BYTES)
        return [msgpack.decode(data, type=Row) for data in found if data]

    async def _places(self, position: int, names: Iterable[str]) -> dict[str, Place]:
        wanted = list(names)
        found = await self._redis.take([(f"resources:{position}", name) for name in wanted], _ALL_BYTES)
        return {
            name: msgpack.decode(data, type=Place) for name, data in zip(wanted, found, strict=True) if data
        }

    async def _events(self, places: Sequence[tuple[int, int]], max_bytes: int) -> list[StoredEvent | None]:
        """By position and sequence. None for one whose session has just been deleted."""
        found = await self._redis.take([(f"events:{at}", sequence) for at, sequence in places], max_bytes)
        return [msgpack.decode(data, type=StoredEvent) if data else None for data in found]

    async def _sessions(self, rows: Sequence[Row]) -> list[StoredSession]:
        events = await self._events([(row.position, row.snapshot_sequence) for row in rows], PAGE_BYTES)
        return [
            StoredSession(
                row.position,
                current_session(event.data, row.id, row.state, row.usage, row.head, row.update_ns),
            )
            for row, event in zip(rows, events, strict=False)
            if event
        ]

    async def _resources(self, position: int, kind: Kind, ids: Sequence[str]) -> list[Resource]:
        places = (await self._places(position, (f"{kind:d}:{each}" for each in ids))).values()
        events = await self._events([(position, place.last) for place in places], PAGE_BYTES)
        return [
            Resource(place.first, pb.Event.FromString(event.data))
            for place, event in zip(places, events, strict=False)
            if event
        ]

    async def _wake_times(self) -> dict[bytes, int]:
        return {
            at: int.from_bytes(value) for at, value in (await self._redis.call("HGETALL", "wake")).items()
        }
