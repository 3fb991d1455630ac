"""Adds up what a session uses, and holds it against budgets."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from sandlot import v1 as pb
from sandlot_server.models.prices import Prices
from sandlot_server.models.relay.calls import Call, Ending, Tokens
from sandlot_server.sessions.log.writer import Log

_REPORTED = ("input_tokens", "cached_input_tokens", "output_tokens", "cost_usd")


@dataclass
class Gaps:
    """What is not known of a turn's usage."""

    unpriced_model: str | None = None  # of a call whose cost is unknown
    unreported: str = ""  # who left out the usage of a call


@dataclass
class Allowance:
    """An ended turn's budget, which still binds the work that it left running."""

    budget: pb.Budget
    used: pb.Usage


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


def objection(budget: pb.Budget, used: pb.Usage, gaps: Gaps, *, or_reached: bool = False) -> str:
    """Why work under this budget must stop, to follow "The turn's"; empty if it may go on."""
    if bound := passed(budget, used, or_reached=or_reached):
        return f"budget is spent: {bound}."
    for name in ("max_cost_usd", "max_tokens"):
        if gaps.unreported and budget.HasField(name):
            return (
                f"{name} cannot be kept, since {gaps.unreported} reported no usage. "
                "Bound the work by max_tool_calls or max_working_time instead."
            )
    if gaps.unpriced_model is not None and budget.HasField("max_cost_usd"):
        return (
            f"max_cost_usd cannot be kept, since the price of the model {gaps.unpriced_model!r} is "
            "unknown. Add it under [prices] in the server's config file, or use max_tokens."
        )
    return ""


class Meter:
    """Counts the relay's calls. `add` and `settle` take the figures of an agent that has no endpoint."""

    def __init__(self, log: Log, prices: Prices, earlier: pb.Usage) -> None:
        self.gaps = Gaps()
        self.allowances: dict[str, Allowance] = {}  # by turn
        self.on_change: Callable[[], None] = lambda: None
        self._log = log
        self._prices = prices
        self._turn_id = ""
        self._earlier = total(earlier)  # all but the running turn
        self._settled = pb.Usage()
        self._provisional = pb.Usage()  # since the agent last gave its own total
        self._unlisted: set[str] = set()  # the relay's models that no price list has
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
        self._turn_id, self.gaps = turn_id, Gaps()

    def end_turn(self) -> pb.Usage:
        self.set_working(False)
        used = self.turn
        self._publish()
        self._roll_over()
        self._turn_id = ""
        return used

    def carry_over(self, turn: pb.Turn, still_working: Collection[str]) -> None:
        """Keeps the budgets of the turn that has just ended, and of earlier ones whose work goes on."""
        self.allowances = {key: each for key, each in self.allowances.items() if key in still_working}
        self.allowances[turn.id] = Allowance(turn.budget, total(turn.usage))

    def set_working(self, working: bool) -> None:
        now = time.monotonic_ns()
        if self._working_since is not None:
            worked = self._settled.working_time.ToNanoseconds() + now - self._working_since
            self._settled.working_time.FromNanoseconds(worked)
        self._working_since = now if working else None

    def count_tool_call(self, origin: str) -> None:
        """`origin` is the turn that set the work going."""
        self._settled.tool_calls += 1
        if allowance := self.allowances.get(origin):
            allowance.used.tool_calls += 1
        self.on_change()

    def include(self, usage: pb.Usage) -> None:
        """What a child session has used."""
        self._settled = total(self._settled, usage)
        self._publish()

    def add_call(self, call: Call, endpoint: str, *, agent_may_price: bool) -> None:
        if tokens := call.tokens:
            used = pb.Usage(
                input_tokens=tokens.input,
                cached_input_tokens=tokens.cache_read,
                output_tokens=tokens.output,
                cost_usd=self._prices.cost(tokens, [call.model, call.answered_by]),
            )
            if not used.HasField("cost_usd"):
                self._unlisted.add(call.model)
                self.gaps.unpriced_model = self.gaps.unpriced_model if agent_may_price else call.model
            self._charge_background(used)
            self.include(used)
        elif call.ending in (Ending.WHOLE, Ending.TRUNCATED):  # usage comes last, so a cut reply has none
            self.gaps.unreported = f"the endpoint {endpoint}"

    def left_by_relay(self, usage: pb.Usage, model: str) -> pb.Usage | None:
        """Of an agent's own figures, only the cost of a model that is newer than the price list counts."""
        if not any(name in model for name in self._unlisted):
            return None
        return pb.Usage(cost_usd=usage.cost_usd) if usage.HasField("cost_usd") else pb.Usage()

    def add(self, usage: pb.Usage, model: str) -> None:
        priced = self._priced(usage, model)
        self._charge_background(priced)
        self._provisional = total(self._provisional, priced)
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

    def _charge_background(self, used: pb.Usage) -> None:
        """A model call does not say whose work it is. During a turn it counts as that turn's."""
        if not self._turn_id:
            for allowance in self.allowances.values():
                allowance.used = total(allowance.used, used)

    def _roll_over(self) -> None:
        self._earlier = self.session
        self._counted_earlier = total(self._counted_earlier, self._provisional)
        self._settled, self._provisional = pb.Usage(), pb.Usage()

    def _priced(self, usage: pb.Usage, model: str, calls: int = 1) -> pb.Usage:
        priced = total(usage)
        if usage.HasField("input_tokens") or usage.HasField("output_tokens"):
            tokens = Tokens(
                input=max(usage.input_tokens, 0),
                output=max(usage.output_tokens, 0),
                cache_read=max(usage.cached_input_tokens, 0),
                cost_usd=usage.cost_usd if usage.HasField("cost_usd") else None,
            )
            if (cost := self._prices.cost(tokens, [model], calls)) is not None:
                priced.cost_usd = cost
        self.gaps.unpriced_model = None if priced.HasField("cost_usd") else model
        return priced

    def _publish(self) -> None:
        update = pb.UsageUpdate(turn=self.turn if self._turn_id else None, session=self.session)
        self._log.emit(self._turn_id, usage_updated=update)
        self.on_change()
