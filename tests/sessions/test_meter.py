from unittest.mock import Mock

import anyio
import pytest

from sandlot import v1 as pb
from sandlot_server.models.prices import Prices
from sandlot_server.sessions.machine.usage import Meter

MODEL = "gemini-3-pro-preview"  # $2 for a million tokens, but $4 in a call of more than 200,000


def test_a_turns_total_is_priced_as_the_calls_that_made_it():
    anyio.run((prices := Prices({})).load)
    meter, costs = Meter(Mock(), prices, pb.Usage()), []
    for calls in (20, 1):
        meter.begin_turn("turn")
        for _ in range(calls):
            meter.add(pb.Usage(input_tokens=1_000_000 // calls), MODEL)
        meter.settle(pb.Usage(input_tokens=1_000_000), MODEL)
        costs.append(meter.end_turn().cost_usd)
    assert costs == pytest.approx([2, 4])
