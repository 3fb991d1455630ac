"""Usage and cost mean the same for every agent. Each call to the scripted model uses the same tokens."""

import pytest

from sandlot_server.models.scripted import CACHED_INPUT_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS

TWO_CALLS = "RUN true\nSAY done"
FOUR_CALLS = "RUN true\nRUN true\nRUN true\nHANG"


def tokens(usage):
    return usage.input_tokens, usage.cached_input_tokens, usage.output_tokens


def of_calls(count):
    return count * INPUT_TOKENS, count * CACHED_INPUT_TOKENS, count * OUTPUT_TOKENS


def gained(before, after):
    return tuple(new - old for old, new in zip(tokens(before), tokens(after), strict=True))


@pytest.mark.needs("usage")
def test_each_turn_counts_its_own_calls_and_the_session_adds_them_up(session):
    before = session.get().usage
    for _ in range(2):
        usage = session.run(TWO_CALLS, "ALLOW_ONCE").turn.usage
        assert (tokens(usage), usage.tool_calls) == (of_calls(2), 1)
    assert gained(before, session.get().usage) == of_calls(4)


@pytest.mark.needs("usage")
def test_a_failed_turn_counts(session):
    result = session.run("RUN true\nFAIL 400", "ALLOW_ONCE")
    assert result.outcome == "FAILED PROVIDER"
    assert result.turn.usage.input_tokens + result.turn.usage.output_tokens == INPUT_TOKENS + OUTPUT_TOKENS


@pytest.mark.needs("cost")
def test_the_default_model_has_a_cost_for_each_turn(session):
    before = session.get().usage.cost_usd
    first, second = (session.run(TWO_CALLS, "ALLOW_ONCE").turn.usage.cost_usd for _ in range(2))
    assert 0 < first == pytest.approx(second)
    assert session.get().usage.cost_usd == pytest.approx(before + first + second)


def check_stopped_by(session, **budget):
    result = session.run(FOUR_CALLS, budget=budget)
    assert result.outcome == "LIMIT_REACHED LIMIT"
    assert f"{next(iter(budget))} is " in result.turn.error.message
    assert session.ask("SAY next") == "next"


@pytest.fixture
def allowing(session):
    session.update(permission_policy={"default_action": "ALLOW"})
    return session


@pytest.mark.needs("usage")
def test_a_budget_of_tokens_ends_a_turn(allowing):
    check_stopped_by(allowing, max_tokens=INPUT_TOKENS + OUTPUT_TOKENS + 1)


@pytest.mark.needs("cost")
def test_a_budget_of_cost_ends_a_turn(allowing):
    check_stopped_by(allowing, max_cost_usd=1e-6)


def test_a_budget_of_time_ends_a_turn(allowing):
    check_stopped_by(allowing, max_working_time={"nanos": 500_000_000})


def test_the_call_that_passes_a_budget_of_tool_calls_does_not_run(allowing, file):
    result = allowing.run(f"RUN true\nRUN touch {file}", budget={"max_tool_calls": 1})
    assert result.outcome == "LIMIT_REACHED LIMIT"
    assert allowing.ask("SAY next") == "next"
    assert not file.path.exists()
