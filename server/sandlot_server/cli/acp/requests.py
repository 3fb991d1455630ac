"""What an editor sends, and what that is in Sandlot's terms."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from acp import RequestError
from msgspec import Struct, field

from sandlot import v1 as pb

_SECRET_NAME = re.compile("key|token|secret|password|auth|cookie", re.IGNORECASE)
_MIN_SECRET_CHARS = 16  # a shorter value is likely a plain word, which masking would hide everywhere


class Pair(Struct):
    name: str
    value: str


class McpServer(Struct):
    name: str
    command: str = ""
    args: list[str] = []
    env: list[Pair] = []
    url: str = ""
    headers: list[Pair] = []


class Resource(Struct, rename="camel"):
    uri: str
    text: str | None = None
    blob: bytes = b""
    mime_type: str | None = None


class Block(Struct, rename="camel"):
    type: str
    text: str = ""
    data: bytes = b""
    mime_type: str | None = None
    uri: str | None = None
    resource: Resource | None = None


class Params(Struct, rename="camel"):
    """Those of every method."""

    session_id: str = ""
    cwd: str | None = None
    mcp_servers: list[McpServer] = field(default_factory=list)
    prompt: list[Block] = field(default_factory=list)
    mode_id: str = ""
    model_id: str = ""
    config_id: str = ""
    value: str = ""


def invalid(message: str) -> RequestError:
    return RequestError(-32602, message)


def mcp_settings(servers: list[McpServer]) -> dict[str, Any]:
    """An editor gives keys in the clear. They become secrets, which no event shows."""
    secrets: dict[str, str] = {}

    def values(pairs: list[Pair]) -> dict[str, str]:
        found = {pair.name: pair.value for pair in pairs}
        for name, value in found.items():
            if _SECRET_NAME.search(name) and len(value) >= _MIN_SECRET_CHARS:
                secrets[secret := f"EDITOR_MCP_{len(secrets) + 1}"] = value
                found[name] = f"${{{secret}}}"
        return found

    converted = [
        pb.McpServer(
            name=re.sub(r"[^A-Za-z0-9-]+", "-", it.name).strip("-"),
            command=[it.command, *it.args] if it.command else [],
            env=values(it.env),
            url=it.url,
            headers=values(it.headers),
        )
        for it in servers
    ]
    return {name: value for name, value in {"mcp_servers": converted, "secrets": secrets}.items() if value}


def prompt(blocks: list[Block], folder: Path) -> tuple[str, list[pb.Attachment]]:
    parts, quoted, files = [], [], []
    for number, block in enumerate(blocks, 1):
        if block.type == "text":
            parts.append(block.text)
        elif block.type == "image":
            name = f"image-{number}.{(block.mime_type or '').rpartition('/')[2]}"
            files.append(pb.Attachment(name=name, media_type=block.mime_type or "", data=block.data))
        elif block.type == "resource_link" and block.uri:
            parts.append(_place(block.uri, folder))
        elif resource := block.resource:
            parts.append(place := _place(resource.uri, folder))
            if resource.text is None:
                files.append(
                    pb.Attachment(
                        name=Path(place).name, media_type=resource.mime_type or "", data=resource.blob
                    )
                )
            else:
                quoted.append(f"<file name={place!r}>\n{resource.text}\n</file>")
        else:
            raise invalid(f"A prompt cannot hold {block.type}. Send text, images and resources.")
    text = ""
    for part in parts:
        text += part if not text or text[-1].isspace() or part[:1].isspace() else f" {part}"
    return "\n\n".join([*quoted, text.strip() or ", ".join(file.name for file in files)]), files


def _place(uri: str, folder: Path) -> str:
    """Relative if it is in the editor's folder, since the workspace may be a copy of that."""
    parts = urlsplit(uri)
    if parts.scheme != "file":
        return uri
    path = Path(unquote(parts.path))
    name = path.relative_to(folder) if path.is_relative_to(folder) else path
    return f"{name}#{parts.fragment}" if parts.fragment else str(name)
