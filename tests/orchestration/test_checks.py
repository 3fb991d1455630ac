import psutil
import pytest

from sandlot import v1 as pb
from tests.support.driver import ALLOW_ALL, Driver, refused
from tests.support.server import until


def checks(result):
    return [notice.detail.check_result for notice in result.all("notice") if notice.kind == notice.CHECK]


@pytest.mark.parametrize("agent", ["claude", "codex", "builtin"])
def test_the_agent_gets_a_failing_checks_output_and_mends_its_work(server, tmp_path, agent):
    session = server.session(agent, model="any", cwd=tmp_path, permission_policy=ALLOW_ALL)
    check = {"command": "test -f made.txt || { echo 'made.txt is' missing >&2; exit 3; }"}
    result = session.run("SAY All done.\nNEXT\nRUN touch made.txt\nRECALL", check=check)
    assert result.outcome == "COMPLETED"
    assert [(each.passed, each.exit_code) for each in checks(result)] == [(False, 3), (True, 0)]
    assert "made.txt is missing" in result.turn.output_text, "as the model received it"
    assert result.turn.check_result.passed


@pytest.mark.parametrize(("retries", "runs"), [(0, 1), (None, 3)])
def test_a_check_that_keeps_failing_fails_the_turn(server, retries, runs):
    result = server.session().run(
        "SAY done", check={"command": "echo no good; false", "max_retries": retries}
    )
    assert result.outcome == "FAILED CHECK_FAILED"
    assert result.turn.error.message == "The check failed with exit code 1: no good"
    assert len(checks(result)) == runs


def test_the_sessions_check_is_the_default_and_has_its_variables(server):
    check = {"command": 'echo "$PLAIN $HIDDEN $SANDLOT_TOKEN"'}
    session = server.session(check=check, env={"PLAIN": "seen"}, secrets={"HIDDEN": "a-hidden-value"})
    plain, masked = session.run("SAY done").turn.check_result.output.split(maxsplit=1)
    assert plain == "seen"
    assert masked.strip()
    assert "a-hidden-value" not in masked
    assert session.run("SAY done", check={"command": "echo own"}).turn.check_result.output == "own\n"
    assert not checks(session.run("FAIL 500")), "there is no work to check"


def test_a_failure_while_mending_is_continued_and_the_answer_still_meets_its_schema(server, tmp_path):
    policy = {"max_retries": 1, "initial_backoff": {"nanos": 1}}
    session = server.session("codex", cwd=tmp_path, retry_policy=policy)
    check = {"command": "test -f seen || { touch seen; echo not yet; false; }"}
    result = session.run(
        "SAY 1\nNEXT\nFLAKY 1 429\nSAY 2", check=check, output_schema_json='{"type": "integer"}'
    )
    assert (result.outcome, result.turn.output_json) == ("COMPLETED", "2")
    kinds = [notice.kind for notice in result.all("notice") if notice.HasField("detail")]
    assert kinds == [pb.Notice.CHECK, pb.Notice.BACKOFF, pb.Notice.CHECK]


@pytest.mark.system
def test_a_check_runs_inside_the_sandbox_without_the_models_key(start_server, tmp_path, model_url):
    server = start_server(f'[endpoints.anthropic]\nbase_url = "{model_url}"\n')
    secrets = {"ANTHROPIC_API_KEY": "a-dummy-for-the-model", "OTHER": "one-for-the-project"}
    session = server.session(
        "claude", sandbox={"provider": "bubblewrap"}, endpoint="anthropic", secrets=secrets
    )
    (outside := tmp_path / "outside").touch()
    check = {"command": f'test ! -e {outside} && test -z "$ANTHROPIC_API_KEY" && test -n "$OTHER"'}
    assert session.run("SAY done", check=check).outcome == "COMPLETED"


def test_long_output_keeps_its_start_and_its_end(server):
    output = server.session().run("SAY done", check={"command": "seq 500000"}).turn.check_result.output
    assert output.startswith("1\n2\n")
    assert output.endswith("\n500000\n")
    assert len(output) < 17_000


def test_a_check_is_killed_at_its_timeout(server):
    check = {"command": "sleep 600", "timeout": {"nanos": 50_000_000}, "max_retries": 0}
    result = server.session().run("SAY done", check=check)
    assert (result.outcome, result.turn.check_result.timed_out) == ("FAILED CHECK_FAILED", True)


def test_a_cancel_ends_a_running_check(server, tmp_path):
    session = server.session(cwd=tmp_path)
    turn = session.start("SAY done", check={"command": "echo $$ > new; mv new pid; sleep 600"})
    until((tmp_path / "pid").exists)
    session.call("CancelTurn", turn_id=turn.id)
    assert session.finish(turn).outcome == "CANCELLED"
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_checks_that_are_refused(server):
    session = server.session(secrets={"KEY": "a-hidden-value"})
    with refused("INVALID_ARGUMENT", "BAD_SETTING", "check.command"):
        session.start("SAY hi", check={"command": " "})
    with refused("INVALID_ARGUMENT", "BAD_SETTING", "check.max_retries"):
        session.start("SAY hi", check={"command": "true", "max_retries": 11})
    with refused("INVALID_ARGUMENT", "SECRET_IN_SETTINGS"):
        session.start("SAY hi", check={"command": "echo a-hidden-value"})
    scoped = server.connect(
        server.stub.CreateToken(pb.CreateTokenRequest(token={"session_id": session.id})).secret
    )
    with refused("PERMISSION_DENIED", "TOKEN_SCOPE", "check"):
        Driver(lambda: scoped, session.id).start("SAY hi", check={"command": "true"})
