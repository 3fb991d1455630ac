"""Reads a tool call from the fields that its patches add up to."""

import json
import posixpath
import shlex
from typing import Any

from sandlot import v1 as pb
from sandlot_server.agents.acp import habits
from sandlot_server.agents.acp.fields import block_text, integer, table, tables, text
from sandlot_server.agents.contract import Json
from sandlot_server.agents.mapping import change_from_texts, workspace_path

_CATEGORIES = {
    "execute": pb.ToolCall.COMMAND,
    "edit": pb.ToolCall.EDIT,
    "delete": pb.ToolCall.EDIT,
    "move": pb.ToolCall.EDIT,
    "read": pb.ToolCall.READ,
    "search": pb.ToolCall.READ,
    "fetch": pb.ToolCall.WEB,
}
_SHELLS = {"sh", "bash", "zsh", "dash"}


def patch(fields: Json, update: Json) -> None:
    """Null changes nothing. A diff outlasts later content that has none, such as "Done"."""
    fields.update((name, value) for name, value in update.items() if value is not None)
    if diffs := [part for part in tables(update.get("content")) if part.get("type") == "diff"]:
        fields["diffs"] = diffs
    meta = table(update.get("_meta"))
    if name := habits.tool_name(meta):
        fields["name"] = name
    # Zed's extension for a command's output and its end, which some agents use unasked.
    if output := text(table(meta.get("terminal_output")).get("data")):
        fields["terminal_output"] = text(fields.get("terminal_output")) + output
    if ending := table(meta.get("terminal_exit")):
        fields["terminal_exit"] = ending


def read_call(fields: Json, cwd: str) -> pb.ToolCall:
    kind, arguments = text(fields.get("kind")), table(fields.get("rawInput"))
    call = pb.ToolCall(
        name=text(fields.get("name"), kind, "other"),
        title=text(fields.get("title")),
        category=_CATEGORIES.get(kind, pb.ToolCall.OTHER),
        input_json=json.dumps(fields["rawInput"], ensure_ascii=False) if "rawInput" in fields else "",
        output=_output(fields),
        file_changes=[_change(diff, kind, cwd) for diff in tables(fields.get("diffs"))],
    )
    paths = [text(place.get("path")) for place in tables(fields.get("locations"))]
    paths += [change.path for change in call.file_changes]
    if call.name.startswith("mcp__"):
        call.category = pb.ToolCall.MCP
    elif call.category == pb.ToolCall.COMMAND:
        call.command.CopyFrom(_command(fields))
        call.input_json = call.input_json or json.dumps({"command": call.command.line}, ensure_ascii=False)
    elif call.file_changes:
        call.category = pb.ToolCall.EDIT
    elif call.category in (pb.ToolCall.EDIT, pb.ToolCall.READ):
        paths.append(text(*map(arguments.get, ("path", "file_path", "filePath"))))
    call.paths.extend(dict.fromkeys(workspace_path(path, cwd) for path in paths if path))
    if kind == "delete" and not call.file_changes:
        call.file_changes.extend(pb.FileChange(path=path, kind=pb.FileChange.DELETED) for path in call.paths)
    return call


def _change(diff: Json, kind: str, cwd: str) -> pb.FileChange:
    before, after = diff.get("oldText"), text(diff.get("newText"))
    return change_from_texts(
        text(diff.get("path")),
        before if isinstance(before, str) else None,
        None if kind == "delete" and not after else after,
        cwd,
    )


def _command(fields: Json) -> pb.Command:
    """The protocol types none of this, so these are the names that agents use."""
    title, arguments = text(fields.get("title")), table(fields.get("rawInput"))
    result = table(fields.get("rawOutput")) | table(fields.get("terminal_exit"))
    # While the model is still writing the call, its title is a stand-in such as "Terminal".
    if fields.get("status") == "pending" and not fields.get("has_asked"):
        title = ""
    if len(title) > 2 and title[0] == title[-1] == "`":
        title = title[1:-1]
    return pb.Command(
        line=_line(arguments.get("command") or arguments.get("cmd")) or title,
        cwd=text(arguments.get("cwd"), arguments.get("workdir")),
        exit_code=integer(
            result.get("exitCode"), result.get("exit_code"), table(result.get("metadata")).get("exit")
        ),
    )


def _line(command: Any) -> str:
    if not isinstance(command, list):
        return text(command)
    words = list(map(str, command))
    if len(words) == 3 and posixpath.basename(words[0]) in _SHELLS and words[1] in ("-c", "-lc"):
        return words[2]
    return shlex.join(words)


def _output(fields: Json) -> str:
    if printed := text(fields.get("terminal_output")):
        return printed
    blocks = [table(part.get("content")) for part in tables(fields.get("content"))]
    if shown := "\n".join(filter(None, map(block_text, blocks))):
        return shown
    raw = fields.get("rawOutput", "")
    result = table(raw)
    streams = text(result.get("stdout")) + text(result.get("stderr"))
    if isinstance(raw, str) or result.keys() & {"output", "formatted_output", "stdout", "stderr"}:
        return text(raw, result.get("output"), result.get("formatted_output"), streams)
    return json.dumps(raw, ensure_ascii=False)
