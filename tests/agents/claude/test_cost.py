"""Claude Code keeps a running total of cost, and makes a price up for a model that it does not know."""

import pytest

from tests.agents.test_model_apis import GPT_4O_CALL_USD
from tests.support.driver import ALLOW_ALL


def test_what_it_spent_before_it_was_resumed_does_not_count_against_a_turn(server):
    session = server.session("claude", permission_policy=ALLOW_ALL)
    cost = session.run("RUN true").turn.usage.cost_usd
    session.call("SuspendSession")
    result = session.run("RUN true", budget={"max_cost_usd": cost * 1.1})
    assert (result.outcome, result.turn.usage.cost_usd) == ("COMPLETED", pytest.approx(cost))


def test_a_model_that_it_does_not_know_has_its_list_price_or_none(start_server):
    session = start_server().session("claude", model="gpt-4o", permission_policy=ALLOW_ALL)
    assert session.run("RUN true").turn.usage.cost_usd == pytest.approx(2 * GPT_4O_CALL_USD)
    session.update(model="nobody-knows")
    assert not session.run("RUN true").turn.usage.HasField("cost_usd")
    result = session.run("RUN true\nHANG", budget={"max_cost_usd": 100})
    assert result.outcome == "LIMIT_REACHED LIMIT"
    assert "'nobody-knows' is unknown" in result.turn.error.message
