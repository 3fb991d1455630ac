"""Tokens come with the end of a prompt. Cost comes at any time, as a total for the whole session."""

from sandlot import v1 as pb
from sandlot_server.agents.acp.fields import integer, table
from sandlot_server.agents.contract import Json


class Cost:
    def __init__(self, total: float) -> None:
        self.total = total
        self._unreported: float | None = None

    def advance(self, update: Json) -> pb.Usage | None:
        """What a `usage_update` adds."""
        cost = table(update.get("cost"))
        amount = cost.get("amount")
        if cost.get("currency") != "USD" or not isinstance(amount, int | float) or amount < 0:
            return None
        # A total that falls comes from an agent that counts afresh in each process.
        added = amount - self.total if amount >= self.total else amount
        self.total, self._unreported = amount, (self._unreported or 0) + added
        return pb.Usage(cost_usd=added)

    def add_to(self, usage: pb.Usage) -> pb.Usage:
        if self._unreported is not None:
            usage.cost_usd, self._unreported = self._unreported, None
        return usage


def read_tokens(usage: Json) -> pb.Usage:
    """Agents differ on whether input includes the cache, and output the thinking. The total tells."""
    names = "inputTokens", "outputTokens", "cachedReadTokens", "cachedWriteTokens", "thoughtTokens"
    sent, made, read, written, thought = (max(integer(usage.get(name)) or 0, 0) for name in names)
    cached = read + written
    if not sent + made + cached + thought:
        return pb.Usage()
    total = integer(usage.get("totalTokens"))
    beyond = cached + thought if total is None else total - sent - made
    return pb.Usage(
        input_tokens=sent + (0 if beyond in (0, thought) and cached <= sent else cached),
        cached_input_tokens=read if "cachedReadTokens" in usage else None,
        output_tokens=made + (0 if beyond in (0, cached) and thought <= made else thought),
    )
