"""Checks the tools that a session declares."""

import json
import re

from sandlot import v1 as pb
from sandlot_server.agents.contract import OWN_MCP_SERVER, Adapter, Feature
from sandlot_server.errors import InvalidArgument
from sandlot_server.sessions.features import require
from sandlot_server.sessions.turns import structured_output

DELEGATE = "delegate"
MAX_TOOLS = 128
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*")  # what every agent and provider leaves as it is
_MAX_NAME_LENGTH = 48  # providers take 64, with the server's name in front
_DEFAULT_TIMEOUT_SECONDS = 300
_MAX_TIMEOUT_SECONDS = 86_400
_NO_ARGUMENTS = '{"type": "object", "properties": {}, "additionalProperties": false}'


def own_tool_names(session: pb.Session) -> list[str]:
    return [tool.name for tool in session.tools] + ([DELEGATE] if session.HasField("delegation") else [])


def full_name(name: str) -> str:
    return f"mcp__{OWN_MCP_SERVER}__{name}"


def is_own_tool(session: pb.Session, call: pb.ToolCall) -> bool:
    return call.category == pb.ToolCall.MCP and call.name in map(full_name, own_tool_names(session))


def settle_tools(adapter: Adapter, session: pb.Session) -> None:
    """Fills in the defaults too."""
    if not (names := [name.lower() for name in own_tool_names(session)]):
        return
    if Feature.MCP_STDIO not in adapter.native:
        require(adapter, Feature.MCP_HTTP, "tools" if session.tools else "delegation")
    if len(session.tools) > MAX_TOOLS:
        raise InvalidArgument("BAD_SETTING", f"A session may have {MAX_TOOLS} tools. Remove some.")
    for number, server in enumerate(session.mcp_servers):
        # Some agents join a server's name to its tool's with a single underscore.
        if re.match(rf"{OWN_MCP_SERVER}($|[-_])", server.name, re.IGNORECASE):
            message = f"mcp_servers[{number}] has the name under which the agent gets `tools`. Rename it."
            raise InvalidArgument("BAD_SETTING", message)
    for number, tool in enumerate(session.tools):
        tool.input_schema_json = tool.input_schema_json.removeprefix("\ufeff") or _NO_ARGUMENTS
        structured_output.check_schema(tool.input_schema_json, f"tools[{number}].input_schema_json")
        if not tool.HasField("timeout"):
            tool.timeout.seconds = _DEFAULT_TIMEOUT_SECONDS
        if not _NAME.fullmatch(tool.name) or len(tool.name) > _MAX_NAME_LENGTH:
            mistake = f"needs a name of up to {_MAX_NAME_LENGTH} letters, digits and single '_'."
        elif names.count(tool.name.lower()) > 1:
            mistake = f"is not the only tool named {tool.name!r}. Rename it."
        elif json.loads(tool.input_schema_json).get("type") != "object":
            mistake = 'needs "type": "object" in its schema, since arguments have names.'
        elif not 0 < tool.timeout.ToNanoseconds() <= _MAX_TIMEOUT_SECONDS * 10**9:
            mistake = "needs a timeout of more than zero, and at most 24 hours."
        else:
            continue
        raise InvalidArgument("BAD_SETTING", f"tools[{number}] {mistake}")
