"""Which key holds what, and the commands that a commit and an erasure come to.

P is a session's position. Values that have parts are MessagePack. Indexes are sorted sets.

    ids                 id -> P                    session:P     its Row
    events:P            sequence -> event          resources:P   KIND:ID -> its Place
    notes:P             name -> value              index:P       resources by kind, scope and first sequence
    contents:P          the ids of content:P:ID    feeding:P     its entries in the feed
    sessions:PROJECT    P, by creation             resting       P, by last use
    awake               every other P              wake          P -> its wake time
    inbox:PROJECT       the requests that wait     feed:PROJECT  commits, by the counter `fed`
    spend:DAY           that day's entries         sums:DAY      their sums, for each of `days`
    records:KIND        key -> value               keys:KIND     those keys
"""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct, msgpack

from sandlot import v1 as pb
from sandlot_server.scoping import project_of
from sandlot_server.store.contract import DRAFT_PREFIX, WAKE_NOTE, Batch, Kind, Spend
from sandlot_server.store.index import DAY_NS, FEED_PAYLOADS, PAYLOAD_NUMBERS, Changes, spend_row
from sandlot_server.store.redis.connection import Command

OWN_KEYS = ("session", "events", "resources", "index", "notes", "contents", "feeding")
_FEED_NUMBERS = {PAYLOAD_NUMBERS[name] for name in FEED_PAYLOADS}


class Row(Struct, array_like=True):
    id: str
    position: int
    head: int = 0
    update_ns: int = 0
    state: int = 0
    usage: bytes = b""
    snapshot_sequence: int = 0
    open: int = 0  # resources
    size: int = 0

    @property
    def is_draft(self) -> bool:
        return self.id.startswith(DRAFT_PREFIX)


class Place(Struct, array_like=True):
    first: int
    last: int
    open: bool = False
    in_inbox: str = ""


def scope(kind: Kind, *, only_open: bool = False, turn_id: str = "") -> str:
    return f"{kind:d}/{'open' if only_open else 'turn=' + turn_id if turn_id else 'all'}/"


def inbox_member(place: Sequence[int]) -> str:
    return "".join(f"{number:016x}" for number in place)


def appending(row: Row, batch: Batch, changes: Changes, places: dict[str, Place]) -> Iterator[Command]:
    """Changes `row`, and `places`, which are those of the batch's resources that exist."""
    at, project = row.position, project_of(row.id)
    size = sum(len(event.data) for event in changes.events) + sum(map(len, batch.contents.values()))
    row.head, row.size = row.head + len(changes.events), row.size + size
    for name in ("update_ns", "state", "usage", "snapshot_sequence"):
        if (value := getattr(changes, name)) is not None:
            setattr(row, name, value)
    yield "INCRBY", "size", size
    for event in changes.events:
        yield "HSET", f"events:{at}", event.sequence, msgpack.encode(event)

    asked = {sequence: inbox_member((time_ns, at, sequence)) for time_ns, sequence in changes.waiting}
    for change in changes.resources:
        name = f"{change.kind:d}:{change.id}"
        is_new = name not in places
        place = places.setdefault(name, Place(change.sequence, change.sequence))
        entry = f"{place.first:016x}{change.id}"
        for its in {scope(change.kind), scope(change.kind, turn_id=change.turn_id)} if is_new else ():
            yield "ZADD", f"index:{at}", 0, its + entry
        opened = scope(change.kind, only_open=True) + entry
        yield ("ZADD", f"index:{at}", 0, opened) if change.open else ("ZREM", f"index:{at}", opened)
        if change.sequence in asked:
            place.in_inbox = asked[change.sequence]
            yield "ZADD", f"inbox:{project}", 0, place.in_inbox
        elif place.in_inbox and not change.open:
            yield "ZREM", f"inbox:{project}", place.in_inbox
        row.open += change.open - place.open
        place.last, place.open = change.sequence, change.open
        yield "HSET", f"resources:{at}", name, msgpack.encode(place)

    if changes.feeds:
        told = [event.sequence for event in changes.events if event.payload in _FEED_NUMBERS]
        yield "FEED", f"feed:{project}", (member := msgpack.encode((at, told, "")))
        yield "RPUSH", f"feeding:{at}", member
    for content_id, data in batch.contents.items():
        yield from (("SET", f"content:{at}:{content_id}", data), ("SADD", f"contents:{at}", content_id))
    for name, value in batch.notes.items():
        yield "HSET", f"notes:{at}", name, value
        if name == WAKE_NOTE:
            yield ("HSET", "wake", at, value) if value else ("HDEL", "wake", at)
    for spend in batch.spend:
        yield from _spending(row.id, spend)
    yield from saving(row)


def saving(row: Row) -> Iterator[Command]:
    at, sessions = row.position, f"sessions:{project_of(row.id)}"
    yield "HSET", f"session:{at}", "row", msgpack.encode(row)
    yield "HSET", "ids", row.id, at
    yield from (("SREM", "awake", at), ("ZREM", "resting", at))
    if not row.is_draft:
        yield "ZADD", sessions, at, at
        is_resting = row.state == pb.Session.SUSPENDED and not row.open
        yield ("ZADD", "resting", row.update_ns // 1000, at) if is_resting else ("SADD", "awake", at)


def erasing(
    row: Row, places: Mapping[str, Place], contents: Sequence[bytes], fed: Sequence[bytes]
) -> Iterator[Command]:
    at, project = row.position, project_of(row.id)
    yield from (("UNLINK", f"{key}:{at}") for key in OWN_KEYS)  # first, so that a full Redis takes the rest
    yield from (("UNLINK", f"content:{at}:{each.decode()}") for each in contents)
    yield from (("ZREM", f"inbox:{project}", place.in_inbox) for place in places.values())
    yield from (("ZREM", f"feed:{project}", member) for member in fed)
    yield from (("ZREM", f"sessions:{project}", at), ("ZREM", "resting", at), ("SREM", "awake", at))
    yield from (("HDEL", "wake", at), ("HDEL", "ids", row.id), ("DECRBY", "size", row.size))
    if not row.is_draft:
        yield "FEED", f"feed:{project}", msgpack.encode((at, [], row.id))


def _spending(session_id: str, spend: Spend) -> Iterator[Command]:
    project, _, time_ns, *rest = spend_row(session_id, spend)
    group, day = (project, *rest[:4]), time_ns // DAY_NS
    yield "ZADD", "days", day, day
    yield "RPUSH", f"spend:{day}", msgpack.encode((time_ns, group, spend.amounts))
    for number, amount in enumerate(spend.amounts):
        if amount:
            yield "HINCRBYFLOAT", f"sums:{day}", msgpack.encode((group, number)), amount
