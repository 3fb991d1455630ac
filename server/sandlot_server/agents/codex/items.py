"""Codex's thread items that are tool calls, as Sandlot's."""

import json
import re
import shlex
from collections.abc import Callable, Sequence

from sandlot import v1 as pb
from sandlot_server.agents.contract import Json
from sandlot_server.agents.mapping import change_from_hunks, change_from_texts, workspace_path

# Any other shell stays in the line, so that a rule for the command does not allow the shell too.
_SYSTEM_SHELL = re.compile(r"(/usr|/usr/local|/opt/homebrew)?/bin/(ba|z)?sh")
# An interrupt also declines what waits for approval. The core knows which calls were really denied.
_STATUSES = {"failed": pb.Item.FAILED, "declined": pb.Item.CANCELLED, "interrupted": pb.Item.CANCELLED}


def tool_call(item: Json, cwd: str) -> pb.ToolCall | None:
    """None if the item is of no known kind."""
    build = _BUILDERS.get(item["type"])
    return build(item, cwd) if build else None


def final_status(item: Json) -> pb.Item.Status.ValueType:
    return _STATUSES.get(item.get("status", ""), pb.Item.COMPLETED)


def command_line(command: str) -> str:
    """What the model wrote, without the `bash -c` that Codex puts around it."""
    try:
        argv = shlex.split(command)
    except ValueError:
        return command
    wrapped = len(argv) == 3 and _SYSTEM_SHELL.fullmatch(argv[0]) and argv[1] in ("-lc", "-c")
    return argv[2] if wrapped else command


def _command(item: Json, cwd: str) -> pb.ToolCall:
    line = command_line(item["command"])
    return pb.ToolCall(
        name="exec_command",
        title=line.partition("\n")[0],
        category=pb.ToolCall.COMMAND,
        input_json=_json({"cmd": line}),
        output=item.get("aggregatedOutput") or "",
        command=pb.Command(line=line, cwd=item.get("cwd") or "", exit_code=item.get("exitCode")),
    )


def _patch(item: Json, cwd: str) -> pb.ToolCall:
    changes = [_file_change(change, cwd) for change in item["changes"]]
    return pb.ToolCall(
        name="apply_patch",
        title=f"Edit {', '.join(change.path for change in changes)}",
        category=pb.ToolCall.EDIT,
        input_json=_json({"changes": item["changes"]}),
        file_changes=changes,
        paths=[path for change in changes for path in (change.old_path, change.path) if path],
    )


def _file_change(change: Json, cwd: str) -> pb.FileChange:
    path, kind, diff = change["path"], change["kind"], change["diff"]
    if kind["type"] == "add":
        return change_from_texts(path, None, diff, cwd)
    if kind["type"] == "delete":
        return change_from_texts(path, diff, None, cwd)
    destination = kind.get("move_path")
    hunks = diff.removesuffix(f"\n\nMoved to: {destination}")
    result = change_from_hunks(destination or path, pb.FileChange.MODIFIED, hunks, cwd)
    if destination:
        result.old_path = workspace_path(path, cwd)
    return result


def _mcp(item: Json, cwd: str) -> pb.ToolCall:
    content = (item.get("result") or {}).get("content") or ()
    return pb.ToolCall(
        name=f"mcp__{item['server']}__{item['tool']}",
        title=f"{item['server']}: {item['tool']}",
        category=pb.ToolCall.MCP,
        input_json=_json(item["arguments"] or {}),
        output=(item.get("error") or {}).get("message") or _text(content),
    )


def _dynamic(item: Json, cwd: str) -> pb.ToolCall:
    return pb.ToolCall(
        name=item["tool"],
        title="Ask a question",
        category=pb.ToolCall.OTHER,
        input_json=_json(item["arguments"]),
        output=_text(item.get("contentItems") or ()),
    )


def _web_search(item: Json, cwd: str) -> pb.ToolCall:
    return pb.ToolCall(
        name="web_search",
        title=f"Search the web for {item['query']}" if item["query"] else "Search the web",
        category=pb.ToolCall.WEB,
        input_json=_json(item.get("action") or {"query": item["query"]}),
    )


def _image_view(item: Json, cwd: str) -> pb.ToolCall:
    path = workspace_path(item["path"], cwd)
    return pb.ToolCall(
        name="view_image",
        title=f"View {path}",
        category=pb.ToolCall.READ,
        input_json=_json({"path": item["path"]}),
        paths=[path],
    )


def _collaboration(item: Json, cwd: str) -> pb.ToolCall:
    """Waiting for a sub-agent, or telling it something. Starting one is an item of its own."""
    return pb.ToolCall(
        name=item["tool"],
        title=f"Sub-agents: {item['tool']}",
        category=pb.ToolCall.OTHER,
        input_json=_json({"agents": item["receiverThreadIds"], "message": item["prompt"]}),
        output="\n".join(state["message"] or state["status"] for state in item["agentsStates"].values()),
    )


def subagent(name: str, task: str, output: str = "") -> pb.ToolCall:
    return pb.ToolCall(
        name="spawn_agent",
        title=name or task.partition("\n")[0] or "Sub-agent",
        category=pb.ToolCall.SUBAGENT,
        input_json=_json({"task_name": name} if name else {"message": task}),
        output=output,
    )


def _sleep(item: Json, cwd: str) -> pb.ToolCall:
    return pb.ToolCall(
        name="sleep",
        title=f"Sleep for {item['durationMs'] / 1000:g} s",
        category=pb.ToolCall.OTHER,
        input_json=_json({"duration_ms": item["durationMs"]}),
    )


def _text(content: Sequence[Json]) -> str:
    return "\n".join(part["text"] if "text" in part else f"[{part.get('type')}]" for part in content)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


_BUILDERS: dict[str, Callable[[Json, str], pb.ToolCall]] = {
    "commandExecution": _command,
    "fileChange": _patch,
    "mcpToolCall": _mcp,
    "dynamicToolCall": _dynamic,
    "webSearch": _web_search,
    "imageView": _image_view,
    "collabAgentToolCall": _collaboration,
    "sleep": _sleep,
}
