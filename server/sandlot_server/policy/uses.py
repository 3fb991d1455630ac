"""The files that a tool call names, and what it would do with them."""

import json
import posixpath
from collections.abc import Iterator
from typing import Any

from sandlot import v1 as pb
from sandlot_server.policy.command_files import EDITS, READS, Use, used_by_line

_PATH_ARGUMENTS = ("path", "file_path", "filePath", "dir_path", "paths", "source", "destination")
# These show one file, or only names.
_NOT_SEARCHES = frozenset({"read_file", "view_image", "glob", "ls", "list", "list_directory"})


def uses_of(call: pb.ToolCall, cwd: str, home: str) -> list[Use]:
    if is_command(call):
        folder = posixpath.join(cwd, call.command.cwd)
        stated = [Use(posixpath.join(folder, path), READS | EDITS) for path in paths_of(call)]
        return stated + used_by_line(call.command.line, folder, home)
    arguments = arguments_of(call)
    stated_paths = paths_of(call)
    kinds = {pb.ToolCall.READ: READS, pb.ToolCall.EDIT: EDITS}.get(call.category, READS | EDITS)
    if _is_search(call, arguments):
        only = arguments.get("glob") or arguments.get("include")
        searched = [*stated_paths, *_in_arguments(arguments)] or ["."]
        filters = (only,) if isinstance(only, str) else ()
        return [Use(posixpath.join(cwd, path), kinds, deep=True, only=filters) for path in searched]
    # Adapters fold `link/..` away, which the system does not. And an MCP tool states no paths.
    given = [path for path in _in_arguments(arguments) if ".." in path or not stated_paths]
    deep = call.category == pb.ToolCall.EDIT  # it may move or delete a folder
    return [Use(posixpath.join(cwd, path), kinds, deep=deep) for path in (*stated_paths, *given)]


def is_command(call: pb.ToolCall) -> bool:
    return call.category == pb.ToolCall.COMMAND or bool(call.command.line)


def paths_of(call: pb.ToolCall) -> list[str]:
    changed = (path for change in call.file_changes for path in (change.path, change.old_path))
    return [path for path in dict.fromkeys((*call.paths, *changed)) if path]


def arguments_of(call: pb.ToolCall) -> dict[str, Any]:
    try:
        arguments = json.loads(call.input_json)
    except (ValueError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}


def _is_search(call: pb.ToolCall, arguments: dict[str, Any]) -> bool:
    names_a_file = arguments.keys() & {"file_path", "filePath"}
    return call.category == pb.ToolCall.READ and call.name.lower() not in _NOT_SEARCHES and not names_a_file


def _in_arguments(arguments: dict[str, Any]) -> Iterator[str]:
    for value in map(arguments.get, _PATH_ARGUMENTS):
        for path in value if isinstance(value, list) else [value]:
            if path and isinstance(path, str):
                yield path
