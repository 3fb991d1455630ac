"""Real agents behind the relay, with a model that fails as hosted ones do."""

import pytest

from sandlot import v1 as pb
from sandlot_server.models.scripted import INPUT_TOKENS
from tests.support.driver import ALLOW_ALL, select

OTHERS = ["claude", "codex", "opencode", "pi", "gemini"]
every_agent = pytest.mark.parametrize(
    "agent", ["builtin", *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)]
)
HALF = "It is safe to delete the folder on"


def retries(result):
    return [notice for notice in result.all("notice") if notice.kind == pb.Notice.RETRY]


def messages(result):
    return [(pb.Item.Status.Name(i.status), i.agent_message.text) for i in result.items("agent_message")]


@every_agent
def test_faults_before_the_first_byte(server_with, agent):
    session = server_with("[limits]\nstall_seconds = 20\nmodel_retry_seconds = 30").session(agent)

    result = session.run("OUTAGE 1 drop\nOUTAGE 2 503\nSAY through")
    assert (result.outcome, result.text) == ("COMPLETED", "through")
    assert [notice.detail.attempt for notice in retries(result)] == [2, 3]
    assert result.turn.usage.input_tokens == INPUT_TOKENS

    result = session.run("RATE_LIMIT 7200")
    assert (result.outcome, result.turn.error.retryable, retries(result)) == ("FAILED RATE_LIMIT", True, [])
    assert result.turn.error.retry_after.ToSeconds() == pytest.approx(7200, abs=2)

    for prompt, outcome, words in [
        ("QUOTA", "FAILED RATE_LIMIT", "quota is used up"),
        ("OUTAGE 9 404", "FAILED PROVIDER", "check the model's name"),
        ("OUTAGE 9 401", "FAILED AUTH", "The endpoint scripted"),
    ]:
        result = session.run(prompt)
        assert (result.outcome, result.turn.error.retryable, retries(result)) == (outcome, False, [])
        assert words in result.turn.error.message
        assert result.text == ""

    turn = session.start("RATE_LIMIT 25\nSAY too late")
    assert session.wait_for("notice", lambda n: n.kind == n.RETRY, turn=turn).detail.delay.seconds >= 24
    session.call("CancelTurn", turn_id=turn.id)
    assert session.finish(turn).outcome == "CANCELLED"
    assert session.ask("SAY next") == "next"


@every_agent
def test_a_reply_that_did_not_finish_is_never_completed(server, agent):
    session = server.session(agent)
    for fault in "BREAK", "CUT", "ERROR":
        result = session.run(f"SAY {HALF}\n{fault} 1\nSAY  Mondays")
        said = messages(result)
        assert ("COMPLETED", HALF) not in said, fault
        if result.outcome == "COMPLETED":  # the agent called again
            assert said[-1] == ("COMPLETED", result.turn.output_text), fault
            assert said[-1][1].count(HALF) <= 1 and said[-1][1].endswith("Mondays"), fault
        else:
            assert (result.outcome, result.turn.error.retryable) == ("FAILED PROVIDER", True), fault

    result = session.run(f"SAY {HALF}\nMAX_TOKENS")
    assert result.outcome == "LIMIT_REACHED LIMIT"
    assert {status for status, _ in messages(result)} == {"FAILED"}
    assert session.ask("SAY next") == "next"


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["builtin", *OTHERS])
@pytest.mark.parametrize("fault", ["BREAK", "CUT"])
def test_a_reply_that_breaks_off_each_time_fails_the_turn(server, agent, fault):
    result = server.session(agent).run(f"SAY {HALF}\n{fault}")
    assert (result.outcome, result.turn.error.retryable) == ("FAILED PROVIDER", True)
    assert {status for status, _ in messages(result)} == {"FAILED"}


@every_agent
def test_spend_is_counted_and_budgets_are_kept(server, agent):
    session = server.session(agent, model="claude-sonnet-4-6")
    turn = session.start("RUN true")
    session.wait_for("permission_requested", turn=turn)
    session.call("CancelTurn", turn_id=turn.id)
    assert session.finish(turn).turn.usage.input_tokens == INPUT_TOKENS

    result = session.run("USAGE 5000 0 0 10\nSAY paid for", budget={"max_tokens": 100})
    assert (result.outcome, result.turn.output_text) == ("LIMIT_REACHED LIMIT", "paid for")

    result = session.run("USAGE none\nRUN true\nSAY unmetered", budget={"max_tokens": 10_000})
    assert (result.outcome, result.text) == ("LIMIT_REACHED LIMIT", "")
    assert "max_tokens cannot be kept, since the endpoint scripted" in result.turn.error.message


def test_a_wait_for_the_provider_is_no_stall(server_with):
    session = server_with("[limits]\nstall_seconds = 4").session("builtin")
    session.run("SAY warm")
    assert session.ask("RATE_LIMIT 5\nSAY waited") == "waited"


def test_the_retry_policy_keeps_to_retry_after(server_with):
    policy = {"max_retries": 1, "initial_backoff": {"nanos": 1000}, "fallbacks": [{"model": "other"}]}
    session = server_with("[limits]\nmodel_retry_seconds = 0").session("builtin", retry_policy=policy)
    [notice] = session.run("OUTAGE 1 429 1\nSAY done").all("notice")[:1]
    assert (notice.kind, notice.detail.delay.ToMilliseconds()) == (pb.Notice.BACKOFF, 1000)
    assert session.run("RATE_LIMIT 7200").all("notice")[0].kind == pb.Notice.FALLBACK


@pytest.mark.parametrize("budget", [{"max_tool_calls": 2}, {"max_tokens": 500}], ids=str)
@pytest.mark.parametrize("owner", ["turn", pytest.param("session", marks=pytest.mark.slow)])
def test_a_budget_binds_a_detached_sub_agent(server, tmp_path, owner, budget):
    steps = ["RUN until test -e go; do sleep 0.1; done", *(f"RUN echo {n} >> ran" for n in range(10))]
    budgets = {"turn": {}, "session": {}} | {owner: {"budget": budget}}
    session = server.session("claude", cwd=tmp_path, permission_policy=ALLOW_ALL, **budgets["session"])
    result = session.run(f"AGENT {' ;; '.join(steps)}\nSAY left running", **budgets["turn"])
    assert result.outcome == "COMPLETED"
    (tmp_path / "ran").touch()
    (tmp_path / "go").touch()
    session.wait_for_state("SUSPENDED")
    assert len((tmp_path / "ran").read_text().split()) <= (0 if "max_tool_calls" in budget else 2)
    assert f"{owner}'s budget is spent" in select(session.events(), "notice")[-1].message
