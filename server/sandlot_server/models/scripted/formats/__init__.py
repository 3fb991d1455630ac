"""The wire formats: one module an API, each a `Format`."""

import uuid
from collections.abc import Collection, Iterator
from typing import Protocol

import msgspec

from sandlot_server.models.scripted.conversation import Conversation, Failure, Json, Refusal, Reply

# OpenAI and Google use the same words.
QUOTA_MESSAGE = "You exceeded your current quota, please check your plan and billing details."


class Format(Protocol):
    def read(self, body: Json) -> Conversation:
        """Raises Failure for a history whose tool calls and results do not pair up."""

    def whole(self, reply: Reply, model: str) -> Json: ...

    def stream(self, reply: Reply, model: str) -> Iterator[bytes]: ...

    def error(self, failure: Failure) -> Json: ...

    def refuse(self, refusal: Refusal) -> Failure: ...

    def stream_error(self, message: str) -> bytes:
        """What ends a stream that fails after its HTTP 200."""


def check_pairs(calls: Collection[str], results: Collection[str], no_result: str, no_call: str) -> None:
    """Takes ids. Each message has a `{}` for those that are left over."""
    for left_over, message in (set(calls) - set(results), no_result), (set(results) - set(calls), no_call):
        if left_over:
            raise Failure(400, message.format(", ".join(sorted(left_over))))


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


def server_sent(data: Json) -> bytes:
    name = f"event: {data['type']}\n".encode() if "type" in data else b""
    return name + b"data: " + msgspec.json.encode(data) + b"\n\n"


def parts_of(content: str | list[Json] | None) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def text_of(content: str | list[Json] | None) -> str:
    return "\n".join(part["text"] for part in parts_of(content) if "text" in part)
