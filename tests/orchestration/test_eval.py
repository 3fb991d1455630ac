"""`sandlot eval`, on the scripted ACP agent. test_examples.py runs the example suite on real ones."""

import json
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from sandlot import v1 as pb
from sandlot_server.cli.eval import results
from tests.support.server import bare_environment, until

MARKUP = "</pre><script>alert(1)</script>&"
SUITE = f"""
repeat: 2
min_pass_rate: 25%
targets:
  allowed: {{ agent: fake, permission_policy: {{ default_action: allow }} }}
  "<i>asking": {{ agent: fake }}
cases:
  - name: fresh
    workspace: project
    files: {{ sub/more.txt: "more" }}
    prompt: |
      PERMIT cat given.txt sub/more.txt >> log.txt
      USAGE 10 5 0 0.5
    expect:
      - command: test "$(cat log.txt)" = givenmore
      - {{ equals: allowed, not_contains: denied, matches: "^all.wed$" }}
      - python: checks.py:logged
  - name: wrong
    prompt: "RUN false\\nSAY {MARKUP}\\e[2J"
    expect:
      - command: echo the cause; exit 4
      - contains: 007
      - not_contains: script
      - matches: ^x
      - equals: no
      - schema: {{ type: object }}
      - python: checks.py:logged
      - python: checks.py:refuses
  - name: broken
    prompt: FAIL 500 overloaded
"""
CHECKS = """
print("loading")

def logged(result):
    print("checking")
    assert (result.workspace / "log.txt").exists(), "no log"
    assert result.text == result.turn.output_text == result.items[-1].agent_message.text

async def refuses(result):
    return False
"""


def leftovers(server):
    sessions = server.stub.ListSessions(pb.ListSessionsRequest()).sessions
    return [*sessions, *server.stub.ListSandboxes(pb.ListSandboxesRequest()).sandboxes]


def test_a_suite_with_every_kind_of_check_and_every_report(server, tmp_path, sandlot_command):
    (tmp_path / "suite.yaml").write_text(SUITE)
    (tmp_path / "checks.py").write_text(CHECKS)
    (tmp_path / "project").mkdir()
    (tmp_path / "project/given.txt").write_text("given")
    flags = ["--json", "--junit", "out/r.xml", "--html", "r.html"]
    ran = sandlot_command("eval", "suite.yaml", *flags, server=server)

    assert ran.returncode == 1, "one target is under the threshold"
    report = json.loads(ran.stdout)
    assert [(each["target"], each["passed"]) for each in report["targets"]] == [
        ("allowed", 2),
        ("<i>asking", 0),
    ]
    assert "[12/12]" in ran.stderr
    assert [path.name for path in (tmp_path / "project").iterdir()] == ["given.txt"]
    assert not leftovers(server)

    trials = report["trials"]
    assert [(each["target"], each["repetition"]) for each in trials[:3]] == [
        ("allowed", 1),
        ("<i>asking", 1),
        ("allowed", 2),
    ]
    assert "Set permission_policy" in trials[1]["failures"][-1]
    assert trials[4]["failures"] == [
        "`echo the cause; exit 4` exited with 4.\nthe cause",
        "The answer does not contain '007'.",
        "The answer contains 'script'.",
        "The answer does not match '^x'.",
        "The answer is not 'no'.",
        "The answer does not meet the schema: it holds no JSON value.",
        "logged raised AssertionError: no log",
        "refuses returned False.",
    ]
    assert trials[4]["costUsd"] is None
    assert "overloaded" in trials[8]["failures"][0]

    junit = ElementTree.parse(tmp_path / "out/r.xml")
    assert [suite.get("failures") for suite in junit.iter("testsuite")] == ["4", "6"]
    assert junit.find(".//testcase[@name='wrong [2]']/system-out").text == MARKUP + "\\x1b[2J"
    page = (tmp_path / "r.html").read_text()
    assert "&lt;script&gt;alert(1)" in page
    assert not any(text in page for text in ("<script", "<i>", "\x1b", "src=", "http://", "https://"))
    assert page.count("<svg") == 8

    flags = ["--target", "allowed", "--repeat", 1, "--min-pass-rate", "33%"]
    ran = sandlot_command("eval", "suite.yaml", *flags, server=server)
    row = ran.stdout.splitlines()[1].split()
    assert (ran.returncode, row[:3], row[-2:]) == (0, ["allowed", "1/3", "33.3%"], ["$0.5000", "50%"])


def test_trials_run_side_by_side_and_a_failed_one_can_be_kept(server, tmp_path, sandlot_command):
    (tmp_path / "suite.yaml").write_text(
        f"""
        targets: {{ one: {{ agent: fake, sandbox: {{ provider: host }} }} }}
        cases:
          - {{ name: waits, prompt: "AWAIT {tmp_path}/gate" }}
          - {{ name: opens, prompt: "RUN touch {tmp_path}/gate" }}
          - {{ name: hangs, prompt: HANG, budget: {{ max_working_time: 50ms }} }}
          - {{ name: refused, prompt: SAY hi, variables: {{ a: 1 }} }}
        """
    )
    ran = sandlot_command("eval", "suite.yaml", "--keep-failed", server=server)
    assert ran.stdout.splitlines()[1].split()[1] == "2/4"
    assert "suite.yaml: cases[3]: The session has no profile" in ran.stderr
    session, sandbox = leftovers(server)
    assert f"(session {session.id})" in ran.stderr
    assert server.driver(session.id).call("ListTurns").turns[0].stop_reason == pb.Turn.LIMIT_REACHED
    server.stub.DeleteSandbox(pb.DeleteSandboxRequest(sandbox_id=sandbox.id, force=True))


def test_a_target_that_the_server_refuses_ends_the_run(server, tmp_path, sandlot_command):
    (tmp_path / "s.yaml").write_text(
        "targets: {a: {agent: fake}, b: {agent: cluade}}\ncases: [{name: x, prompt: HANG}]"
    )
    ran = sandlot_command("eval", "s.yaml", server=server)
    assert ran.returncode == 1
    assert ran.stderr.startswith(
        "sandlot: s.yaml: targets.b: There is no agent 'cluade'. Did you mean claude?"
    )
    assert not leftovers(server)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_nothing_on_the_server(server, tmp_path, number):
    (tmp_path / "s.yaml").write_text("targets: {a: {agent: fake}}\ncases: [{name: x, prompt: HANG}]")
    env = {**bare_environment(tmp_path), "SANDLOT_ADDRESS": server.address, "SANDLOT_TOKEN": server.token}
    with subprocess.Popen(
        [sys.executable, "-m", "sandlot_server", "eval", tmp_path / "s.yaml"], env=env
    ) as command:
        try:
            until(lambda: server.stub.ListSessions(pb.ListSessionsRequest(state="RUNNING")).sessions)
        finally:
            command.send_signal(number)
    assert command.returncode == 130
    assert not leftovers(server)


@pytest.mark.parametrize(("threshold", "passed"), [(0.95, True), (0.951, False)])
def test_the_figures(threshold, passed):
    trials = [results.Trial("c", "t", at, passed=at > 1, seconds=at) for at in range(1, 21)]
    report = results.summarize("s", threshold, trials)
    assert report.passed == passed
    assert results.table(report)[1] == ("t", "19/20", "95%", "10.50 s", "19.00 s", "-", "-")
    assert results.percent(0.9999) == "99.9%"
