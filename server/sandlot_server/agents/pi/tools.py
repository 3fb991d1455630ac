"""Pi's tool calls, as Sandlot's."""

import json

from sandlot import v1 as pb
from sandlot_server.agents import question_tool
from sandlot_server.agents.contract import Json
from sandlot_server.agents.mapping import change_from_hunks, hunks_of, plan_step, workspace_path

_STEP_STATUSES = ["pending", "in_progress", "completed"]
_STEP = {
    "type": "object",
    "properties": {"step": {"type": "string"}, "status": {"type": "string", "enum": _STEP_STATUSES}},
    "required": ["step", "status"],
}
TODO_TOOL: Json = {
    "name": "update_plan",
    "description": "Show the user your to-do list for work of several steps. Give the whole list each time.",
    "parameters": {
        "type": "object",
        "properties": {"plan": {"type": "array", "items": _STEP}},
        "required": ["plan"],
    },
}

_FILE_TOOLS = {"read": pb.ToolCall.READ, "write": pb.ToolCall.EDIT, "edit": pb.ToolCall.EDIT}
_MCP_RESOURCE_TOOLS = ("list_mcp_resources", "list_mcp_resource_templates", "read_mcp_resource")


def tool_call(name: str, arguments: object, session: pb.Session, preview: Json | None = None) -> pb.ToolCall:
    """The arguments are the model's, and may be anything. `preview` is what our extension worked out."""
    call = pb.ToolCall(name=name, title=name, category=pb.ToolCall.OTHER)
    call.input_json = json.dumps(arguments, ensure_ascii=False)
    given = {**(arguments if isinstance(arguments, dict) else {}), **(preview or {})}
    if name == "bash":
        call.category = pb.ToolCall.COMMAND
        call.command.line, call.command.cwd = str(given.get("command", "")), session.cwd
        call.title = call.command.line.partition("\n")[0]
    elif name in _FILE_TOOLS:
        path = workspace_path(str(given.get("path", "")), session.cwd)
        call.category, call.title = _FILE_TOOLS[name], f"{name.capitalize()} {path}"
        call.paths.append(path)
        if preview and "patch" in preview:
            _set_change(call, preview["patch"], preview["added"], session.cwd)
    elif name.startswith("mcp__") or name in _MCP_RESOURCE_TOOLS:
        call.category = pb.ToolCall.MCP
        call.name = call.title = _mcp_name(name, session)
    elif name == question_tool.NAME:
        call.title = "Ask a question"
    return call


def add_result(call: pb.ToolCall, result: Json, cwd: str) -> None:
    call.output = text_of(result)
    if call.name == "bash" and "exit_code" in (outcome := result.get("structuredContent") or {}):
        call.command.exit_code = outcome["exit_code"]
        call.output = outcome["output"]
    elif call.name == "edit" and (patch := (result.get("details") or {}).get("patch")):
        _set_change(call, patch, False, cwd)  # the file may have changed since the preview


def text_of(result: Json) -> str:
    return "\n".join(part.get("text", f"[{part['type']}]") for part in result.get("content") or ())


def plan_of(arguments: Json) -> pb.Plan:
    return pb.Plan(steps=[plan_step(str(step["step"]), step["status"]) for step in arguments["plan"]])


def _set_change(call: pb.ToolCall, patch: str, added: bool, cwd: str) -> None:
    kind = pb.FileChange.ADDED if added else pb.FileChange.MODIFIED
    change = change_from_hunks(call.paths[0], kind, hunks_of(patch), cwd)
    if not patch:  # a binary file
        change.diff = ""
    del call.file_changes[:]
    call.file_changes.append(change)


def _mcp_name(name: str, session: pb.Session) -> str:
    """With the dashes of the server's name, which Pi turns into underscores."""
    for server in sorted(session.mcp_servers, key=lambda server: -len(server.name)):
        if name.startswith(prefix := f"mcp__{server.name.replace('-', '_')}__"):
            return f"mcp__{server.name}__{name.removeprefix(prefix)}"
    return name
