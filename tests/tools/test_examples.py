"""The examples of tools, delegation and the builtin agent, and the same from the command line."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.server import bare_environment, install
from tests.tools.mcp_client import Agent

EXAMPLES = Path(__file__).parents[2] / "examples"


def output_of(*arguments, env):
    done = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_own_tools(tmp_path):
    install("claude")
    lines = output_of(EXAMPLES / "own_tools.py", "claude", env=bare_environment(tmp_path)).splitlines()
    assert lines == ["claude: RESULT 120", "claude: RESULT KeyError: 'sprocket'"]


@pytest.mark.slow
def test_delegation(tmp_path):
    install("claude")
    install("codex")
    assert sorted(output_of(EXAMPLES / "delegation.py", env=bare_environment(tmp_path)).splitlines()) == [
        "builtin used 200 input tokens",
        "codex used 200 input tokens",
        "together: 600; changed: ['README.md', 'hello.py']",
    ]


@pytest.mark.slow
def test_builtin_agent(tmp_path):
    output = output_of(EXAMPLES / "builtin_agent.py", env=bare_environment(tmp_path))
    assert output.startswith("RESULT 3 notes.txt")
    assert "another-model\nWRITE notes.txt one small step" in output


@pytest.mark.slow
def test_the_command_line_declares_tools_and_answers_their_calls(start_server, tmp_path):
    server = start_server('[profiles.worker]\nagent = "fake"\n')
    session = server.session()

    def sessions(*arguments):
        env = server.env | {"SANDLOT_ADDRESS": server.address}
        return output_of("-m", "sandlot_server", "sessions", *arguments, env=env)

    schema = {"type": "object", "additionalProperties": {"type": "integer"}}
    (tools := tmp_path / "tools.json").write_text(
        json.dumps([{"name": "double", "input_schema": schema, "timeout": 600}]), "utf-8-sig"
    )
    sessions("update", session.id, "--tools", tools, "--delegate", "worker")
    assert json.loads(session.get().tools[0].input_schema_json) == schema
    agent = Agent(session)
    result = agent.call({"n": 2})
    request = session.wait_for("tool_requested")
    assert f"sessions reply {session.id} --request {request.id}" in sessions("show", session.id)
    sessions("reply", session.id, "too large", "--error")
    assert result.result() == ("too large", True)

    [report] = json.loads(
        agent.call({"tasks": [{"profile": "worker", "prompt": "hi"}]}, "delegate").result()[0]
    )
    assert json.loads(sessions("list", "--parent", session.id, "--json"))["id"] == report["session_id"]
