"""What model calls cost: by the operator's prices, else by the list prices that genai-prices ships."""

from collections.abc import Callable, Mapping

import anyio.to_thread

from sandlot import v1 as pb
from sandlot_server.config import Price

_ListPrice = Callable[[str, int, int, int], float | None]


class Prices:
    def __init__(self, configured: Mapping[str, Price]) -> None:
        self._configured = {model.lower(): price for model, price in configured.items()}
        self._list_price: _ListPrice | None = None

    async def load(self) -> None:
        """Makes list prices known. Nothing is downloaded."""
        if self._list_price is None:
            self._list_price = await anyio.to_thread.run_sync(_load_list_prices)

    def configured(self, model: str) -> bool:
        return any(name in self._configured for name in _names(model))

    def cost(self, usage: pb.Usage, model: str, calls: int = 1) -> float | None:
        """In US dollars; None if the model has no price, or the usage no tokens.

        A total of several `calls` is priced as that many average ones, since only a long call costs extra.
        """
        if not (usage.HasField("input_tokens") or usage.HasField("output_tokens")):
            return None
        sent, produced = max(usage.input_tokens, 0), max(usage.output_tokens, 0)
        cached = min(max(usage.cached_input_tokens, 0), sent)
        for name in _names(model):
            if price := self._configured.get(name):
                cached_rate = price.input if price.cached_input is None else price.cached_input
                return ((sent - cached) * price.input + cached * cached_rate + produced * price.output) / 1e6
        average = sent // calls, cached // calls, produced // calls
        for name in _names(model):
            if self._list_price and (cost := self._list_price(name, *average)) is not None:
                return cost * calls
        return None


def _names(model: str) -> tuple[str, str]:
    """Some agents and gateways write `provider/model`."""
    return model.lower(), model.lower().rpartition("/")[2]


def _load_list_prices() -> _ListPrice:
    from genai_prices import Usage, calc_price

    def list_price(model: str, sent: int, cached: int, produced: int) -> float | None:
        usage = Usage(input_tokens=sent, cache_read_tokens=cached, output_tokens=produced)
        try:
            return float(calc_price(usage, model).total_price)
        except LookupError:
            return None

    list_price("claude-sonnet-4-5", 1, 0, 1)  # the first call builds the tables
    return list_price
