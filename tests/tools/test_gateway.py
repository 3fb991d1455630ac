"""A session's MCP servers as any agent meets them, whatever goes wrong with them."""

import json

import pytest

from sandlot import v1 as pb
from sandlot_server.tools import schemas
from tests.support import awkward_mcp
from tests.support.awkward_mcp import ANYTHING, EITHER, decoded, stdio
from tests.support.driver import ALLOW_ALL, refused, select
from tests.support.server import until
from tests.tools.mcp_client import Agent

CONFIG = """
[limits]
mcp_start_seconds = 3

[endpoints.chat]
api = "openai-chat"
base_url = "http://127.0.0.1:1"

[endpoints.messages]
api = "anthropic-messages"
base_url = "http://127.0.0.1:1"
"""


def failures(session):
    notices = select(session.events(), "notice")
    return [notice.message for notice in notices if notice.kind == pb.Notice.MCP_SERVER_FAILED]


def test_servers_that_fail_are_named_with_the_cause_and_one_that_breaks_is_mended(server_with):
    with awkward_mcp.serve_http() as far:
        servers = [
            stdio("near"),
            stdio("silent", "silent"),
            stdio("many", "many"),
            {"name": "absent", "command": ["no-such-program"]},
            {"name": "far", "url": far.url},
            {"name": "locked", "url": f"{far.url}/locked"},
            {"name": "closed", "url": "http://127.0.0.1:1"},
        ]
        servers.append(servers.pop(2))
        session = server_with(CONFIG).session("builtin", mcp_servers=servers, permission_policy=ALLOW_ALL)
        tools = session.ask("TOOLS").split()
        assert "mcp__near__anything" in tools
        assert len(tools) <= 128
        said = "\n".join(failures(session))
        assert "silent did not start: no answer in 3 s" in said
        assert "absent did not start" in said and "no-such-program" in said
        assert "locked did not start: it answered 401" in said
        assert "closed did not start: no connection to 127.0.0.1:1" in said
        assert "of the MCP server many's 200 tools" in said

        assert "out of coal" in session.ask("TOOL mcp__near__die")
        assert "near stopped: it exited with code 1: out of coal" in failures(session)[-1]
        assert decoded(session.ask("TOOL mcp__near__given")) == [[], None]

        far.sessions.clear()
        assert decoded(session.ask("TOOL mcp__far__given")) == ["/", ""]
    assert "far failed: no connection" in session.ask("TOOL mcp__far__given")
    assert "far stopped" in failures(session)[-1]


def test_resources_and_new_tools_pass_through(server_with):
    agent = Agent(server_with(CONFIG).session(mcp_servers=[stdio("near")]))
    assert agent.request("resources/list")["resources"][0]["uri"] == "chart://1"
    agent.request("tools/call", name="grow", arguments={})
    until(lambda: "grown" in [tool["name"] for tool in agent.request("tools/list")["tools"]])


@pytest.mark.parametrize(
    ("endpoint", "tools", "saying"),
    [
        ("chat", [{"name": f"tool{number}"} for number in range(128)], "has room for 108"),
        (
            "messages",
            [{"name": "a", "input_schema_json": '{"type": "object", "properties": {"a b": {}}}'}],
            "'a b'",
        ),
    ],
)
def test_tools_that_the_provider_would_refuse_are_refused_at_once(server_with, endpoint, tools, saying):
    with refused("INVALID_ARGUMENT", "BAD_SETTING", saying):
        server_with(CONFIG).session("builtin", endpoint=endpoint, tools=tools)


def test_a_schema_loses_what_providers_refuse_and_keeps_its_arguments():
    properties = {"value": {}, "list": {"type": "array", "items": {}}}
    assert schemas.adapt("", ANYTHING) == ("", {"type": "object", "properties": properties})

    description, schema = schemas.adapt("Finds one.", EITHER)
    assert schema == {
        "type": "object",
        "properties": {"name": {"type": "string"}, "number": {"type": "integer"}},
    }
    assert description.startswith("Finds one.") and json.dumps(EITHER["anyOf"]) in description

    def shape(kind):
        return {
            "properties": {"kind": {"const": kind}},
            "required": ["kind"],
            "allOf": [{"$ref": "#/$defs/a"}],
        }

    _, schema = schemas.adapt("", {"$defs": {"a": shape("a")}, "oneOf": [{"$ref": "#/$defs/a"}, shape("b")]})
    assert schema["properties"] == {"kind": {"anyOf": [{"const": "a"}, {"const": "b"}]}}
    assert schema["required"] == ["kind"]
