"""Sums of usage, and how they stand against a budget."""

from sandlot import v1 as pb

REPORTED = ("input_tokens", "cached_input_tokens", "output_tokens", "cost_usd")
_LARGEST = 1 << 62  # whatever an agent claims, a sum fits its field


def total(*parts: pb.Usage) -> pb.Usage:
    """A field that no part has stays absent."""
    result = pb.Usage(tool_calls=sum(part.tool_calls for part in parts))
    for name in REPORTED:
        if values := [getattr(part, name) for part in parts if part.HasField(name)]:  # type: ignore[arg-type]
            setattr(result, name, min(max(0, round(sum(values), 10)), _LARGEST))
    if nanoseconds := sum(part.working_time.ToNanoseconds() for part in parts):
        result.working_time.FromNanoseconds(nanoseconds)
    return result


def difference(now: pb.Usage, before: pb.Usage) -> pb.Usage:
    """Without the time."""
    result = pb.Usage(tool_calls=now.tool_calls - before.tool_calls)
    for name in REPORTED:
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
