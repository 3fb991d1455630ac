"""Reads what events refer to and do not hold: attachments, cut text, open items' text, and notes."""

import io
import math
from collections.abc import AsyncIterator, Sequence
from typing import Any, TypeVar

import msgspec

from sandlot import v1 as pb
from sandlot_server.errors import NotFound
from sandlot_server.sessions.log.item_text import DELTAS_PREFIX, ItemText
from sandlot_server.sessions.machine import notes
from sandlot_server.store.contract import Kind, Resource, Store, StoredEvent
from sandlot_server.store.index import PAYLOAD_NUMBERS

T = TypeVar("T")

PIECE_BYTES = 512 << 10
_ITEM_PAYLOADS = {number for name, number in PAYLOAD_NUMBERS.items() if name.startswith("item_")}


def payload_of(event: pb.Event) -> Any:
    return getattr(event, event.WhichOneof("payload") or "")


async def scan(store: Store, session_id: str, after: int, until: int) -> AsyncIterator[StoredEvent]:
    while after < until and (
        events := await store.read(session_id, after, min(until - after, 1000), PIECE_BYTES)
    ):
        after = events[-1].sequence
        for event in events:
            yield event


async def resources(
    store: Store, session_id: str, kind: Kind, *, after: int = 0, only_open: bool = False
) -> AsyncIterator[Resource]:
    while page := await store.list_resources(session_id, kind, after=after, limit=200, only_open=only_open):
        after = page[-1].first_sequence
        for resource in page:
            yield resource


async def read_content(store: Store, session_id: str, content_id: str) -> AsyncIterator[bytes]:
    """At least one piece."""
    if content_id.startswith(DELTAS_PREFIX):
        item_id = content_id.removeprefix(DELTAS_PREFIX)
        if item := await store.get_resource(session_id, Kind.ITEM, item_id):
            complete = item.latest.HasField("item_completed")
            yield b""
            async for stored in scan(
                store, session_id, item.first_sequence, item.latest.sequence if complete else 1 << 62
            ):
                delta = pb.Event.FromString(stored.data).item_delta
                if delta.item_id == item_id:
                    yield delta.text.encode()
            return
    offset = 0
    while (piece := await store.read_content(session_id, content_id, offset, PIECE_BYTES)) is not None:
        yield piece
        if len(piece) < PIECE_BYTES:
            return
        offset += PIECE_BYTES
    raise NotFound(
        "CONTENT_NOT_FOUND", f"The session has no content {content_id!r}. Use a content_id from its events."
    )


async def read_whole(store: Store, session_id: str, content_id: str, enough: float = math.inf) -> bytes:
    """It stops once it has `enough` bytes."""
    data = io.BytesIO()
    async for piece in read_content(store, session_id, content_id):
        data.write(piece)
        if data.tell() >= enough:
            break
    return data.getvalue()


async def whole_text(
    store: Store, session_id: str, text: str, marks: Sequence[pb.Truncation], field: str
) -> str:
    """The text of a field, fetched if it was cut."""
    for mark in marks:
        if mark.field == field:
            return (await read_whole(store, session_id, mark.content_id)).decode(errors="replace")
    return text


async def items_at(store: Store, session_id: str, found: Sequence[Resource], sequence: int) -> list[pb.Item]:
    """The items as they stood at an event, with the deltas of those that were open applied."""
    items: dict[str, pb.Item] = {payload_of(each.latest).id: payload_of(each.latest) for each in found}
    unfinished = [
        each
        for each in found
        if each.latest.sequence > sequence or not each.latest.HasField("item_completed")
    ]
    texts = {payload_of(each.latest).id: ItemText() for each in unfinished}
    start = min((each.first_sequence - 1 for each in unfinished), default=sequence)
    async for stored in scan(store, session_id, start, sequence):
        if stored.payload in _ITEM_PAYLOADS:
            payload = payload_of(pb.Event.FromString(stored.data))
            if isinstance(payload, pb.ItemDelta):
                if payload.item_id in texts:
                    texts[payload.item_id].add(payload.text)
            elif payload.id in texts:
                items[payload.id] = payload
    return [texts[id_].applied_to(item) if id_ in texts else item for id_, item in items.items()]


def content_ids(event: pb.Event) -> list[str]:
    """Of the stored content that an event refers to."""
    payload = payload_of(event)
    holder = payload.user_message if isinstance(payload, pb.Item) else payload
    marks = [*event.truncated, *getattr(payload, "truncated", ()), *getattr(holder, "attachments", ())]
    return [mark.content_id for mark in marks if not mark.content_id.startswith(DELTAS_PREFIX)]


async def load_note(store: Store, session_id: str, name: str, schema: type[T]) -> T | None:
    data = await store.get_note(session_id, name)
    return None if data is None else msgspec.json.decode(data, type=schema)


async def session_note(store: Store, session_id: str) -> notes.SessionNote:
    return await load_note(store, session_id, notes.SESSION_NOTE, notes.SessionNote) or notes.SessionNote()
