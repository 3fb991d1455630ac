"""Adds up what a session uses, and holds it against budgets."""

import time
from collections.abc import Callable

from sandlot import v1 as pb
from sandlot_server.models.prices import Prices
from sandlot_server.sessions.writing.log import Log

_REPORTED = ("input_tokens", "cached_input_tokens", "output_tokens", "cost_usd")


def total(*parts: pb.Usage) -> pb.Usage:
    """A field that no part has stays absent."""
    result = pb.Usage(tool_calls=sum(part.tool_calls for part in parts))
    for name in _REPORTED:
        if values := [getattr(part, name) for part in parts if part.HasField(name)]:  # type: ignore[arg-type]
            setattr(result, name, round(sum(values), 10))
    if nanoseconds := sum(part.working_time.ToNanoseconds() for part in parts):
        result.working_time.FromNanoseconds(nanoseconds)
    return result


def difference(now: pb.Usage, before: pb.Usage) -> pb.Usage:
    """Without the time."""
    result = pb.Usage(tool_calls=now.tool_calls - before.tool_calls)
    for name in _REPORTED:
        if now.HasField(name):  # type: ignore[arg-type]
            setattr(result, name, getattr(now, name) - getattr(before, name))
    return result


def passed(budget: pb.Budget, used: pb.Usage, *, or_reached: bool = False) -> str:
    """Which bound the usage has passed, in words; empty if none."""
    seconds = used.working_time.ToNanoseconds() / 1e9
    bounds = {
        "max_cost_usd": (budget.max_cost_usd, used.cost_usd),
        "max_tokens": (budget.max_tokens, used.input_tokens + used.output_tokens),
        "max_working_time": (budget.max_working_time.ToNanoseconds() / 1e9, seconds),
        "max_tool_calls": (budget.max_tool_calls, used.tool_calls),
    }
    for name, (bound, value) in bounds.items():
        spent = or_reached and value == bound and name != "max_tool_calls"  # a turn may need no tool
        if budget.HasField(name) and (value > bound or spent):  # type: ignore[arg-type]
            return f"{name} is {bound:g}, and it has used {value:g}"
    return ""


class Meter:
    def __init__(self, log: Log, prices: Prices, earlier: pb.Usage) -> None:
        self.unpriced_model: str | None = None  # of a call in this turn whose cost is unknown
        self.on_change: Callable[[], None] = lambda: None
        self._log = log
        self._prices = prices
        self._turn_id = ""
        self._earlier = total(earlier)  # all but the running turn
        self._settled = pb.Usage()
        self._provisional = pb.Usage()  # since the agent last gave its own total
        self._calls = 0  # to the model, since then
        self._counted_earlier = pb.Usage()  # provisional figures that have moved to `_earlier`
        self._working_since: int | None = None

    @property
    def turn(self) -> pb.Usage:
        running = pb.Usage()
        if self._working_since is not None:
            running.working_time.FromNanoseconds(time.monotonic_ns() - self._working_since)
        return total(self._settled, self._provisional, running)

    @property
    def session(self) -> pb.Usage:
        return total(self._earlier, self.turn)

    def begin_turn(self, turn_id: str) -> None:
        self._roll_over()
        self._turn_id, self.unpriced_model = turn_id, None

    def end_turn(self) -> pb.Usage:
        self.set_working(False)
        used = self.turn
        self._publish()
        self._roll_over()
        self._turn_id = ""
        return used

    def set_working(self, working: bool) -> None:
        now = time.monotonic_ns()
        if self._working_since is not None:
            worked = self._settled.working_time.ToNanoseconds() + now - self._working_since
            self._settled.working_time.FromNanoseconds(worked)
        self._working_since = now if working else None

    def count_tool_call(self) -> None:
        self._settled.tool_calls += 1
        self.on_change()

    def include(self, usage: pb.Usage) -> None:
        """What a child session has used."""
        self._settled = total(self._settled, usage)
        self._publish()

    def add(self, usage: pb.Usage, model: str) -> None:
        self._provisional = total(self._provisional, self._priced(usage, model))
        self._calls += 1
        self._publish()

    def settle(self, usage: pb.Usage, model: str) -> None:
        before = total(self._settled, self._provisional)
        final = self._priced(usage, model, max(self._calls, 1))
        for name in _REPORTED:
            if final.HasField(name):  # type: ignore[arg-type]
                setattr(final, name, max(0, getattr(final, name) - getattr(self._counted_earlier, name)))
        self._provisional.MergeFrom(final)
        self._settled = total(self._settled, self._provisional)
        self._provisional, self._counted_earlier, self._calls = pb.Usage(), pb.Usage(), 0
        if self._settled != before:
            self._publish()

    def forget_agent(self) -> None:
        """No total will come for what its process reported."""
        self._settled = total(self._settled, self._provisional)
        self._provisional, self._counted_earlier, self._calls = pb.Usage(), pb.Usage(), 0

    def _roll_over(self) -> None:
        self._earlier = self.session
        self._counted_earlier = total(self._counted_earlier, self._provisional)
        self._settled, self._provisional = pb.Usage(), pb.Usage()

    def _priced(self, usage: pb.Usage, model: str, calls: int = 1) -> pb.Usage:
        priced = total(usage)
        if self._prices.configured(model) or not usage.HasField("cost_usd"):
            counted = usage.HasField("input_tokens") or usage.HasField("output_tokens")
            if counted and (cost := self._prices.cost(usage, model, calls)) is not None:
                priced.cost_usd = cost
        self.unpriced_model = None if priced.HasField("cost_usd") else model
        return priced

    def _publish(self) -> None:
        update = pb.UsageUpdate(turn=self.turn if self._turn_id else None, session=self.session)
        self._log.emit(self._turn_id, usage_updated=update)
        self.on_change()
