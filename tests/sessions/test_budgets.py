import pytest

from sandlot import v1 as pb
from tests.support.driver import ALLOW_ALL, refused

SPENT = "LIMIT_REACHED LIMIT"


def test_usage_adds_up_and_what_the_agent_does_not_report_is_absent(server):
    session = server.session()
    silent = session.run("SAY hello").turn.usage
    assert [field.name for field, _ in silent.ListFields()] == ["working_time"]
    session.ask("USAGE 100 20 40 0.25")
    session.call("SuspendSession")
    second = session.run("USAGE 10 2 0 0.5\nRUN true").turn.usage
    assert (second.input_tokens, second.cost_usd, second.tool_calls) == (10, 0.5, 1)
    total = session.get().usage
    assert (total.input_tokens, total.cached_input_tokens, total.output_tokens) == (110, 40, 22)
    assert total.cost_usd == 0.75


@pytest.mark.parametrize(
    ("budget", "within", "beyond"),
    [
        ({"max_tokens": 100}, "USAGE 90 10", "USAGE 90 11"),
        ({"max_cost_usd": 0.5}, "USAGE 1 1 0 0.5", "USAGE 1 1 0 0.51\nHANG"),
        ({"max_tool_calls": 1}, "RUN true", "RUN true\nRUN true\nHANG"),
        ({"max_tool_calls": 0}, "SAY no tool", "PERMIT"),
    ],
)
def test_a_turn_may_reach_its_budget_but_not_pass_it(server, budget, within, beyond):
    session = server.session()
    assert session.run(within, budget=budget).outcome == "COMPLETED"
    result = session.run(beyond, budget=budget)
    assert result.outcome == SPENT
    assert f"The turn's budget is spent: {next(iter(budget))}" in result.turn.error.message
    assert session.ask("SAY next") == "next"


def test_a_spent_session_runs_nothing_until_its_budget_is_raised(server, tmp_path):
    session = server.session(cwd=tmp_path, budget={"max_tokens": 100}, permission_policy=ALLOW_ALL)
    assert [session.run("USAGE 50 10").outcome for _ in range(2)] == ["COMPLETED", SPENT]
    session.call("SuspendSession")
    result = session.run("RUN touch ran")
    assert (result.outcome, list(tmp_path.iterdir())) == (SPENT, [])
    assert "session's budget" in result.turn.error.message
    session.update(budget={"max_tokens": 1000})
    assert session.ask("USAGE 1 0 1\nSAY again") == "again"


def test_lowering_a_budget_stops_the_running_turn(server):
    session = server.session()
    turn = session.start("USAGE 1 1 0 2\nHANG")
    session.wait_for("usage_updated", turn=turn)
    session.update(budget={"max_cost_usd": 1})
    assert session.finish(turn).outcome == SPENT


def test_time_runs_out_for_a_silent_agent_but_not_while_a_person_is_asked(server):
    budget = {"max_working_time": {"seconds": 2}}
    waiting = server.session()
    turn = waiting.start("PERMIT", budget=budget)
    request = waiting.wait_for("permission_requested", turn=turn)

    result = server.session().run("HANG", budget=budget)
    assert result.outcome == SPENT
    assert result.turn.usage.working_time.seconds >= 2
    waiting.resolve(request, "ALLOW_ONCE")
    assert waiting.finish(turn).outcome == "COMPLETED"


def test_a_cost_budget_is_not_ignored_when_the_price_is_unknown(server):
    result = server.session().run("USAGE 1 1", budget={"max_cost_usd": 5})
    assert result.outcome == SPENT
    assert "'small'" in result.turn.error.message
    assert "[prices]" in result.turn.error.message


@pytest.mark.parametrize(
    "budget",
    [{"max_tokens": -1}, {"max_cost_usd": float("nan")}, {"max_working_time": {"seconds": -1}}],
    ids=str,
)
def test_a_senseless_budget_is_refused(server, budget):
    with refused("INVALID_ARGUMENT", "BAD_SETTING", saying=f"budget.{next(iter(budget))}"):
        server.session(budget=budget)
    with refused("INVALID_ARGUMENT", "BAD_SETTING"):
        server.session().start("SAY hello", budget=pb.Budget(**budget))
