"""`sandlot sessions`, `agents`, `tokens` and `doctor`."""

import json

import pytest

from sandlot import v1 as pb
from sandlot_server.cli.main import COMMANDS
from tests.support.driver import refused
from tests.support.server import FORKABLE_AGENT


def test_every_command_has_help_and_a_typo_gets_a_hint(cli):
    for name in COMMANDS:
        assert name in cli("--help").out
        assert f"sandlot {name}" in cli(name, "--help").out
    assert "Did you mean sessions?" in cli("sesions", code=2).err


def test_sessions_are_listed_shown_updated_suspended_and_deleted(cli, server):
    session = server.session(labels={"team": "a"})
    other = server.session()
    turn = session.run("SAY apple").turn
    assert json.loads(cli("sessions", "list", "--label", "team=a", "--json").out)["id"] == session.id
    assert "> SAY apple" in cli("sessions", "show", session.id).out
    last = cli("sessions", "watch", session.id, "--turn", turn.id, "--json").out.splitlines()[-1]
    assert json.loads(last)["turnEnded"]["outputText"] == "apple"
    cli("sessions", "update", session.id, "--deny", "edit", "--max-cost", "2")
    cli("sessions", "update", session.id, "--allow", "command:ls", "--max-tokens", "5")
    assert len(session.get().permission_policy.rules) == 2
    assert session.get().budget == pb.Budget(max_cost_usd=2, max_tokens=5)
    cli("sessions", "suspend", session.id)
    listed = cli("sessions", "list", "--state", "suspended").out
    assert session.id in listed and other.id not in listed
    cli("sessions", "delete", session.id, "typo", code=1)
    cli("sessions", "delete", session.id, other.id)
    assert cli("sessions", "list", "--json").out == ""


@pytest.mark.parametrize(
    ("prompt", "event", "command", "said"),
    [
        ("PERMIT true", "permission_requested", ["approve"], "allowed"),
        ("PERMIT true", "permission_requested", ["deny", "-m", "No."], "denied"),
        ("ASK multi", "question_asked", ["answer", "Red, blue"], '"red", "blue"'),
        ("ASK", "question_asked", ["answer", "--decline"], "answer null"),
    ],
)
def test_what_is_pending_is_shown_and_answered(cli, server, prompt, event, command, said):
    session = server.session()
    turn = session.start(prompt)
    session.wait_for(event)
    assert "sandlot sessions a" in cli("sessions", "show", session.id).out
    cli("sessions", command[0], session.id, *command[1:])
    assert said in session.finish(turn).text
    assert "There is no pending" in cli("sessions", command[0], session.id, *command[1:], code=1).err


def test_a_turn_is_steered_and_another_cancelled(cli, server):
    session = server.session("claude")
    turn = session.start("RUN touch file\nSAY unsteered")
    session.wait_for("permission_requested")
    cli("sessions", "steer", session.id, "SAY steered")
    assert session.finish(turn, "ALLOW_ONCE").turn.output_text == "steered"
    turn = session.start("HANG")
    cli("sessions", "cancel", session.id)
    assert session.finish(turn).outcome == "CANCELLED"
    cli("sessions", "update", session.id, "--agent", "fake")
    assert session.get().agent == "fake"


def test_sessions_are_forked_exported_imported_and_rewound(cli, environ, start_server, work):
    server = start_server(FORKABLE_AGENT)
    environ["SANDLOT_ADDRESS"] = server.address
    session = server.session("forkable", cwd=work)
    session.run("RUN touch apple")
    fork = cli("sessions", "fork", session.id).out.strip()
    cli("sessions", "export", session.id, "--output", "../archive")
    assert cli("sessions", "import", "../archive", "--id", "moved").out == "moved\n"
    for copy in (fork, "moved"):
        assert "apple" in server.driver(copy).ask("RECALL")
    environ["DEPLOY_KEY"] = "a-secret-of-the-import"
    cli("sessions", "import", "../archive", "--id", "keyed", "--secret", "DEPLOY_KEY", "--sandbox", "host")
    assert json.loads(cli("sessions", "show", "keyed", "--json").out)["secretNames"] == ["DEPLOY_KEY"]
    assert (
        "Did you mean docker?" in cli("sessions", "import", "../archive", "--sandbox", "dokker", code=1).err
    )
    assert "name the provider" in cli("sessions", "import", "../archive", "--cpus", "1", code=2).err
    assert "touch apple" in cli("sessions", "export", session.id, "--format", "markdown").out
    undo = cli("sessions", "rewind", session.id).out.partition("sandlot ")[2].split()
    assert not (work / "apple").exists()
    cli(*undo)
    assert (work / "apple").exists()


def test_agents(cli):
    assert "fake" in [json.loads(line)["id"] for line in cli("agents", "list", "--json").out.splitlines()]
    assert "STATUS" in cli("agents", "list").out
    assert "native" in cli("agents", "show", "claude").out
    assert len(cli("agents", "models", "fake").out.splitlines()) > 1
    assert "Did you mean codex?" in cli("agents", "install", "codx", code=1).err


def test_a_token_has_the_rights_that_were_asked_for(cli, server):
    session = server.session()
    token = cli("tokens", "create", "--read-only", "--session", session.id, "--ttl", "5m").out.strip()
    assert session.id in cli("sandboxes", "show", session.id, "--token", token).out
    with refused("PERMISSION_DENIED"):
        server.connect(token).DeleteSession(pb.DeleteSessionRequest(session_id=session.id))


def test_doctor_fails_only_for_what_is_broken(cli, work):
    found = {tuple(line.split()[:2]) for line in cli("doctor").out.splitlines()}
    assert {("ok", "host"), ("note", "docker"), ("ok", "server")} <= found
    for text, saying in [
        ('default = "docker"', "FAIL  docker"),
        ('default = "dokker"', "Did you mean docker?"),
    ]:
        (work / "config.toml").write_text(f"[sandboxes]\n{text}\n")
        assert saying in cli("doctor", "--config", "config.toml", code=1).out


@pytest.mark.parametrize(
    "line",
    [
        "tokens create --session",
        "ui --session",
        "run -a fake hi --sandbox",
        "run -a fake hi --session",
        "sandboxes create --provider",
        "sessions rewind any --undo",
        "sessions approve any",
    ],
)
def test_an_empty_value_does_not_count_as_left_out(cli, line):
    assert "it is empty" in cli(*line.split(), "", code=2).err
