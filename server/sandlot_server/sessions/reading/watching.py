"""Serves the log from a cursor. A watcher is only that cursor: replay and live delivery are one loop."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

import anyio

from sandlot import v1 as pb
from sandlot_server.config import Limits
from sandlot_server.errors import OutOfRange, ResourceExhausted, shutting_down
from sandlot_server.scoping import bare
from sandlot_server.sessions.reading import paging
from sandlot_server.sessions.reading.content import scan
from sandlot_server.sessions.reading.queries import Entries, not_found
from sandlot_server.store.contract import Kind, Store, StoredEvent, no_such_session
from sandlot_server.store.index import PAYLOAD_NUMBERS

_BATCH_EVENTS = 1000
_BATCH_COMMITS = 200
_BATCH_BYTES = 512 << 10
_DELTA, _TURN_ENDED = PAYLOAD_NUMBERS["item_delta"], PAYLOAD_NUMBERS["turn_ended"]

Request = pb.WatchEventsRequest | pb.ListEventsRequest


class Served(NamedTuple):
    cursor: int
    events: Sequence[StoredEvent]


class Span(NamedTuple):
    after: int
    head: int
    finished: bool  # the turn asked for ends at `head`


class Watchers:
    def __init__(self, store: Store, limits: Limits) -> None:
        self._store = store
        self._limits = limits
        self._count = 0
        self._waiting: set[anyio.CancelScope] = set()
        self._closing = False

    def close(self) -> None:
        """Each watcher is served to the log's end, and then told to come back."""
        self._closing = True
        for scope in self._waiting:
            scope.cancel()

    async def check(self, request: pb.WatchEventsRequest) -> None:
        """Raises what `watch` would."""
        self._check_capacity()
        if request.after_sequence:
            await self._span(request)

    def _check_capacity(self) -> None:
        if self._count >= (limit := self._limits.max_watchers):
            raise ResourceExhausted(
                "TOO_MANY_WATCHERS",
                f"{limit} streams are open (limits.max_watchers). Close one, or poll for events.",
            )

    async def watch(self, request: pb.WatchEventsRequest) -> AsyncGenerator[Served, None]:
        self._check_capacity()
        self._count += 1
        try:
            session_id, wanted = request.session_id, _filter(request)
            cursor, head, finished = await self._span(request)
            yield Served(cursor, ())
            finished, heartbeat = finished and cursor >= head, self._next_heartbeat()
            last: StoredEvent | None = None
            while not finished:
                found = await self._store.read(session_id, cursor, _BATCH_EVENTS, _BATCH_BYTES)
                # While its reader held it up, the session may have been deleted and its id used again.
                if last and list(await self._store.read(session_id, last.sequence - 1, 1, 1)) != [last]:
                    raise no_such_session(session_id)
                last = found[-1] if found else None
                events = [event for event in found if wanted(event)]
                finished = bool(request.turn_id and events and events[-1].payload == _TURN_ENDED)
                cursor = events[-1].sequence if finished else found[-1].sequence if found else cursor
                if events or anyio.current_time() >= heartbeat:
                    yield Served(cursor, events)
                    heartbeat = self._next_heartbeat()
                elif not found:
                    await self._wait(partial(self._store.wait, session_id, cursor), heartbeat)
        finally:
            self._count -= 1

    async def feed(self, project: str, request: pb.WatchFeedRequest) -> AsyncGenerator[pb.FeedBatch, None]:
        self._check_capacity()
        self._count += 1
        try:
            head = await self._store.feed_head()
            cursor = request.cursor or (head if request.from_now else 0)
            if not 0 <= cursor <= head:
                raise OutOfRange("BAD_CURSOR", "The feed does not reach that cursor. Is it another server's?")
            heartbeat = 0.0
            while True:
                batch = pb.FeedBatch()
                found = await self._store.read_feed(project, cursor, _BATCH_COMMITS) if heartbeat else ()
                for cursor, deleted_id, events in found:
                    batch.cursor = cursor
                    batch.events.extend(map(pb.Event.FromString, events))
                    if deleted_id:  # last, since its id may be used again
                        batch.deleted_session_ids.append(bare(deleted_id))
                        break
                if batch.HasField("cursor") or anyio.current_time() >= heartbeat:
                    batch.cursor = cursor
                    yield batch
                    heartbeat = self._next_heartbeat()
                else:
                    await self._wait(partial(self._store.wait_for_feed, project, cursor), heartbeat)
        finally:
            self._count -= 1

    async def list(self, request: pb.ListEventsRequest) -> pb.ListEventsResponse:
        request.after_sequence = paging.token_numbers(request)[0] or request.after_sequence
        after, head, _ = await self._span(request)
        wanted = _filter(request)

        async def entries() -> Entries:
            async for event in scan(self._store, request.session_id, after, head):
                if wanted(event):
                    yield event.sequence, pb.Event.FromString(event.data)

        page, token = await paging.collect(request, entries())
        return pb.ListEventsResponse(
            events=page, next_page_token=token, cursor=int(token or max(after, head))
        )

    async def _span(self, request: Request) -> Span:
        after = request.after_sequence
        turn = (
            await self._store.get_resource(request.session_id, Kind.TURN, request.turn_id)
            if request.turn_id
            else None
        )
        head = (await self._store.get_session(request.session_id)).last_sequence
        if after < 0:
            raise OutOfRange("BAD_CURSOR", "after_sequence must not be negative. 0 is the beginning.")
        if after > head:
            raise OutOfRange(
                "BAD_CURSOR",
                f"after_sequence is {after}, but the log ends at {head}. Is it another session's?",
            )
        if not request.turn_id:
            return Span(after, head, False)
        if turn is None:
            raise not_found(Kind.TURN, request.turn_id)
        finished = turn.latest.HasField("turn_ended")
        return Span(max(after, turn.first_sequence - 1), turn.latest.sequence if finished else head, finished)

    async def _wait(self, for_more: Callable[[], Awaitable[None]], deadline: float) -> None:
        if self._closing:
            raise shutting_down()
        with anyio.CancelScope(deadline=deadline) as scope:
            self._waiting.add(scope)
            try:
                await for_more()
            finally:
                self._waiting.discard(scope)

    def _next_heartbeat(self) -> float:
        return anyio.current_time() + self._limits.heartbeat_seconds


def _filter(request: Request) -> Callable[[StoredEvent], bool]:
    turn_id, skipped = request.turn_id, _DELTA if request.skip_deltas else None
    return lambda event: event.payload != skipped and (not turn_id or event.turn_id == turn_id)
