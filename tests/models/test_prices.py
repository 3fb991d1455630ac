import anyio
import pytest

from sandlot import v1 as pb
from sandlot_server.config import Price
from sandlot_server.models.prices import Prices

USAGE = pb.Usage(input_tokens=100, cached_input_tokens=40, output_tokens=20)


def test_list_prices_are_known_once_loaded():
    prices = Prices({})
    assert prices.cost(USAGE, "claude-sonnet-4-5") is None
    anyio.run(prices.load)
    for model in "claude-sonnet-4-5", "anthropic/claude-sonnet-4-5":
        assert prices.cost(USAGE, model) == pytest.approx((60 * 3 + 40 * 0.3 + 20 * 15) / 1e6)
    assert prices.cost(USAGE, "no-such-model") is None
    assert prices.cost(USAGE, "") is None
    assert prices.cost(pb.Usage(), "claude-sonnet-4-5") is None
    more_cached_than_sent = pb.Usage(input_tokens=10, cached_input_tokens=40)
    assert prices.cost(more_cached_than_sent, "claude-sonnet-4-5") == pytest.approx(10 * 0.3 / 1e6)


def test_many_short_calls_do_not_have_the_price_of_a_long_one():
    prices, usage = Prices({}), pb.Usage(input_tokens=1_000_000)
    anyio.run(prices.load)
    assert [prices.cost(usage, "gemini-3-pro-preview", calls) for calls in (1, 20)] == pytest.approx([4, 2])


def test_configured_prices_win():
    prices = Prices({"Claude-Sonnet-4-5": Price(1, 2, cached_input=0), "mine": Price(1, 2)})
    anyio.run(prices.load)
    assert prices.cost(USAGE, "claude-sonnet-4-5") == pytest.approx(100 / 1e6)
    assert prices.cost(USAGE, "gateway/mine") == pytest.approx(140 / 1e6)
    assert prices.configured("gateway/mine")
    assert not prices.configured("gpt-5")
