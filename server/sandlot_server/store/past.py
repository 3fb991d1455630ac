"""Fills the ledger and the inbox from the logs of a store that had neither. Part of its migration."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from sandlot import v1 as pb
from sandlot_server.store.contract import Amounts, Kind, Spend
from sandlot_server.store.index import PAYLOAD_NUMBERS, spend_row

SESSIONS = "SELECT position, id FROM sessions WHERE id NOT LIKE '~%' ORDER BY position DESC"
_PAYLOADS = tuple(PAYLOAD_NUMBERS[name] for name in ("session_updated", "usage_updated"))
EVENTS = f"SELECT data FROM events WHERE payload IN {_PAYLOADS} AND session = {{}} ORDER BY sequence"
OPEN_REQUESTS = f"""SELECT r.session, r.first_sequence, e.data FROM resources r
    JOIN events e ON e.session = r.session AND e.sequence = r.first_sequence
    WHERE r.open AND r.kind >= {Kind.PERMISSION_REQUEST}"""
_DELEGATED_TURN = "task"


def inbox_row(session: int, sequence: int, data: bytes) -> tuple[Any, ...]:
    return "default", pb.Event.FromString(data).time.ToNanoseconds(), session, sequence


class PastSpend:
    """Give it the sessions newest first, so that each child comes before its parent."""

    def __init__(self) -> None:
        self._passed_up: dict[str, list[Amounts]] = defaultdict(list)  # by parent, whose usage has them too

    def rows(self, session_id: str, stored: Iterable[bytes]) -> Iterator[tuple[Any, ...]]:
        events = list(map(pb.Event.FromString, stored))
        # A fork or an import begins with copies of events, from before it was made.
        created = max(event.session_updated.create_time.ToNanoseconds() for event in events)
        priced = {event.turn_id for event in events if event.usage_updated.turn.HasField("cost_usd")}
        session, before, entries = pb.Session(), Amounts(), []
        for event in events:
            if event.HasField("session_updated"):
                session = event.session_updated
                continue
            total = _amounts(event.usage_updated.session)
            gained, before = total.plus(_negative(before)), total
            if not (event.turn_id in priced or gained.cost_usd):
                gained = gained._replace(unpriced_tokens=gained.input_tokens + gained.output_tokens)
            if event.time.ToNanoseconds() >= created:
                entries.append(
                    Spend(
                        event.time.ToNanoseconds(), "", session.agent, session.model, session.labels, gained
                    )
                )
                if session.parent_session_id and event.turn_id == _DELEGATED_TURN:
                    self._passed_up[session.parent_session_id].append(gained._replace(working_ns=0))
        # Each is taken from the entry that has the same tokens, or else from the last.
        for owed in self._passed_up.pop(session_id, ()):
            alike = [at for at, it in enumerate(entries) if it.amounts[:3] == owed[:3]]
            for at in alike[:1] or range(len(entries))[-1:]:
                entries[at] = entries[at]._replace(amounts=entries[at].amounts.plus(_negative(owed)))
        for entry in entries:
            amounts = entry.amounts._replace(cost_usd=round(entry.amounts.cost_usd, 10))
            if any(amounts):
                unpriced = max(min(amounts.unpriced_tokens, amounts.input_tokens + amounts.output_tokens), 0)
                yield spend_row(
                    session_id, entry._replace(amounts=amounts._replace(unpriced_tokens=unpriced))
                )


def _amounts(used: pb.Usage) -> Amounts:
    tokens = used.input_tokens, used.cached_input_tokens, used.output_tokens
    return Amounts(*tokens, 0, used.tool_calls, used.working_time.ToNanoseconds(), used.cost_usd)


def _negative(amounts: Amounts) -> Amounts:
    return Amounts._make(-each for each in amounts)
