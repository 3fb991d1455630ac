"""The wire formats: one module an API, each a `Format`."""

import uuid
from collections.abc import Iterator
from typing import Protocol

import msgspec

from sandlot_server.models.scripted.conversation import Block, Conversation, Failure, Json


class Format(Protocol):
    def read(self, body: Json) -> Conversation: ...

    def whole(self, reply: list[Block], model: str) -> Json: ...

    def stream(self, reply: list[Block], model: str) -> Iterator[bytes]: ...

    def error(self, failure: Failure) -> Json: ...


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def server_sent(data: Json) -> bytes:
    name = f"event: {data['type']}\n".encode() if "type" in data else b""
    return name + b"data: " + msgspec.json.encode(data) + b"\n\n"


def parts_of(content: str | list[Json] | None) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def text_of(content: str | list[Json] | None) -> str:
    return "\n".join(part["text"] for part in parts_of(content) if "text" in part)
