"""Tools, delegation and the builtin agent, in a sandbox with no network."""

import json
import shutil

import pytest

from sandlot import v1 as pb
from tests.agents.builtin.model import Model
from tests.support.driver import ALLOW_ALL, select
from tests.support.server import install

pytestmark = pytest.mark.system

KEY = "the-real-key-of-the-endpoint"
CONFIG = '[profiles.helper]\nagent = "builtin"\nendpoint = "scripted"\n'
SEARCH = "grep -rsl 'the-rea[l]-key' /proc/[0-9]*/environ /proc/[0-9]*/cmdline ~ /tmp .; echo searched"
SANDBOX = {"provider": "bubblewrap"}


@pytest.fixture
def server(start_server):
    assert shutil.which("bwrap"), "install bubblewrap"
    return start_server(CONFIG)


@pytest.mark.parametrize("agent", ["claude", "codex", "builtin"])
def test_a_tool_is_reached_and_a_child_is_confined_with_its_parent(server, tmp_path, agent):
    if agent != "builtin":
        install(agent)
    (outside := tmp_path / "outside.txt").write_text("hidden")
    session = server.session(
        agent,
        sandbox=SANDBOX,
        tools=[{"name": "weather"}],
        delegation={"profiles": ["helper"]},
        permission_policy=ALLOW_ALL,
    )
    turn = session.start("TOOL mcp__sandlot__weather")
    session.call("AnswerToolRequest", id=session.wait_for("tool_requested", turn=turn).id, output="drizzle")
    assert "drizzle" in session.finish(turn).text

    task = {"profile": "helper", "prompt": f"RUN cat {outside}; grep -c : /proc/net/dev | tee interfaces"}
    assert "No such file" in session.ask(f"TOOL mcp__sandlot__delegate {json.dumps({'tasks': [task]})}")
    assert "loopback only" in session.ask("RUN grep -qx 1 interfaces && echo loopback only")


def test_the_builtin_agent_keeps_its_key_outside_and_to_the_network_rule(start_server):
    with Model(lambda request: "done" if request.results else [("shell", {"command": SEARCH})]) as model:
        config = f"{model.config}[sandboxes]\nreadable = []\n"  # the checkout has the key, in this file
        server = start_server(config, env={"MODEL_KEY": KEY})
        sandbox = SANDBOX | {"network": "ALLOW_LIST", "allowed_hosts": ["allowed.invalid"]}
        far = {"name": "far", "url": model.url}
        session = server.session("builtin", sandbox=sandbox, endpoint="own", mcp_servers=[far])
        assert session.ask("Look for the key.") == "done"
    assert [request.key for request in model.requests] == [KEY, KEY]
    assert model.requests[-1].results == ["searched\n"]
    [notice] = (
        each for each in select(session.events(), "notice") if each.kind == pb.Notice.MCP_SERVER_FAILED
    )
    assert "network rule" in notice.message
