"""Amp's tool calls as ToolCall messages."""

import re

import msgspec

from sandlot import v1 as pb
from sandlot_server.agents.contract import Garbage, Json
from sandlot_server.agents.json_lines import parse
from sandlot_server.agents.mapping import change_from_hunks, change_from_texts, workspace_path

_CATEGORIES = {
    name: category
    for category, names in {
        pb.ToolCall.COMMAND: "Bash shell_command async_shell_command",
        pb.ToolCall.EDIT: "create_file edit_file delete_file undo_edit format_file apply_patch",
        pb.ToolCall.READ: "Read Grep Glob glob view_media",
        pb.ToolCall.WEB: "web_search read_web_page",
        pb.ToolCall.MCP: "read_mcp_resource",
        pb.ToolCall.SUBAGENT: "Task oracle finder librarian",
    }.items()
    for name in names.split()
}
_SUBJECTS = ("description", "path", "pattern", "url", "query", "name")
_PATCHED_FILE = re.compile(r"^[ \t]*\*\*\* (?:(?:Add|Update|Delete) File|Move to):[ \t]*(.*\S)", re.MULTILINE)


def describe(name: str, arguments: Json, cwd: str) -> pb.ToolCall:
    category = pb.ToolCall.MCP if name.startswith("mcp__") else _CATEGORIES.get(name, pb.ToolCall.OTHER)
    call = pb.ToolCall(name=name, category=category, input_json=msgspec.json.encode(arguments).decode())
    texts = {key: value for key, value in arguments.items() if isinstance(value, str)}
    subject = next((texts[key] for key in _SUBJECTS if texts.get(key)), "")
    call.title = f"{name} {subject}".strip().partition("\n")[0]
    if category == pb.ToolCall.COMMAND:
        call.command.line = texts.get("cmd" if name == "Bash" else "command", "")
        call.command.cwd = texts.get("cwd") or texts.get("workdir", "")
        call.title = call.command.line.strip().partition("\n")[0]
    elif name == "apply_patch":
        call.paths.extend(
            workspace_path(path, cwd) for path in _PATCHED_FILE.findall("\n".join(texts.values()))
        )
    elif category in (pb.ToolCall.READ, pb.ToolCall.EDIT) and (path := texts.get("path")):
        call.paths.append(workspace_path(path, cwd))
        if name == "create_file":
            call.file_changes.append(change_from_texts(path, None, texts.get("content", ""), cwd))
        elif name == "edit_file":
            # Only the replaced text is known, not its place in the file.
            before, after = (texts.get(key, "").removesuffix("\n") + "\n" for key in ("old_str", "new_str"))
            call.file_changes.append(change_from_texts(path, before, after, cwd))
        elif name == "delete_file":
            call.file_changes.append(change_from_hunks(path, pb.FileChange.DELETED, "", cwd))
    return call


def add_result(call: pb.ToolCall, text: str, is_error: bool) -> pb.Item.Status.ValueType:
    call.output = text
    if call.category == pb.ToolCall.COMMAND and not isinstance(result := parse(text.encode()), Garbage):
        if isinstance(result.get("output"), str):
            call.output = result["output"]
        if isinstance(result.get("exitCode"), int):
            call.command.exit_code = result["exitCode"]
    return pb.Item.FAILED if is_error or call.command.exit_code else pb.Item.COMPLETED
