"""Finds the end of a log that is worth showing to someone who joins, without reading all of it."""

from contextlib import aclosing

from sandlot import aio
from sandlot import v1 as pb

TURNS = 3
MAX_EVENTS = 300


async def recent(session: aio.Session) -> tuple[list[pb.Event], int]:
    """Events without deltas, and the sequence after which to watch."""
    events: list[pb.Event] = []
    start = end = session.info.last_sequence
    step = MAX_EVENTS
    while start and len(events) < MAX_EVENTS and len(_turn_starts(events)) < TURNS:
        stop, start, step = start, max(start - step, 0), step * 3
        earlier = []
        async with aclosing(session.events(after=start, skip_deltas=True)) as found:
            async for event in found:
                if event.sequence > stop:
                    break
                earlier.append(event)
        events = earlier + events
    starts = _turn_starts(events)
    events = events[starts[-TURNS] if len(starts) >= TURNS else 0 :][-MAX_EVENTS:]
    done = {event.item_completed.id for event in events}
    for at, event in enumerate(events):  # a message that still streams is only in its deltas
        if event.item_started.HasField("agent_message") and event.item_started.id not in done:
            return events[:at], event.sequence - 1
    return events, end


def _turn_starts(events: list[pb.Event]) -> list[int]:
    return [at for at, event in enumerate(events) if event.HasField("turn_started")]
