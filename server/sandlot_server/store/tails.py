"""The newest events in memory, so that watchers who keep up never touch the database."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import anyio

from sandlot_server.store.contract import StoredEvent

BUDGET_BYTES = 4 << 20  # for all sessions together
_OVERHEAD_BYTES = 300  # what Python adds to each event

Row = TypeVar("Row", bound=tuple[Any, ...])


def take(rows: Iterable[Row], max_bytes: int) -> list[Row]:
    """Rows that end in an event's bytes, up to the first that reaches `max_bytes`."""
    taken = []
    for row in rows:
        taken.append(row)
        max_bytes -= len(row[-1])
        if max_bytes <= 0:
            break
    return taken


@dataclass
class _Tail:
    head: int = 0
    events: dict[int, StoredEvent] = field(default_factory=dict)


class Tails:
    def __init__(self) -> None:
        self._tails: dict[str, _Tail] = {}
        self._oldest_first: deque[tuple[str, _Tail, int]] = deque()
        self._bytes = 0
        self._listeners: dict[str, dict[anyio.Event, int]] = {}  # each with its cursor

    def extend(self, session_id: str, events: Sequence[StoredEvent]) -> None:
        tail = self._tails.get(session_id)
        if tail is None or tail.head + 1 != events[0].sequence:
            tail = self._tails[session_id] = _Tail()
        tail.head = events[-1].sequence
        for event in events:
            tail.events[event.sequence] = event
            self._oldest_first.append((session_id, tail, event.sequence))
            self._bytes += len(event.data) + _OVERHEAD_BYTES
        while self._bytes > BUDGET_BYTES:
            owner, tail, sequence = self._oldest_first.popleft()
            self._bytes -= len(tail.events.pop(sequence).data) + _OVERHEAD_BYTES
            if not tail.events and self._tails.get(owner) is tail:
                del self._tails[owner]
        self._wake(session_id)

    def drop(self, session_id: str, head: float = math.inf) -> None:
        """With `head`, where the log now ends, a listener that is already there sleeps on."""
        self._tails.pop(session_id, None)
        self._wake(session_id, head)

    def clear(self) -> None:
        self._tails.clear()

    def cursors(self) -> dict[str, int]:
        """For each session that is listened to, where its slowest listener is."""
        return {session_id: min(listeners.values()) for session_id, listeners in self._listeners.items()}

    def head(self, session_id: str) -> int | None:
        tail = self._tails.get(session_id)
        return tail.head if tail else None

    def read(self, session_id: str, after: int, limit: int, max_bytes: int) -> list[StoredEvent] | None:
        """None if they are no longer here."""
        tail = self._tails.get(session_id)
        if tail is None or (after < tail.head and after + 1 not in tail.events):
            return None
        return take(
            map(tail.events.__getitem__, range(after + 1, min(tail.head, after + limit) + 1)), max_bytes
        )

    @contextmanager
    def listen(self, session_id: str, after: int) -> Iterator[anyio.Event]:
        changed = anyio.Event()
        listeners = self._listeners.setdefault(session_id, {})
        listeners[changed] = after
        try:
            yield changed
        finally:
            del listeners[changed]
            if not listeners:
                del self._listeners[session_id]

    def _wake(self, session_id: str, head: float = math.inf) -> None:
        for changed, after in self._listeners.get(session_id, {}).items():
            if after < head:
                changed.set()
