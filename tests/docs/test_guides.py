"""The examples of the pages about permissions, checkpoints, models, tools and HTTP."""

import ast
import re
from pathlib import Path

import pytest
from google.protobuf.json_format import Parse

from sandlot import v1 as pb
from sandlot_server.models.scripted.directives import load_script
from sandlot_server.policy.policy import ALLOW, ASK, DENY, decide
from tests.support.container_engine import require
from tests.support.manual import DOCS, ROOT, blocks
from tests.support.server import install


def test_the_policy_is_accepted_and_applied(server):
    policy = Parse(*blocks(DOCS / "permissions.md", "json"), pb.PermissionPolicy())
    session = server.session(permission_policy=policy)
    assert session.ask("PERMIT git push") == "denied"
    assert session.ask("PERMIT git --version", "DENY") == "allowed"


def test_the_table_of_command_lines():
    rows = re.findall(r"(?m)^\| `(.+)` \| ([A-Z]+) \| ([A-Z]+) \|$", (DOCS / "permissions.md").read_text())
    policies = [
        pb.PermissionPolicy(default_action=ASK, rules=[{"action": ALLOW, "command": "git status*"}]),
        pb.PermissionPolicy(default_action=ALLOW, rules=[{"action": DENY, "command": "rm *"}]),
    ]
    assert rows
    for line, *shown in rows:
        call = pb.ToolCall(category="COMMAND", command={"line": line.replace("\\|", "|")})
        decided = [pb.PermissionPolicy.Action.Name(decide(each, call, "/work").action) for each in policies]
        assert decided == shown, line


@pytest.mark.slow
def test_the_commands_that_rewind_and_fork(server, run, tmp_path):
    (folder := tmp_path / "project").mkdir()
    session = server.session("claude", cwd=str(folder))
    session.ask("RUN touch a", id="TURN")
    session.ask("RUN touch b")
    names = {"SESSION": session.id}
    listings = []
    for line in blocks(DOCS / "checkpoints.md", "sh")[0].splitlines():
        printed = run("sh", "-ec", re.sub("SESSION|REWIND", lambda word: names[word[0]], line))
        names["REWIND"] = printed.split()[-1]
        listings.append(sorted(file.name for file in folder.iterdir()))
    assert listings == [["a", "b"], ["a", "b"], ["a"], [], ["a"], ["a"]]
    fork = server.driver(printed.strip()).get()
    assert fork.cwd != str(folder)
    assert [file.name for file in Path(fork.cwd).iterdir()] == ["a"]


def test_the_script_file(tmp_path):
    [text] = re.findall(r"(?ms)^```\n(# The first WHEN.*?)^```", (DOCS / "models.md").read_text())
    (path := tmp_path / "demo.script").write_text(text)
    script = load_script(path)
    verbs = [[each.verb for each in script.directives_for(it)] for it in ("Please FIX the tests.", "Hi")]
    assert verbs == [["RUN", "SAY"], ["SAY"]]


@pytest.mark.parametrize(
    ("page", "example"), [("tools.md", "own_tools.py"), ("builtin.md", "builtin_plugin.py")]
)
def test_the_function_shown_is_that_of_an_example_that_runs(page, example):
    shown = ast.parse(blocks(DOCS / page, "python")[0]).body[0]
    assert ast.unparse(shown) in map(ast.unparse, ast.parse((ROOT / "examples" / example).read_text()).body)


@pytest.mark.system
def test_the_http_front_with_curl(server, run):
    require({"curl": "curl"})
    install("codex")
    text = blocks(DOCS / "http-clients.md", "sh")[0].replace("localhost:7461", server.http_url)
    text = text.replace("$(cat ~/.local/share/sandlot/token)", "$SANDLOT_TOKEN")
    printed = run("sh", "-ec", f"{text.rstrip()} --max-time 3 || test $? = 28")  # a watch never ends
    assert '"outputText":"hello"' in printed and "\nid: " in printed
