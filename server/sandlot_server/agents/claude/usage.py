"""What Claude Code's model calls use: an estimate after each, for budgets, and its total after a turn."""

from collections.abc import Callable

from sandlot import v1 as pb
from sandlot_server.agents.contract import Json, Output
from sandlot_server.agents.stream_json import usage_of

AskForTotals = Callable[[Callable[[Json], None]], None]


class Usage:
    """No message has a call's cost, and no price list its newest models, so it is asked for its total."""

    def __init__(self, out: Output, ask_for_totals: AskForTotals | None) -> None:
        self._out = out
        self._ask_for_totals = ask_for_totals
        self._spent: dict[str, float] = {}  # by model, and carried over from the process that it resumed
        self._results = 0
        self._counted: dict[str, str] = {}  # the id of each sub-agent's latest message

    def resume(self) -> None:
        if self._ask_for_totals:
            self._ask_for_totals(lambda totals: self._advance(totals["session"]["model_usage"]))

    def count_call(self, counts: Json, model: str) -> None:
        usage, results = usage_of(counts), self._results

        def add(totals: Json) -> None:
            if results != self._results:  # a result came first, and has counted this call
                return
            before = sum(self._spent.values())
            self._advance(totals["session"]["model_usage"])
            if (added := sum(self._spent.values()) - before) > 0 or model in self._spent:
                usage.cost_usd = max(0, added)
            self._out.add_usage(usage, model)

        if self._ask_for_totals:
            self._ask_for_totals(add)
        else:
            self._out.add_usage(usage, model)

    def count_sub_agent_call(self, message: Json, parent: str) -> None:
        """Its output count is incomplete, but lets a budget stop a sub-agent before the result's total."""
        if self._counted.get(parent) != message["id"]:
            self._counted[parent] = message["id"]
            self.count_call(message["usage"], message["model"])

    def report_total(self, result: Json) -> None:
        self._results += 1
        self._advance(result.get("modelUsage") or {})
        for model, used in (result.get("model_usage_since_last_result") or {}).items():
            cached = used["cacheReadInputTokens"]
            usage = pb.Usage(
                input_tokens=used["inputTokens"] + used["cacheCreationInputTokens"] + cached,
                cached_input_tokens=cached,
                output_tokens=used["outputTokens"],
                cost_usd=_cost(used),
            )
            self._out.settle_usage(usage, model)

    def _advance(self, by_model: Json) -> None:
        self._spent = {model: cost for model, used in by_model.items() if (cost := _cost(used)) is not None}


def _cost(used: Json) -> float | None:
    """For a model that it does not know, it makes a price up."""
    return None if used.get("costBasis") == "unknown" else float(used["costUSD"])
