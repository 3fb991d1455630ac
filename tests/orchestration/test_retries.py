"""Retries and fallbacks: their rules on the scripted ACP agent, and the main cases on real agents."""

import json
import sys
from pathlib import Path

import pytest

from sandlot import v1 as pb
from sandlot_server.sessions.machine.turn.retrying import backoff_seconds
from tests.support.archives import download, upload
from tests.support.driver import ALLOW_ALL, refused
from tests.support.server import SUPPORT, install

CONFIG = f"""
[endpoints.recalling]
script = {json.dumps(str(Path(__file__).with_name("recalling.script")))}

[agents.broken]
protocol = "acp"
command = {json.dumps([sys.executable, "-SE", str(SUPPORT / "acp_agent.py")])}
env = {{ ACP_AGENT = "die" }}
"""
REAL = ["claude", "codex", "builtin"]
QUICKLY = {"initial_backoff": {"nanos": 1_000_000}}


def steps(result, kind):
    return [notice.detail for notice in result.all("notice") if notice.kind == pb.Notice.Kind.Value(kind)]


@pytest.mark.parametrize("agent", REAL)
def test_a_failed_turn_is_retried_and_what_it_did_is_not_done_again(configured, tmp_path, agent):
    policy = {"max_retries": 2, **QUICKLY}
    session = configured.session(
        agent, model="any", cwd=tmp_path, permission_policy=ALLOW_ALL, retry_policy=policy
    )

    repeated = session.run("FLAKY 1 429\nSAY at last")
    assert (repeated.outcome, repeated.turn.output_text) == ("COMPLETED", "at last")
    assert [(step.attempt, step.error.kind) for step in steps(repeated, "BACKOFF")] == [
        (2, pb.TurnError.RATE_LIMIT)
    ]

    continued = session.run("RUN echo once >> log.txt\nFLAKY 1 429\nSAY carried on")
    assert (continued.outcome, continued.turn.output_text) == ("COMPLETED", "carried on")
    assert (tmp_path / "log.txt").read_text() == "once\n"
    told = continued.items("user_message")[-1].user_message
    assert told.generated
    assert "do not start again" in told.text
    assert "Tool call (completed): echo once >> log.txt" in told.text


@pytest.mark.parametrize(("first", "second"), [("claude", "codex"), ("codex", "builtin")])
def test_another_model_and_then_another_agent_take_over(configured, first, second):
    install("codex")
    fallbacks = [{"model": "second-best"}, {"agent": second, "endpoint": "scripted", "model": "last-resort"}]
    policy = {"max_retries": 3, "fallbacks": fallbacks}
    session = configured.session(first, model="first-choice", retry_policy=policy)
    session.ask("The word is swordfish.\nSAY Noted.")

    result = session.run("FLAKY 2 403\nMODEL\nRECALL")
    assert result.turn.output_text.startswith("last-resort")
    assert "swordfish" in result.turn.output_text
    taken = [(step.choice.agent, step.choice.model) for step in steps(result, "FALLBACK")]
    assert taken == [(first, "second-best"), (second, "last-resort")]
    assert not steps(result, "BACKOFF"), "a refused key is not worth a retry"
    assert (session.get().agent, session.get().own_choice.agent) == (second, first)

    assert session.ask("MODEL").startswith("first-choice")
    assert (session.get().agent, session.get().HasField("own_choice")) == (first, False)


def test_the_agent_that_takes_over_is_told_what_the_last_one_changed(configured, tmp_path):
    policy = {"fallbacks": [{"agent": "codex", "endpoint": "recalling"}]}
    install("codex")
    session = configured.session(
        "builtin", model="any", cwd=tmp_path, permission_policy=ALLOW_ALL, retry_policy=policy
    )
    result = session.run("Tidy up.\nRUN echo once >> log.txt\nFAIL 403")
    assert result.outcome == "COMPLETED"
    assert "The task: Tidy up." in result.turn.output_text, "as its model received it"
    assert "Tool call (completed): echo once >> log.txt" in result.turn.output_text
    assert (tmp_path / "log.txt").read_text() == "once\n"


def test_retries_are_bounded_for_each_fallback_and_the_last_error_stands(configured):
    session = configured.session(
        retry_policy={"max_retries": 2, "fallbacks": [{"agent": "broken"}], **QUICKLY}
    )
    result = session.run("FAIL 500")
    assert result.outcome == "FAILED AGENT_EXITED"
    assert [step.attempt for step in steps(result, "BACKOFF")] == [2, 3]
    assert [step.attempt for step in steps(result, "FALLBACK")] == [4]


def test_an_agent_that_cannot_start_is_replaced(configured):
    session = configured.session("broken", retry_policy={"fallbacks": [{"agent": "fake"}]})
    assert session.ask("ECHO") == "ECHO"


def test_an_agent_that_died_after_a_change_is_told_the_task_and_what_was_done(configured, tmp_path):
    session = configured.session(cwd=tmp_path, retry_policy={"max_retries": 1, **QUICKLY})
    result = session.run("Tidy up.\nRUN echo once >> log.txt\nDIE")
    assert result.outcome == "COMPLETED"
    assert (tmp_path / "log.txt").read_text() == "once\n"
    assert "The task: Tidy up." in result.items("user_message")[-1].user_message.text


@pytest.mark.parametrize("stop", ["CancelTurn", "SuspendSession"])
def test_a_backoff_can_be_cut_short(configured, stop):
    session = configured.session(retry_policy={"max_retries": 1, "initial_backoff": {"seconds": 3000}})
    turn = session.start("FAIL 500")
    assert (
        session.wait_for("notice", lambda notice: notice.kind == notice.BACKOFF).detail.delay.seconds >= 1500
    )
    session.call(stop, **({"turn_id": turn.id} if stop == "CancelTurn" else {}))
    assert session.finish(turn).outcome == "CANCELLED"
    assert session.ask("SAY fine") == "fine"


def test_a_budget_ends_a_backoff_and_is_not_retried(configured):
    session = configured.session(retry_policy={"max_retries": 5, "initial_backoff": {"seconds": 3000}})
    result = session.run("FAIL 500", budget={"max_working_time": {"nanos": 300_000_000}})
    assert result.outcome == "LIMIT_REACHED LIMIT"
    assert len(steps(result, "BACKOFF")) <= 1


def test_pauses_double_up_to_the_cap_and_differ():
    policy = pb.RetryPolicy(initial_backoff={"seconds": 2}, max_backoff={"seconds": 10})
    for retries, longest in enumerate([2, 4, 8, 10, 10]):
        pauses = {backoff_seconds(policy, retries, random) for random in (0, 1 << 63, (1 << 64) - 1)}
        assert len(pauses) > 1
        assert longest / 2 <= min(pauses) <= max(pauses) <= longest


def test_the_sessions_own_agent_survives_a_restart_and_a_rewind(configured):
    session = configured.session("broken", retry_policy={"fallbacks": [{"agent": "fake"}]})
    first = session.run("SAY one").turn
    configured.restart()
    assert steps(session.run("SAY two"), "ROUTE")[0].choice.agent == "broken"
    session.call("RewindSession", turn_id=first.id, keep_files=True)
    assert (session.get().agent, session.get().HasField("own_choice")) == ("broken", False)

    session.ask("SAY three")
    assert session.update(labels={"a": "b"}).own_choice.agent == "broken"
    assert not session.update(agent="fake").HasField("own_choice")
    assert not steps(session.run("SAY four"), "ROUTE")


@pytest.mark.parametrize(
    ("policy", "code", "saying"),
    [
        ({"max_retries": -1}, "INVALID_ARGUMENT", "max_retries must be from 0 to 20"),
        ({"initial_backoff": {"seconds": 0}}, "INVALID_ARGUMENT", "initial_backoff must be more than zero"),
        ({"fallbacks": [{}]}, "INVALID_ARGUMENT", "fallbacks[0] changes nothing"),
        ({"fallbacks": [{"agent": "nobody"}]}, "INVALID_ARGUMENT", "fallbacks[0]: There is no agent"),
        ({"fallbacks": [{"agent": "claude"}]}, "FAILED_PRECONDITION", "fallbacks[0]: The endpoint anthropic"),
    ],
)
def test_a_policy_that_could_not_work_is_refused(configured, policy, code, saying):
    with refused(code, saying=saying):
        configured.session(retry_policy=policy)


def test_a_fallback_that_could_not_keep_the_turns_own_options_is_passed_over(configured):
    session = configured.session("broken", retry_policy={"fallbacks": [{"agent": "amp"}, {"agent": "fake"}]})
    for options in {"budget": {"max_cost_usd": 1}}, {"attachments": [{"data": b"\x89PNG"}]}:
        result = session.run("SAY one", **options)
        assert [step.choice.agent for step in steps(result, "FALLBACK")] == ["fake"]
        assert any("amp is passed over" in notice.message for notice in result.all("notice"))


def test_during_a_fallback_a_change_must_suit_the_sessions_own_agent_too(configured):
    session = configured.session("broken", retry_policy={"fallbacks": [{"agent": "amp"}]})
    session.run("SAY one")
    assert session.get().agent == "amp"
    with refused("INVALID_ARGUMENT", "UNSUPPORTED_FEATURE", "skills"):
        session.update(skills=[{"name": "a", "description": "b", "instructions": "c"}])


def test_the_endpoint_of_an_import_outlasts_a_fallback(configured):
    fallbacks = [{"endpoint": "recalling"}]
    session = configured.session("builtin", model="any", retry_policy={"fallbacks": fallbacks})
    session.run("FAIL 401")
    assert session.get().own_choice.endpoint == "scripted"
    moved = upload(configured, download(session), id="moved", endpoint="recalling")
    assert (moved.get().endpoint, moved.get().HasField("own_choice")) == ("recalling", False)
