"""Reports from the ledger."""

import json
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta

import anyio

from sandlot import v1 as pb
from sandlot_server.errors import InvalidArgument, suggest
from sandlot_server.store.contract import Amounts, Store

_COLUMNS = {
    "project": "project",
    "key": "payer",
    "agent": "agent",
    "model": "model",
    "day": "day",
    "label": "labels",
}
_END_NS = 100_000 * 86_400 * 10**9  # a whole day, far ahead
_LARGEST = 1 << 62

Group = tuple[str, str]  # a name of _COLUMNS, and for a label its name, if only one is meant


def read_groups(given: Sequence[str]) -> list[Group]:
    groups = []
    for text in (each.strip() for texts in given for each in texts.split(",")):
        word, _, label = text.partition(":") if ":" in text else text.partition(".")
        name = word.lower().removesuffix("s")
        if name not in _COLUMNS or (label and name != "label"):
            remedy = suggest(text, [*_COLUMNS, "label:NAME"])
            raise InvalidArgument("BAD_FILTER", f"group_by cannot be {text[:100]!r}. {remedy}")
        groups.append((name, label))
    return list(dict.fromkeys(groups))


async def report(
    store: Store, project: str | None, request: pb.GetUsageRequest, groups: Sequence[Group]
) -> pb.UsageReport:
    """With all its rows."""
    start_ns = min(max(request.start_time.ToNanoseconds(), 0), _END_NS)
    end_ns = min(request.end_time.ToNanoseconds(), _END_NS) if request.HasField("end_time") else _END_NS
    if end_ns < start_ns:
        raise InvalidArgument("BAD_RANGE", "end_time is before start_time. Swap them.")
    names = list(dict.fromkeys(name for name, _ in groups))
    sums = await store.sum_spend(project, start_ns, end_ns, [_COLUMNS[name] for name in names])
    return await anyio.to_thread.run_sync(
        _fold, sums, names, {label for name, label in groups if name == "label"}
    )


async def this_month(store: Store, project: str) -> pb.Usage:
    start = datetime.now(UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    [(_, amounts)] = await store.sum_spend(project, int(start.timestamp()) * 10**9, _END_NS, [])
    return _usage(amounts)


def _fold(
    sums: Sequence[tuple[tuple[str | int, ...], Amounts]], names: list[str], labels: set[str]
) -> pb.UsageReport:
    def shown(name: str, value: str | int) -> object:
        if name == "label":
            return tuple(pair for pair in json.loads(str(value)).items() if "" in labels or pair[0] in labels)
        return (date(1970, 1, 1) + timedelta(int(value))).isoformat() if name == "day" else value

    total, groups = Amounts(), dict[tuple[object, ...], Amounts]()
    for values, amounts in sums:
        key = tuple(map(shown, names, values))
        total, groups[key] = total.plus(amounts), groups.get(key, Amounts()).plus(amounts)
    result = pb.UsageReport(total=_usage(total), unpriced_tokens=_count(total.unpriced_tokens))
    for key in sorted(groups) if names else ():
        row = result.rows.add(usage=_usage(groups[key]), unpriced_tokens=_count(groups[key].unpriced_tokens))
        for name, value in zip(names, key, strict=True):
            if isinstance(value, tuple):
                row.labels.update(dict(value))
            else:
                setattr(row, name, value)
    return result


def _usage(amounts: Amounts) -> pb.Usage:
    names = ("input_tokens", "cached_input_tokens", "output_tokens", "tool_calls")
    used = pb.Usage(**{name: _count(getattr(amounts, name)) for name in names})  # type: ignore[arg-type]
    if amounts.cost_usd or not 0 < amounts.unpriced_tokens >= amounts.input_tokens + amounts.output_tokens:
        used.cost_usd = max(round(amounts.cost_usd, 10), 0)
    used.working_time.FromNanoseconds(_count(amounts.working_ns))
    return used


def _count(value: int) -> int:
    return min(max(value, 0), _LARGEST)
