"""OpenCode's tool calls as ToolCall messages."""

from collections.abc import Iterable

import msgspec

from sandlot import v1 as pb
from sandlot_server.agents.contract import Json
from sandlot_server.agents.mapping import change_from_hunks, hunks_of, workspace_path
from sandlot_server.agents.opencode.launch import COMMAND_PREFIX

# These have events of their own, which become a Plan and a Question.
HIDDEN = frozenset({"todowrite", "question"})

# For each tool: its category, and the argument that makes its title.
_TOOLS = {
    "bash": (pb.ToolCall.COMMAND, "command"),
    "edit": (pb.ToolCall.EDIT, "filePath"),
    "write": (pb.ToolCall.EDIT, "filePath"),
    "apply_patch": (pb.ToolCall.EDIT, ""),
    "read": (pb.ToolCall.READ, "filePath"),
    "glob": (pb.ToolCall.READ, "pattern"),
    "grep": (pb.ToolCall.READ, "pattern"),
    "webfetch": (pb.ToolCall.WEB, "url"),
    "websearch": (pb.ToolCall.WEB, "query"),
    "task": (pb.ToolCall.SUBAGENT, "description"),
    "skill": (pb.ToolCall.OTHER, "name"),
    "list_mcp_resources": (pb.ToolCall.MCP, "server"),
    "list_mcp_resource_templates": (pb.ToolCall.MCP, "server"),
    "read_mcp_resource": (pb.ToolCall.MCP, "uri"),
}
_CHANGE_KINDS = {"add": pb.FileChange.ADDED, "delete": pb.FileChange.DELETED}


def describe(tool: str, arguments: Json, session: pb.Session) -> pb.ToolCall:
    category, subject = _TOOLS.get(tool, (pb.ToolCall.OTHER, ""))
    if tool not in _TOOLS and (name := _mcp_name(tool, (server.name for server in session.mcp_servers))):
        tool, category = name, pb.ToolCall.MCP
    call = pb.ToolCall(name=tool, category=category)
    if category == pb.ToolCall.COMMAND:
        call.command.line = str(arguments.get("command", "")).removeprefix(COMMAND_PREFIX)
        call.command.cwd = str(arguments.get("workdir") or "")
        arguments = arguments | {"command": call.command.line}
    elif category == pb.ToolCall.READ or ("filePath" in arguments and category == pb.ToolCall.EDIT):
        path = arguments.get("filePath" if subject == "filePath" else "path") or "."
        call.paths.append(workspace_path(str(path), session.cwd))
    detail = call.paths[0] if subject == "filePath" and call.paths else str(arguments.get(subject) or "")
    bare = category in (pb.ToolCall.COMMAND, pb.ToolCall.SUBAGENT)
    call.title = (detail if bare and detail else f"{tool} {detail}").strip().partition("\n")[0]
    call.input_json = msgspec.json.encode(arguments).decode()
    return call


def _mcp_name(tool: str, servers: Iterable[str]) -> str:
    """OpenCode says SERVER_TOOL, and a server's name may hold an underscore too."""
    server = max((name for name in servers if tool.startswith(f"{name}_")), key=len, default="")
    return server and f"mcp__{server}__{tool[len(server) + 1 :]}"


def add_changes(call: pb.ToolCall, metadata: Json, cwd: str) -> None:
    """Takes an edit's diffs from its permission request, the one place where all three tools give them."""
    for file in metadata.get("files") or [{"filePath": metadata["filepath"], "patch": metadata["diff"]}]:
        hunks = hunks_of(file["patch"])
        guess = pb.FileChange.ADDED if hunks.startswith("@@ -0,0 ") else pb.FileChange.MODIFIED
        kind = _CHANGE_KINDS.get(file["type"], pb.FileChange.MODIFIED) if "type" in file else guess
        change = change_from_hunks(file.get("movePath") or file["filePath"], kind, hunks, cwd)
        if file.get("movePath"):
            change.old_path = workspace_path(file["filePath"], cwd)
        call.file_changes.append(change)
    call.paths[:] = [path for change in call.file_changes for path in (change.old_path, change.path) if path]
    call.title = f"{call.name} {', '.join(call.paths)}"


def add_result(call: pb.ToolCall, state: Json) -> pb.Item.Status.ValueType:
    metadata = state.get("metadata") or {}
    if state["status"] == "error":
        call.output = state["error"]
        return pb.Item.CANCELLED if metadata.get("interrupted") else pb.Item.FAILED
    call.output = state["output"]
    if call.category != pb.ToolCall.COMMAND:
        # A call that names no tool or breaks its schema is answered by the tool "invalid".
        return pb.Item.FAILED if call.name == "invalid" else pb.Item.COMPLETED
    if call.output == "(no output)":
        call.output = ""
    if metadata.get("exit") is None:
        return pb.Item.CANCELLED if "User aborted the command" in call.output else pb.Item.FAILED
    call.command.exit_code = metadata["exit"]
    return pb.Item.FAILED if call.command.exit_code else pb.Item.COMPLETED
