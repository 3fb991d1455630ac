"""Reads MCP servers, tools and skills from the files in which agents usually keep them."""

import json
import re
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal

from click import BadParameter
from msgspec import Meta, Struct, field

from sandlot import v1 as pb
from sandlot_server.config.loader import convert, read_text
from sandlot_server.errors import InvalidArgument

MAX_SKILL_BYTES = 512 << 10  # what a whole session's settings may have


class _McpEntry(Struct):
    type: Literal["stdio", "http"] | None = None
    command: str = ""
    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    url: str = ""
    headers: dict[str, str] = field(default_factory=dict)


class _ToolEntry(Struct, forbid_unknown_fields=True):
    name: str
    description: str = ""
    input_schema: dict[str, Any] | None = None
    timeout: Annotated[float, Meta(gt=0, le=86_400)] | None = None  # in seconds


def read_tools(path: Path) -> list[pb.Tool]:
    tools = []
    for entry in convert(read_json(path), list[_ToolEntry], path):
        schema = "" if entry.input_schema is None else json.dumps(entry.input_schema)
        tools.append(pb.Tool(name=entry.name, description=entry.description, input_schema_json=schema))
        if entry.timeout:
            tools[-1].timeout.FromNanoseconds(int(entry.timeout * 1e9))
    return tools


def mcp_server(name: str, command_or_url: str) -> pb.McpServer:
    if command_or_url.lower().startswith(("http://", "https://")):
        return pb.McpServer(name=name, url=command_or_url)
    try:
        return pb.McpServer(name=name, command=shlex.split(command_or_url))
    except ValueError as error:
        raise BadParameter(f"cannot split the command of {name}: {error}.", param_hint="--mcp") from None


def read_json(path: Path) -> object:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InvalidArgument("BAD_FILE", f"{path} is not valid JSON: {error}.") from None


def read_mcp_servers(path: Path) -> list[pb.McpServer]:
    data = read_json(path)
    if not isinstance(data, dict) or "mcpServers" not in data:
        raise InvalidArgument(
            "BAD_FILE", f'{path} has no servers. Write {{"mcpServers": {{"NAME": {{...}}}}}}.'
        )
    return [
        pb.McpServer(
            name=name,
            command=[entry.command, *entry.args] if entry.command else [],
            env=entry.env,
            url=entry.url,
            headers=entry.headers,
        )
        for name, entry in convert(data["mcpServers"], dict[str, _McpEntry], path).items()
    ]


def read_skill(folder: Path) -> pb.Skill:
    """A folder in the Agent Skills format: SKILL.md, with YAML front matter, and any other text files."""
    import yaml

    folder = folder.parent if folder.name.lower() == "skill.md" else folder
    main = next((path for path in sorted(folder.iterdir()) if path.name.lower() == "skill.md"), None)
    if main is None:
        raise InvalidArgument("BAD_FILE", f"{folder} has no SKILL.md. Name a skill's folder.")
    files: dict[str, str] = {}
    room = MAX_SKILL_BYTES
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in name.parts):
            if (room := room - path.stat().st_size) < 0:
                raise InvalidArgument(
                    "BAD_FILE", f"{folder} holds over 512 KiB. Remove what the skill can spare."
                )
            files[name.as_posix()] = read_text(path)

    parts = re.fullmatch(r"\s*---[ \t]*\n(.*?)\n---[ \t]*\n(.*)", files.pop(main.name, ""), re.DOTALL)
    try:
        head = yaml.safe_load(parts[1]) if parts else None
    except yaml.YAMLError as error:
        raise InvalidArgument("BAD_FILE", f"{main}: the front matter is not valid YAML: {error}") from None
    head = {str(key).lower(): value for key, value in head.items()} if isinstance(head, dict) else {}
    if not (parts and head.get("description")):
        raise InvalidArgument(
            "BAD_FILE", f"{main} must start with `description: ...` between two `---` lines."
        )
    return pb.Skill(
        name=str(head.get("name") or folder.resolve().name),
        description=str(head["description"]).strip(),
        instructions=parts[2].strip(),
        files=files,
    )
