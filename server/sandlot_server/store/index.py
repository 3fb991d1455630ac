"""What a batch of events changes in a store's indexes. All of it can be derived from the log."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sandlot import v1 as pb
from sandlot_server.scoping import project_of, scope_session, scoped
from sandlot_server.store.contract import DRAFT_PREFIX, Kind, Spend, StoredEvent

PAYLOAD_NUMBERS = {each.name: each.number for each in pb.Event.DESCRIPTOR.oneofs_by_name["payload"].fields}

# For each payload that is a resource: its kind, and whether it is still open afterwards.
_RESOURCES = {
    "turn_queued": (Kind.TURN, True),
    "turn_started": (Kind.TURN, True),
    "turn_ended": (Kind.TURN, False),
    "item_started": (Kind.ITEM, True),
    "item_updated": (Kind.ITEM, True),
    "item_completed": (Kind.ITEM, False),
    "permission_requested": (Kind.PERMISSION_REQUEST, True),
    "permission_resolved": (Kind.PERMISSION_REQUEST, False),
    "question_asked": (Kind.QUESTION, True),
    "question_resolved": (Kind.QUESTION, False),
    "tool_requested": (Kind.TOOL_REQUEST, True),
    "tool_resolved": (Kind.TOOL_REQUEST, False),
}

FEED_PAYLOADS = {name for name, (kind, _) in _RESOURCES.items() if kind != Kind.ITEM} | {"session_pushed"}
_REQUESTS = ("permission_requested", "question_asked", "tool_requested")
DAY_NS = 86_400 * 10**9


class ResourceChange(NamedTuple):
    kind: Kind
    id: str
    turn_id: str
    sequence: int
    open: bool


@dataclass
class Changes:
    """None means unchanged."""

    events: list[StoredEvent] = field(default_factory=list)
    resources: list[ResourceChange] = field(default_factory=list)
    update_ns: int | None = None
    state: int | None = None
    snapshot_sequence: int | None = None  # of the latest `session_updated` that has all settings
    usage: bytes | None = None
    sandbox_id: str | None = None
    feeds: bool = False  # an event belongs in the feed
    waiting: list[tuple[int, int]] = field(default_factory=list)  # the time and sequence of each new request


def index_events(session_id: str, events: Sequence[pb.Event]) -> Changes:
    changes = Changes(update_ns=events[-1].time.ToNanoseconds() if events else None)
    for event in events:
        payload = event.WhichOneof("payload") or ""
        number = PAYLOAD_NUMBERS.get(payload, 0)
        changes.events.append(StoredEvent(event.sequence, event.turn_id, number, event.SerializeToString()))
        changes.feeds |= payload in FEED_PAYLOADS and not session_id.startswith(DRAFT_PREFIX)
        if payload in _REQUESTS and getattr(event, payload).state == pb.PermissionRequest.PENDING:
            changes.waiting.append((event.time.ToNanoseconds(), event.sequence))
        if payload in _RESOURCES:
            kind, still_open = _RESOURCES[payload]
            resource_id = getattr(event, payload).id
            changes.resources.append(
                ResourceChange(kind, resource_id, event.turn_id, event.sequence, still_open)
            )
        elif payload == "session_updated":
            changes.state = event.session_updated.state
            changes.sandbox_id = scoped(project_of(session_id), event.session_updated.sandbox_id)
            if _has_all_settings(event):
                changes.snapshot_sequence = event.sequence
            changes.usage = event.session_updated.usage.SerializeToString()
        elif payload == "usage_updated":
            changes.usage = event.usage_updated.session.SerializeToString()
    return changes


def spend_row(session_id: str, spend: Spend) -> tuple[Any, ...]:
    """Of the table `spend`. Its second value names the group, whose labels may be too long for an index."""
    group = [
        spend.payer,
        spend.agent,
        spend.model.replace("\0", ""),
        json.dumps(dict(spend.labels), sort_keys=True),
    ]
    series = hashlib.sha256(json.dumps(group).encode()).digest()[:16]
    return project_of(session_id), series, spend.time_ns, *group, *spend.amounts


def _has_all_settings(event: pb.Event) -> bool:
    absent = set(pb.Session.DESCRIPTOR.fields_by_name) - {
        it.name for it, _ in event.session_updated.ListFields()
    }
    return event.sequence == 1 or not any(mark.field in absent for mark in event.truncated)


def current_session(
    snapshot: bytes, session_id: str, state: Any, usage: bytes, last_sequence: int, update_ns: int
) -> pb.Session:
    """The latest `session_updated`, with what later events changed."""
    session = scope_session(pb.Event.FromString(snapshot).session_updated, project_of(session_id))
    session.state, session.last_sequence = state, last_sequence
    session.update_time.FromNanoseconds(update_ns)
    if usage:
        session.usage.ParseFromString(usage)
    return session
