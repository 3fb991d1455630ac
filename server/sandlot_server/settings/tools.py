"""Checks the tools and the MCP servers that a session declares."""

import json
import re
from collections.abc import Mapping
from urllib.parse import urlsplit

import msgspec

from sandlot import v1 as pb
from sandlot_server.agents.contract import OWN_MCP_SERVER, Adapter, Feature, Json
from sandlot_server.agents.features import require
from sandlot_server.errors import InvalidArgument
from sandlot_server.policy.own_tools import own_tool_names
from sandlot_server.settings import structured_output
from sandlot_server.tools import schemas

MAX_TOOLS = 128
SECRET_REFERENCE = re.compile(r"\$\{(\w+)\}")
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*")  # what every agent and provider leaves as it is
_MAX_NAME_LENGTH = 48  # providers take 64, with the server's name in front
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_NOT_IN_A_HEADER = re.compile(r"[\0-\x08\n-\x1f\x7f]|\A[ \t]|[ \t]\Z")
_DEFAULT_TIMEOUT_SECONDS = 300
_MAX_TIMEOUT_SECONDS = 86_400
_NO_ARGUMENTS = '{"type": "object", "properties": {}, "additionalProperties": false}'


def validate_tools(adapter: Adapter, session: pb.Session) -> None:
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
        schema = _parsed(tool.input_schema_json, f"tools[{number}].input_schema_json")
        if not tool.HasField("timeout"):
            tool.timeout.seconds = _DEFAULT_TIMEOUT_SECONDS
        if not _NAME.fullmatch(tool.name) or len(tool.name) > _MAX_NAME_LENGTH:
            mistake = f"needs a name of up to {_MAX_NAME_LENGTH} letters, digits and single '_'."
        elif names.count(tool.name.lower()) > 1:
            mistake = f"is not the only tool named {tool.name!r}. Rename it."
        elif schema.get("type") != "object":
            mistake = 'needs "type": "object" in its schema, since arguments have names.'
        elif not 0 < tool.timeout.ToNanoseconds() <= _MAX_TIMEOUT_SECONDS * 10**9:
            mistake = "needs a timeout of more than zero, and at most 24 hours."
        else:
            continue
        raise InvalidArgument("BAD_SETTING", f"tools[{number}] {mistake}")


def schemas_of(session: pb.Session) -> dict[str, str]:
    return {f"tools[{at}].input_schema_json": tool.input_schema_json for at, tool in enumerate(session.tools)}


def _parsed(schema_json: str, field: str) -> Json:
    structured_output.check_size(schema_json, field)
    try:
        return msgspec.json.decode(schema_json, type=dict)
    except (ValueError, RecursionError) as error:
        raise structured_output.unusable(field, str(error)) from None


def check_against_api(session: pb.Session, api: str) -> None:
    """Refuses tools for which the provider would refuse every call of the model."""
    count, room = len(own_tool_names(session)), schemas.room_for_tools(api)
    if room is not None and count > room:
        raise InvalidArgument(
            "BAD_SETTING",
            f"The session has {count} tools, and the {api} API has room for {room} beside the agent's own. "
            "Remove some, or use another endpoint.",
        )
    for number, tool in enumerate(session.tools):
        try:
            adapted = schemas.adapt("", json.loads(tool.input_schema_json))[1]
        except RecursionError:
            raise structured_output.unusable(f"tools[{number}]", "it is nested too deeply") from None
        if why := schemas.refusal(api, adapted):
            raise InvalidArgument("BAD_SETTING", f"tools[{number}] {why}. Rename it.")


def mistake_in_values(server: pb.McpServer) -> str:
    """What could not reach the server as it is. The values may hold secrets, so none is quoted."""
    if any("\0" in text for text in (*server.command, *server.env, *server.env.values())):
        return "has a NUL character in its command or env, which no program can be given. Remove it."
    if any(not name or "=" in name for name in server.env):
        return "has a variable whose name is empty or holds '='. Rename it."
    for name, value in server.headers.items():
        if not _HEADER_NAME.fullmatch(name):
            return f"has the header {name[:100]!r}, which is no name that HTTP allows. Rename it."
        if _NOT_IN_A_HEADER.search(value):
            return (
                f"has a line break, a control character or outer spaces in the header {name[:100]}, which "
                "HTTP cannot carry. Remove them, from the secret too if it refers to one."
            )
    try:
        is_whole = not server.url or bool((url := urlsplit(server.url)).hostname and url.port != 0)
    except ValueError:
        is_whole = False
    return (
        ""
        if is_whole and server.url.isprintable()
        else "has a url that is not valid. Check its host and port."
    )


def with_secrets(session: pb.Session, secrets: Mapping[str, str]) -> pb.Session:
    """A copy whose MCP servers have the secrets that they refer to. Raises if one is missing."""
    filled = pb.Session()
    filled.CopyFrom(session)
    for number, server in enumerate(filled.mcp_servers):
        for values in (server.env, server.headers):
            for name, value in list(values.items()):
                try:
                    values[name] = SECRET_REFERENCE.sub(lambda match: secrets[match[1]], value)
                except KeyError as missing:
                    cause = f"mcp_servers[{number}] refers to ${{{missing.args[0]}}}."
                    raise InvalidArgument(
                        "BAD_SETTING", f"{cause} Add that to the session's `secrets`."
                    ) from None
        if mistake := mistake_in_values(server):
            raise InvalidArgument("BAD_SETTING", f"mcp_servers[{number}] {mistake}")
    return filled
