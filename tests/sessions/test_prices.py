from unittest.mock import Mock

import anyio
import pytest

from sandlot import v1 as pb
from sandlot_server.models.prices import Prices
from sandlot_server.sessions.driver.agent.model_calls import ModelCalls

MODEL = "gemini-3-pro-preview"  # $2 for a million tokens, but $4 in a call of more than 200,000


@pytest.mark.parametrize(("calls", "dollars"), [(20, 2), (1, 4)])
def test_a_turns_total_is_priced_as_the_calls_that_made_it(calls, dollars):
    live = Mock(state=Mock(session=pb.Session()), services=Mock(prices=Prices({})))
    anyio.run(live.services.prices.load)
    listener = ModelCalls(live)
    for _ in range(calls):
        listener.report(pb.Usage(input_tokens=1_000_000 // calls), MODEL, is_total=False)
    listener.report(pb.Usage(input_tokens=1_000_000), MODEL, is_total=True)
    assert live.submit.call_args.args[0].usage.cost_usd == pytest.approx(dollars)
