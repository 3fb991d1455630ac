"""`sandlot run`."""

import json
import sys
from pathlib import Path

import pytest
from google.protobuf.json_format import Parse

from sandlot import v1 as pb
from tests.support.box import Box
from tests.support.server import FAKE_AGENTS, SUPPORT, bare_environment, install
from tests.tools.mcp_client import Agent, offered

RUN = "run", "--agent", "fake"


def test_the_answer_goes_to_stdout_and_the_work_to_stderr(cli, work):
    done = cli(*RUN, "--yes", "TODO\nWRITE a.txt hi\nRUN echo out; exit 3\nSAY \x1b[2Jdone")
    assert done.out.endswith("\\x1b[2Jdone\n") and "\x1b" not in done.out + done.err
    for shown in ("To do", "+hi", "│ out", "Changed: a.txt", "Completed"):
        assert shown in done.err
    assert (work / "a.txt").read_text().strip() == "hi"


def test_json_is_one_event_a_line(cli):
    events = [Parse(line, pb.Event()) for line in cli(*RUN, "--json", "SAY hi").out.splitlines()]
    assert [event.sequence for event in events] == list(range(1, len(events) + 1))
    assert events[-1].turn_ended.output_text == "hi"


@pytest.mark.parametrize(
    ("arguments", "code", "saying"),
    [
        (["FAIL 429 slow down"], 1, "Failed (rate limit)"),
        (["DIE"], 1, "told to die"),
        (["--max-tool-calls", "1", "RUN true\nRUN true\nHANG"], 1, "Limit reached"),
        (["--agent", "fak", "hi"], 1, "Did you mean fake?"),
        (["--cwd", "missing", "hi"], 1, "does not exist"),
        (["--attach", "missing", "hi"], 1, "missing: No such file"),
        (["--memory", "1G", "hi"], 1, "cannot enforce limits.memory_bytes"),
        (["--token", "wrong", "hi"], 1, "token"),
        (["--address", "unix:nobody", "hi"], 1, "sandlot serve"),
        (["--allow", "comand:ls", "hi"], 2, "Did you mean command?"),
        (["--max-time", "soon", "hi"], 2, "duration"),
        (["--memory", "much", "hi"], 2, "512M"),
        (["--secret", "UNSET", "hi"], 2, "UNSET is not set"),
        (["--frobnicate"], 2, "--frobnicate"),
    ],
)
def test_a_failure_has_its_exit_code_and_its_cause(cli, arguments, code, saying):
    assert saying in cli(*RUN, *arguments, code=code).err


def test_with_no_terminal_only_rules_and_yes_allow(cli):
    denied = cli(*RUN, "PERMIT true")
    assert (denied.out, "--yes" in denied.err) == ("denied\n", True)
    assert cli(*RUN, "--allow", "command:true", "PERMIT true").out == "allowed\n"
    assert cli(*RUN, "--yes", "--deny", "command", "PERMIT true").out == "denied\n"


def test_a_named_session_is_continued_in_a_shared_sandbox(cli, server):
    box = Box.create(server)
    cli(*RUN, "--session", "mine", "--sandbox-id", box.id, "RUN touch apple")
    assert "apple" in cli("run", "--session", "mine", "RECALL").out
    assert box.exec("ls").stdout == "apple\n"
    assert "cannot change" in cli("run", "--session", "mine", "--allow-host", "a.test", "hi", code=2).err


def test_structured_output_is_all_that_is_printed(cli):
    value = ["é😀\x7f\u202e"]
    done = cli(*RUN, "--output-schema", '{"type": "array"}', f"SAY {json.dumps(value, ensure_ascii=False)}")
    assert json.loads(done.out) == value


def test_verbose_shows_the_turns_diff_and_a_long_answer_is_shown_whole(cli):
    assert "│ +quince" in cli(*RUN, "-v", "-s", "long", "RUN echo quince > a.txt\nBIG 1100000").err
    assert "x" * 1_100_000 in cli("sessions", "show", "long").out


def test_options_add_to_a_profiles_rules_and_sandbox(cli, environ, start_server):
    server = start_server(
        """
        [profiles.careful]
        agent = "fake"
        permission_policy.rules = [{action = "deny", command = "rm *"}, {action = "ask", category = "edit"}]
        sandbox.labels = { from = "profile" }
        """
    )
    environ["SANDLOT_ADDRESS"] = server.address
    for _ in range(2):
        flags = "-p", "careful", "-s", "mine", "--deny", "command:mv *", "--network", "open", "--yes"
        assert cli("run", *flags, "PERMIT rm x").out == "denied\n"
    cli("sessions", "update", "mine", "--deny", "command:cp *")
    info = server.driver("mine").call("GetSession")
    assert [rule.command for rule in info.permission_policy.rules] == ["cp *", "rm *", ""]
    assert info.sandbox.labels == {"from": "profile"}


def test_it_says_where_it_runs_and_which_server_has_a_missing_profile(cli, environ, start_server, work):
    server = start_server(
        '[profiles.patient]\nagent = "fake"\nretry_policy = {max_retries = 3, max_backoff = "9s"}'
    )
    environ["SANDLOT_ADDRESS"] = server.address
    line = cli("run", "-p", "patient", "-s", "mine", "--retries", "0", "SAY hi").err.splitlines()[0]
    info = server.driver("mine").get()
    place = f"sandbox {info.sandbox.provider}, workspace {work}"
    assert line == f"Session mine on the server at {server.address}, {place}"
    assert (info.retry_policy.max_retries, info.retry_policy.max_backoff.seconds) == (0, 9)

    del environ["SANDLOT_ADDRESS"]
    environ["SANDLOT_DATA_DIR"] = str(server.data_dir)
    refusal = cli("run", "-p", "patient", "SAY hi", code=1).err
    assert "embedded server (no config file)" in refusal and f"add --address {server.address}" in refusal


def test_a_queued_turn_and_a_waiting_tool_say_what_they_wait_for(spawn, server):
    session = server.session(tools=[{"name": "ring"}])
    agent = Agent(session, offered(session))
    first = spawn("run", "-s", session.id, "SAY begun\nHANG")
    assert first.stdout.read(5) == b"begun"
    agent.call({}, "ring")
    assert any(b"sandlot sessions reply" in line for line in first.stderr)
    assert any(b"Queued behind" in line for line in spawn("run", "-s", session.id, "SAY hi").stderr)


def test_what_an_embedded_server_cannot_use_is_refused(cli, environ, work):
    del environ["SANDLOT_ADDRESS"]
    (work / "config.toml").write_text(FAKE_AGENTS)
    assert "--token" in cli(*RUN, "--token", "x", "hi", code=2).err
    assert "--data-dir" in cli(*RUN, "--config", "config.toml", "--sandbox-id", "box", "hi", code=2).err


def test_the_settings_reach_a_real_agent(cli, environ, work):
    install("claude")
    (work / "skill").mkdir()
    (work / "skill/SKILL.md").write_bytes(
        b"\xef\xbb\xbf---\r\ndescription: Peels quinces.\r\n---\r\nPeel.\r\n"
    )
    (work / "notes.txt").write_text("x")
    mcp = Path(__file__).parents[1] / "conformance/agents/mcp_server.py"
    environ["HIDDEN"] = "a secret value"
    done = cli(
        *("run", "-a", "claude", "--endpoint", "scripted", "-s", "real", "--model", "claude-opus-4-5"),
        *("--effort", "low", "--system-prompt", "Be terse.", "--skill", "skill", "--attach", "notes.txt"),
        *("--mcp", f"mine={sys.executable} {mcp}", "--env", "A=1", "--secret", "HIDDEN", "--yes"),
        "RUN echo $A ${#HIDDEN} > env\nMODEL\nCONTEXT",
    )
    for sent in ("claude-opus-4-5", "low", "Be terse.", "Peels quinces.", "notes.txt", "mcp__mine__"):
        assert sent in done.out
    assert (work / "env").read_text() == "1 14\n"
    assert "│ Do less." in cli("run", "-s", "real", "--mode", "plan", "--yes", "PLAN Do less.\nSAY ok").err


def test_an_embedded_server_runs_a_prompt_from_stdin(spawn, tmp_path):
    (tmp_path / "config.toml").write_text(FAKE_AGENTS)
    process = spawn(*RUN, "--config", tmp_path / "config.toml", env=bare_environment(tmp_path))
    out, err = process.communicate("\ufeffSAY é\r\n".encode())
    assert (process.returncode, out.decode()) == (0, "é\n"), err
    assert [path.name for path in (tmp_path / "home").iterdir()] == [".local"]


def test_a_person_answers_at_a_terminal(at_terminal, server, work):
    terminal = at_terminal(
        *RUN, "-s", "asked", "PERMIT touch one\nPERMIT touch two\nASK multi\nPERMIT touch x"
    )
    assert "touch one" in terminal.expect("Allow?")
    terminal.type("a bad idea\n")
    terminal.expect("Allow?")
    terminal.type("Y\n")
    terminal.expect("Allow?")
    terminal.type("n not that one\n")
    terminal.expect("Enter declines")
    terminal.type("1, 2\n")
    terminal.expect("Allow?")
    terminal.type("s\n")
    terminal.expect("Cancelled")
    assert terminal.process.wait() == 130
    assert [file.name for file in work.iterdir()] == ["one"]
    session = server.driver("asked")
    assert session.call("ListPermissionRequests").permission_requests[1].message == "not that one"
    assert len(session.call("ListQuestions").questions[0].answers[0].choices) == 2


def test_ctrl_c_cancels_the_turn_and_an_answer_from_elsewhere_ends_the_asking(at_terminal, server):
    terminal = at_terminal(*RUN, "-s", "asked", "PERMIT true\nPERMIT false")
    terminal.expect("Allow?")
    session = server.driver("asked")
    session.resolve(session.wait_for("permission_requested"), "ALLOW_ONCE")
    terminal.expect("Allow?")
    terminal.type("\x03")
    terminal.expect("Cancelled")
    assert terminal.process.wait() == 130
    assert session.call("ListTurns").turns[0].stop_reason == pb.Turn.CANCELLED


@pytest.mark.parametrize(("answer", "code", "shown"), [("y", 0, "sandbox host"), ("", 1, "sandlot: Nothing")])
def test_with_nothing_to_confine_an_agent_host_is_offered(
    at_terminal, environ, tmp_path, answer, code, shown
):
    (config := tmp_path / "config.toml").write_text(
        f'[sandboxes]\nallowed = ["landlock", "host"]\n{FAKE_AGENTS}'
    )
    for name in ("SANDLOT_ADDRESS", "SANDLOT_TOKEN", "SANDLOT_SANDBOX"):
        environ.pop(name, None)
    before = [sys.executable, str(SUPPORT / "without_landlock.py")]
    terminal = at_terminal(*RUN, "--yes", "--config", str(config), "SAY hi", before=before)
    assert "no Landlock" in terminal.expect("[y/N]")
    terminal.type(f"{answer}\n")
    terminal.expect(shown)
    assert terminal.process.wait() == code
