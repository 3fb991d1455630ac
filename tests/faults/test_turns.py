"""A turn ends exactly once, and truthfully, whatever its caller and its agent do."""

import json
import os
import signal

import pytest

from sandlot import v1 as pb
from tests.support.driver import refused, select

IMPATIENT = "[limits]\nstall_seconds = 3\n"


@pytest.mark.parametrize("via", ["grpc", "http"])
def test_a_turn_outlives_its_call_and_a_retry_joins_it(server, tmp_path, via):
    session = server.session(via=via, cwd=tmp_path)
    turn = pb.Turn(id="once", prompt="RUN echo ran >> count\nAWAIT gate\nSAY done")
    stream = session.call("RunTurn", turn=turn)
    next(stream)
    stream.cancel()
    with refused("DEADLINE_EXCEEDED"):
        list(session.call("RunTurn", turn=turn, timeout=0.3))
    retry = session.call("RunTurn", turn=turn)
    (tmp_path / "gate").touch()

    [ended] = select([event for batch in retry for event in batch.events], "turn_ended")
    assert (ended.stop_reason, ended.output_text) == (pb.Turn.COMPLETED, "done")
    assert (tmp_path / "count").read_text() == "ran\n"
    assert len(session.call("ListTurns").turns) == 1


def test_neither_steady_output_nor_waiting_for_a_person_is_a_stall(server_with):
    server = server_with(IMPATIENT)
    waiting, talking = server.session(), server.session()
    turn = waiting.start("PERMIT true")
    request = waiting.wait_for("permission_requested")
    assert talking.run("PACE 40 10").outcome == "COMPLETED"  # which takes longer than the limit
    waiting.resolve(request, "ALLOW_ONCE")
    assert waiting.finish(turn).outcome == "COMPLETED"


def test_silence_is_a_stall_that_names_its_step(server_with):
    server = server_with(IMPATIENT)
    after_tool, in_tool = server.session(), server.session()
    first, second = after_tool.start("SAY kept\nRUN echo result\nHANG"), in_tool.start("RUN sleep 600")

    stalled = after_tool.finish(first)
    assert (stalled.outcome, stalled.text) == ("FAILED STALLED", "kept")
    assert "waiting for the model" in stalled.turn.error.message
    assert stalled.items("tool_call")[0].tool_call.output == "result\n"
    assert "running 'sleep 600'" in in_tool.finish(second).turn.error.message
    assert "SAY kept" in after_tool.ask("RECALL")


def test_no_answer_to_the_handshake_is_a_stall(start_server):
    server = start_server("[limits]\nstart_seconds = 1\n")
    session = server.session(env={"ACP_AGENT": "silent"})
    result = session.run("SAY hi")
    assert result.outcome == "FAILED STALLED"
    assert "handshake" in result.turn.error.message
    assert session.wait_for_state("SUSPENDED").error.kind == pb.TurnError.STALLED

    server.config = ""
    server.restart(signal.SIGTERM)
    session.update(env={})
    assert session.ask("SAY hi") == "hi"


def test_failures_are_never_successes(server):
    session = server.session()
    for prompt, outcome, retryable in [
        ("FAIL 401 the provider's words", "FAILED AUTH", False),
        ("FAIL 429 the provider's words", "FAILED RATE_LIMIT", True),
        ("FAIL 500 the provider's words", "FAILED PROVIDER", True),
        ("FAIL -32603 the provider's words", "FAILED AGENT_ERROR", False),
        ("STOP max_tokens", "LIMIT_REACHED LIMIT", False),
        ("STOP never_heard_of", "FAILED AGENT_ERROR", False),
        ("STOP refusal", "REFUSED", False),
    ]:
        result = session.run(f"SAY partial\n{prompt}")
        assert (result.outcome, result.turn.error.retryable, result.text) == (outcome, retryable, "partial")
        assert ("the provider's words" in result.turn.error.message) == prompt.startswith("FAIL")


def test_an_exit_in_mid_turn_fails_it_and_the_queued_turn_resumes(server):
    session = server.session()
    died, queued = session.start("STDERR 100000\nDIE 3"), session.start("RECALL")
    result = session.finish(died)
    assert (result.outcome, result.turn.error.exit_code, result.text) == ("FAILED AGENT_EXITED", 3, "dying")
    assert result.turn.error.stderr_tail.endswith("e\ntold to die\n")
    assert len(result.turn.error.stderr_tail) <= 4096
    assert "DIE 3" in session.finish(queued).text


def test_an_exit_by_a_signal_has_the_code_that_a_shell_reports(server):
    error = server.session().run("RUN kill -KILL $PPID").turn.error
    assert (error.exit_code, error.message) == (137, "The agent was ended by signal 9.")


def test_an_exit_with_code_zero_or_past_a_child_that_holds_the_pipes_is_a_failure_too(server):
    result = server.session().run("CHILD\nDIE 0")
    assert (result.outcome, result.turn.error.exit_code) == ("FAILED AGENT_EXITED", 0)


def test_a_killed_agents_requests_are_closed(server):
    session = server.session()
    pid = int(session.ask("PID"))
    turn = session.start("BACKGROUND ASK\nPERMIT true")
    request, _ = session.wait_for("permission_requested"), session.wait_for("question_asked")
    os.kill(pid, signal.SIGKILL)

    result = session.finish(turn)
    assert result.outcome == "FAILED AGENT_EXITED"
    assert "signal 9" in result.turn.error.message
    assert [each.state for each in result.all("permission_resolved")] == [request.CANCELLED]
    assert [each.state for each in result.all("question_resolved")] == [pb.Question.CANCELLED]
    with refused("FAILED_PRECONDITION", "REQUEST_CLOSED"):
        session.resolve(request, "ALLOW_ONCE")


def test_a_death_between_turns_costs_no_turn(server):
    session = server.session()
    os.kill(int(session.ask("PID")), signal.SIGKILL)
    assert session.wait_for_state("SUSPENDED").error.kind == pb.TurnError.AGENT_EXITED
    assert session.ask("RECALL") == "PID"
    assert not session.get().HasField("error")


@pytest.mark.parametrize(
    ("quirk", "outcome", "saying"),
    [
        ("die", "FAILED AGENT_EXITED", "told to die"),
        ("auth", "FAILED AUTH", "Authentication required"),
        ("refuse", "FAILED START_FAILED", "told to refuse"),
        ("v2", "FAILED START_FAILED", "version"),
    ],
)
def test_an_agent_that_cannot_start_fails_each_turn_with_the_cause(server, quirk, outcome, saying):
    session = server.session(env={"ACP_AGENT": quirk})
    for turn in [session.start("SAY one"), session.start("SAY two")]:
        result = session.finish(turn)
        assert result.outcome == outcome
        assert saying in result.turn.error.message
    assert saying in session.wait_for_state("SUSPENDED").error.message


def test_a_program_that_cannot_run_fails_early_and_is_named(start_server, tmp_path):
    (tmp_path / "foreign").write_bytes(b"\x7fELF" + bytes(100))
    (tmp_path / "foreign").chmod(0o755)
    (tmp_path / "plain").write_text("#!/bin/sh\n")
    names = ("foreign", "plain", "missing")
    server = start_server(
        "".join(
            f'[agents.{name}]\nprotocol = "acp"\ncommand = [{json.dumps(str(tmp_path / name))}]\n'
            for name in names
        )
    )
    for name in names:
        result = server.session(name).run("SAY hi")
        assert result.outcome == "FAILED START_FAILED"
        assert str(tmp_path / name) in result.turn.error.message


def test_a_workspace_that_has_gone_fails_turns_until_it_is_back(server, tmp_path):
    (cwd := tmp_path / "work").mkdir()
    session = server.session(cwd=cwd)
    session.call("SuspendSession")
    cwd.rmdir()
    result = session.run("SAY hi")
    assert result.outcome == "FAILED START_FAILED"
    assert str(cwd) in result.turn.error.message
    cwd.mkdir()
    assert session.ask("SAY hi") == "hi"


def test_an_option_that_the_agent_lacks_is_refused_at_create(server):
    with refused("INVALID_ARGUMENT", "UNSUPPORTED_FEATURE", "system_prompt"):
        server.session(system_prompt="Be brief.")
    assert not server.stub.ListSessions(pb.ListSessionsRequest()).sessions


def test_an_option_that_only_the_running_agent_can_refuse_fails_the_turn(server):
    result = server.session(model="large", env={"ACP_AGENT": "bare"}).run("SAY hi")
    assert (result.outcome, result.text) == ("FAILED START_FAILED", "")
    assert "model" in result.turn.error.message


def test_usage_adds_up_over_calls_turns_failures_and_agent_restarts(server):
    def figures(usage):
        return usage.input_tokens, usage.cached_input_tokens, usage.output_tokens, usage.cost_usd

    session = server.session()
    assert not session.run("SAY free").turn.usage.HasField("input_tokens")
    assert figures(session.run("USAGE 100 10 40 0.5\nUSAGE 200 20 60 0.25").turn.usage) == (
        300,
        100,
        30,
        0.75,
    )
    session.call("SuspendSession")
    assert figures(session.run("USAGE 1 2 0 0.5\nUSAGE 3 4 1 0.5").turn.usage) == (4, 1, 6, 1)
    assert session.run("USAGE 0 0 0 2\nFAIL 500").turn.usage.cost_usd == 2
    assert session.run("USAGE 0 0 0 4\nDIE").turn.usage.cost_usd == 4
    assert figures(session.get().usage) == (304, 101, 36, 7.75)
