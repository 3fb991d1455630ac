"""The names of the tools that Sandlot itself serves to an agent: the caller's, and delegation."""

from sandlot import v1 as pb

SERVER = "sandlot"
DELEGATE = "delegate"


def own_tool_names(session: pb.Session) -> list[str]:
    return [tool.name for tool in session.tools] + ([DELEGATE] if session.HasField("delegation") else [])


def full_name(name: str) -> str:
    return f"mcp__{SERVER}__{name}"


def is_own_tool(session: pb.Session, call: pb.ToolCall) -> bool:
    return call.category == pb.ToolCall.MCP and call.name in map(full_name, own_tool_names(session))
