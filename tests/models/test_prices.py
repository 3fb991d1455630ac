import anyio
import pytest

from sandlot_server.config import Price
from sandlot_server.models.prices import Prices
from sandlot_server.models.relay.calls import Tokens

CALL = Tokens(input=100, cache_read=40, output=20)
SONNET = "claude-sonnet-4-6"


def loaded(configured):
    anyio.run((prices := Prices(configured)).load)
    return prices


def test_list_prices_are_known_once_loaded():
    assert Prices({}).cost(CALL, [SONNET]) is None
    prices = loaded({})
    for names in [SONNET], [f"anthropic/{SONNET}"], ["an-alias", SONNET]:
        assert prices.cost(CALL, names) == pytest.approx((60 * 3 + 40 * 0.3 + 20 * 15) / 1e6)
    assert prices.cost(CALL, ["no-such-model", ""]) is None
    more_cached_than_sent = Tokens(input=10, cache_read=40, cache_write=5)
    assert prices.cost(more_cached_than_sent, [SONNET]) == pytest.approx(10 * 0.3 / 1e6)


def test_a_write_to_the_cache_has_its_own_price():
    prices = loaded({"mine": Price(1, 2, cache_write=4), "plain": Price(1, 2)})
    written = Tokens(input=50_000, cache_write=50_000)
    costs = [prices.cost(written, [model]) for model in (SONNET, "mine", "plain")]
    assert costs == pytest.approx([0.1875, 0.2, 0.05])
    for_an_hour = Tokens(input=50_000, cache_write=50_000, cache_write_1h=50_000)
    assert prices.cost(for_an_hour, [SONNET]) == pytest.approx(0.3)


def test_many_short_calls_do_not_have_the_price_of_a_long_one():
    costs = [loaded({}).cost(Tokens(1_000_000), ["gemini-3-pro-preview"], calls) for calls in (1, 20)]
    assert costs == pytest.approx([4, 2])


def test_configured_prices_come_first_and_a_reported_cost_second():
    prices = loaded({SONNET.upper(): Price(1, 2, cached_input=0), "mine": Price(1, 2)})
    assert prices.cost(CALL, [SONNET]) == pytest.approx(100 / 1e6)
    assert prices.cost(CALL, ["gateway/mine"]) == pytest.approx(140 / 1e6)
    assert prices.cost(Tokens(100, cost_usd=7), ["mine"]) == pytest.approx(100 / 1e6)
    assert prices.cost(Tokens(100, cost_usd=0), ["gpt-4o"]) == 0
