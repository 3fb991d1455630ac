import json

import pytest

import sandlot
from sandlot import v1 as pb
from sandlot_server.errors import InvalidArgument
from sandlot_server.settings.profiles.similarity import most_similar
from sandlot_server.settings.profiles.templates import Template
from tests.support.driver import Driver, refused

CONFIG = r'''
[profiles.careful]
description = "Asks before anything"
agent = "fake"
labels = { team = "core", tier = "gold" }
env = { A = "profile", B = "profile" }
secrets = { PROFILE_KEY = "a-secret-of-the-profile" }
budget = { max_tool_calls = 7 }

[profiles.careful.Permission-Policy]
default_action = "deny"
timeout = "2m"
rules = [{ category = "command", command = "ls*", action = "allow" }]

[profiles.real]
agent = "claude"
endpoint = "scripted"
model = "claude-sonnet-4-5"

[profiles.templated]
agent = "fake"
prompt_template = """
For {{ labels.team }} in {{ language }}{{ tone | default('') }}:
{{ prompt }}"""

[profiles.taught]
agent = "fake"
max_examples = 1
examples = [
  { prompt = "Add an index to the orders table", answer = "migration-answer" },
  { prompt = "Centre the login button", answer = "css-answer" },
]
'''


def start(server, profile, **fields):
    session = server.stub.CreateSession(
        pb.CreateSessionRequest(session=pb.Session(profile=profile, **fields))
    )
    return server.driver(session.id)


def marked(server):
    examples = server.stub.ListExamples(pb.ListExamplesRequest(profile_id="taught")).examples
    return [example.answer for example in examples if example.turn_id]


def test_a_profile_fills_in_what_the_caller_leaves_unset(configured):
    session = start(configured, "careful", env={"B": "caller"}, budget={"max_tool_calls": 2})
    shown = session.get()
    assert (shown.agent, shown.profile, dict(shown.labels)) == (
        "fake",
        "careful",
        {"team": "core", "tier": "gold"},
    )
    assert (shown.budget.max_tool_calls, shown.permission_policy.timeout.seconds) == (2, 120)
    assert session.ask("ENV A") + session.ask("ENV B") == "profilecaller"
    assert session.ask("PERMIT touch x", decide=None) == "denied"
    assert list(shown.secret_names) == ["PROFILE_KEY"]


def test_another_agent_does_not_get_the_profiles_model(configured):
    shown = start(configured, "real", agent="fake").get()
    assert (shown.agent, shown.model, shown.endpoint) == ("fake", "", "")


def test_a_retried_create_gives_the_same_session(configured):
    assert start(configured, "careful", id="one").id == start(configured, "careful", id="one").id


def test_profiles_are_listed_without_their_secrets(configured):
    listed = configured.stub.ListProfiles(pb.ListProfilesRequest(page_size=2))
    assert [each.id for each in listed.profiles] == ["careful", "real"]
    assert listed.next_page_token
    careful = configured.stub.GetProfile(pb.GetProfileRequest(profile_id="careful"))
    assert careful == listed.profiles[0]
    assert list(careful.session.secret_names) == ["PROFILE_KEY"]
    assert b"a-secret-of" not in careful.SerializeToString()
    with refused("INVALID_ARGUMENT", "UNKNOWN_PROFILE", "Did you mean careful?"):
        start(configured, "carful")


def test_the_prompt_is_put_into_the_template_as_text(configured):
    session = start(configured, "templated", labels={"team": "core"})
    result = session.run("{{ 7 * 7 }} <b>&\nECHO", variables={"language": "{% if %}"})
    assert result.text == "For core in {% if %}:\n{{ 7 * 7 }} <b>&\nECHO"
    assert result.turn.prompt == "{{ 7 * 7 }} <b>&\nECHO"
    assert result.items("user_message")[0].user_message.text == result.text


def test_a_missing_or_unknown_variable_refuses_the_turn(configured):
    session = start(configured, "templated", labels={"team": "core"})
    with refused("INVALID_ARGUMENT", "MISSING_VARIABLE", "'language' is undefined"):
        session.start("SAY hi")
    with refused("INVALID_ARGUMENT", "BAD_VARIABLES", "Did you mean language?"):
        session.start("SAY hi", variables={"langauge": "Go"})
    with refused("INVALID_ARGUMENT", "MISSING_VARIABLE", "team"):
        start(configured, "templated").start("SAY hi", variables={"language": "Go"})
    with refused("INVALID_ARGUMENT", "BAD_VARIABLES", "would not be used"):
        configured.session().start("SAY hi", variables={"language": "Go"})
    assert not session.call("ListTurns").turns


def test_a_template_cannot_reach_into_python():
    with pytest.raises(InvalidArgument, match="unsafe"):
        Template("{{ prompt.__class__.__mro__ }}").render("hi", {}, {})


def test_the_most_similar_example_is_shown(configured):
    session = start(configured, "taught")
    seen = session.ask("The users table needs an index\nECHO")
    assert "migration-answer" in seen
    assert "css-answer" not in seen
    assert "sandlot-examples" not in session.ask("Nothing alike\nECHO")


def test_rare_words_count_most_and_unspaced_scripts_match():
    texts = ["fix test", "fix parser", "fix docs", "test docs", "修复解析器"]
    assert most_similar("Fix the PARSERS test", texts, 1) == [1]
    assert most_similar("解析器很慢", texts, 5) == [4]
    assert most_similar("???", ["", "the"], 5) == []


def test_a_marked_turn_teaches_other_sessions_until_its_session_is_deleted(configured):
    teacher, pupil = start(configured, "taught"), start(configured, "taught")
    turn = teacher.run("Rotate the kafka certificates\nSAY rotated-well").turn
    for _ in range(2):
        teacher.call("MarkTurn", turn_id=turn.id)
    assert marked(configured) == ["rotated-well"]
    assert "Answer: rotated-well" in pupil.ask("kafka certificate expired\nECHO")
    teacher.call("MarkTurn", turn_id=turn.id, remove=True)
    assert marked(configured) == []

    teacher.call("MarkTurn", turn_id=turn.id)
    teacher.call("DeleteSession")
    assert marked(configured) == []
    assert "rotated-well" not in pupil.ask("kafka certificate expired\nECHO")


def test_what_cannot_be_marked(configured):
    session, plain = start(configured, "taught"), configured.session()
    with refused("FAILED_PRECONDITION", "NOT_AN_EXAMPLE", "completed"):
        session.call("MarkTurn", turn_id=session.run("FAIL 500").turn.id)
    with refused("FAILED_PRECONDITION", "NOT_AN_EXAMPLE", "shorter"):
        session.call("MarkTurn", turn_id=session.run("BIG 9000").turn.id)
    with refused("FAILED_PRECONDITION", "NO_PROFILE"):
        plain.call("MarkTurn", turn_id=plain.run("SAY hi").turn.id)
    token = configured.stub.CreateToken(pb.CreateTokenRequest(token={"session_id": session.id}))
    scoped = configured.connect(token.secret)
    with refused("PERMISSION_DENIED", "TOKEN_SCOPE"):
        Driver(lambda: scoped, session.id).call("MarkTurn", turn_id=session.run("SAY hi").turn.id)


def test_a_session_outlives_its_profile(start_server):
    server = start_server('[profiles.old]\nagent = "fake"\n')
    session = start(server, "old")
    server.config = ""
    server.restart()
    result = session.run("SAY still here")
    assert result.text == "still here"
    assert any("The profile old is gone" in notice.message for notice in result.all("notice"))


def test_a_suite_can_try_a_profile(configured, tmp_path, sandlot_command):
    (tmp_path / "notes.txt").write_text("attached")
    (tmp_path / "suite.yaml").write_text(
        """
        targets: { one: { profile: templated, labels: { team: qa } } }
        cases:
          - name: echo
            prompt: ECHO
            variables: { language: C }
            attachments: notes.txt
            expect: [contains: For qa in C, contains: notes.txt]
        """
    )
    ran = sandlot_command("eval", "suite.yaml", server=configured)
    assert ran.returncode == 0, ran.stderr


def test_the_client_and_the_command_line(configured, sandlot_command):
    with sandlot.connect(configured.address, token=configured.token) as client:
        session = client.create_session(profile="taught")
        turn = session.run("SAY a good answer").result()
        assert sandlot_command("profiles", "mark", session.id, turn.id, server=configured).returncode == 0
        assert [each.answer for each in client.examples("taught")][2:] == ["a good answer"]
    assert "Asks before anything" in sandlot_command("profiles", "list", server=configured).stdout
    listed = sandlot_command("profiles", "examples", "taught", "--json", server=configured).stdout
    assert json.loads(listed.splitlines()[-1])["turnId"] == turn.id

    flags = [
        "--profile",
        "templated",
        "--label",
        "team=web",
        "--var",
        "language=Go",
        "--check",
        "true",
        "--retries",
        "1",
    ]
    ran = sandlot_command("run", *flags, "ECHO", server=configured)
    assert (ran.returncode, ran.stdout) == (0, "For web in Go:\nECHO\n"), ran.stderr
    assert "The check passed" in ran.stderr
