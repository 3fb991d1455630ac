"""What model calls cost: by the operator's prices, else as reported, else by genai-prices' list prices."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import anyio.to_thread

from sandlot_server.config import Price
from sandlot_server.models.relay.calls import Tokens

_ListPrice = Callable[[str, Tokens], float | None]


class Prices:
    def __init__(self, configured: Mapping[str, Price]) -> None:
        self._configured = {model.lower(): price for model, price in configured.items()}
        self._list_price: _ListPrice | None = None

    async def load(self) -> None:
        """Makes list prices known. Nothing is downloaded."""
        if self._list_price is None:
            self._list_price = await anyio.to_thread.run_sync(_load_list_prices)

    def cost(self, tokens: Tokens, models: Sequence[str], calls: int = 1) -> float | None:
        """In US dollars, for the first of the model's names that has a price; None if none has.

        A total of several `calls` is priced as that many average ones, since only a long call costs extra.
        """
        names = [name for model in models for name in _names(model)]
        read = min(tokens.cache_read, tokens.input)
        written = min(tokens.cache_write, tokens.input - read)
        for name in names:
            if price := self._configured.get(name):
                return (
                    (tokens.input - read - written) * price.input
                    + read * (price.input if price.cached_input is None else price.cached_input)
                    + written * (price.input if price.cache_write is None else price.cache_write)
                    + tokens.output * price.output
                ) / 1e6
        if tokens.cost_usd is not None:
            return tokens.cost_usd
        average = replace(
            tokens,
            input=tokens.input // calls,
            output=tokens.output // calls,
            cache_read=read // calls,
            cache_write=written // calls,
        )
        for name in names:
            if self._list_price and (cost := self._list_price(name, average)) is not None:
                return cost * calls
        return None


def _names(model: str) -> tuple[str, str]:
    """Some agents and gateways write `provider/model`."""
    return model.lower(), model.lower().rpartition("/")[2]


def _load_list_prices() -> _ListPrice:
    from genai_prices import Usage, calc_price

    def list_price(model: str, tokens: Tokens) -> float | None:
        usage = Usage(
            input_tokens=tokens.input,
            output_tokens=tokens.output,
            cache_read_tokens=tokens.cache_read,
            cache_write_tokens=tokens.cache_write,
            cache_write_1h_tokens=min(tokens.cache_write_1h, tokens.cache_write),
            web_searches=tokens.web_searches or None,
        )
        try:
            return float(calc_price(usage, model).total_price)
        except LookupError:
            return None

    list_price("claude-sonnet-4-5", Tokens(1, 1))  # the first call builds the tables
    return list_price
