"""What a launch settles without the agent: patience that only a long wait would show, and refusals."""

import json
from dataclasses import replace

import pytest

from sandlot_server.agents.contract import MCP_CALL_SECONDS
from sandlot_server.errors import FailedPrecondition
from tests.agents.recording import CATALOG, setup_for


def settings_of(agent, variable):
    adapter = CATALOG.get(agent)
    setup = setup_for(adapter, mcp_servers=[{"name": "slow", "command": ["slow"]}])
    return json.loads(adapter.launch(setup).env[variable])


def test_pi_and_opencode_wait_for_an_mcp_call_beyond_their_own_minute():
    assert settings_of("pi", "SANDLOT_PI_SETTINGS")["mcpServers"]["slow"]["timeout"] == MCP_CALL_SECONDS
    opencode = settings_of("opencode", "OPENCODE_CONFIG_CONTENT")
    assert opencode["experimental"]["mcp_timeout"] == MCP_CALL_SECONDS * 1000
    assert "timeout" not in opencode["mcp"]["slow"], "that one would wait as long for a server to start"


@pytest.mark.parametrize("agent", ["gemini", "opencode", "pi"])
def test_a_home_that_the_agent_would_misread_is_refused(agent):
    adapter = CATALOG.get(agent)
    with pytest.raises(FailedPrecondition, match="backslash"):
        adapter.launch(replace(setup_for(adapter), home="/a\\b"))
