"""A model request and its reply, in terms that no wire format owns."""

import base64
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from sandlot_server.models.scripted import CACHED_INPUT_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS

Json = dict[str, Any]


@dataclass(frozen=True)
class UserText:
    text: str


@dataclass(frozen=True)
class SystemText:
    text: str


@dataclass(frozen=True)
class ToolResult:
    text: str


@dataclass(frozen=True)
class Image:
    media_type: str
    size: int

    @classmethod
    def from_base64(cls, media_type: str, data: str) -> "Image":
        return cls(media_type, len(base64.urlsafe_b64decode(data)))

    @classmethod
    def from_url(cls, url: str) -> "Image":
        if not url.startswith("data:"):
            return cls("url", 0)
        head, _, data = url.removeprefix("data:").partition(",")
        return cls.from_base64(head.partition(";")[0], data)


Entry = UserText | SystemText | ToolResult | Image


@dataclass(frozen=True)
class Tool:
    name: str
    schema: Json = field(default_factory=dict)
    description: str = ""
    namespace: str = ""
    takes_text: bool = False  # its input is free text, not JSON


@dataclass(frozen=True)
class Conversation:
    """What the model itself said earlier is left out: no reply depends on it."""

    model: str
    entries: list[Entry]
    tools: list[Tool] = field(default_factory=list)
    effort: str = ""


class Interruption(Exception):
    """Raised in place of the next delta: the reply does not finish. `verb` is the directive that says how."""

    def __init__(self, verb: str) -> None:
        super().__init__(verb)
        self.verb = verb


class Failure(Exception):
    """The reply is an HTTP error."""

    def __init__(
        self, status: int, message: str, retry_after: int | None = None, details: Json | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.retry_after = retry_after  # seconds
        self.details = details or {}  # further fields of the error, in the API's own terms


class Refusal(Exception):
    """A failure for which each API has its own status and words, which agents look for."""

    def __init__(self, cause: Literal["image", "content", "length", "quota"], **figures: int) -> None:
        super().__init__(cause)
        self.cause = cause
        self.figures = figures


@dataclass(frozen=True)
class Text:
    deltas: Iterable[str]  # can be read once


@dataclass(frozen=True)
class Thought:
    deltas: Iterable[str]


@dataclass(frozen=True)
class Call:
    tool: Tool
    arguments: Json | str


Block = Text | Thought | Call


@dataclass(frozen=True)
class Usage:
    input: int = INPUT_TOKENS  # with the two that follow
    cache_read: int = CACHED_INPUT_TOKENS
    cache_write: int = 0
    output: int = OUTPUT_TOKENS


@dataclass
class Reply:
    blocks: list[Block] = field(default_factory=list)
    usage: Usage | None = Usage()
    at_output_limit: bool = False
    delay: float = 0  # seconds before the first byte
    call: Hashable = None  # the same for a call that is sent again


def in_pieces(text: str, count: int = 4) -> Iterator[str]:
    size = max(1, -(-len(text) // count))
    return (text[at : at + size] for at in range(0, len(text), size))
