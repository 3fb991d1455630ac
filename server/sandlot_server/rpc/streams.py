"""What the streaming calls of every service share."""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import TypeVar

from google.api.httpbody_pb2 import HttpBody

from sandlot_server.errors import InvalidArgument, OutOfRange
from sandlot_server.rpc.dispatch import Call
from sandlot_server.sessions.reading.content import PIECE_BYTES

T = TypeVar("T")


async def download(content_type: str, pieces: AsyncIterator[bytes]) -> AsyncGenerator[HttpBody, None]:
    """Even an empty one has a message, which carries the type."""
    empty = True
    async for piece in pieces:
        for start in range(0, len(piece), PIECE_BYTES):
            yield HttpBody(content_type=content_type, data=piece[start : start + PIECE_BYTES])
            empty = False
    if empty:
        yield HttpBody(content_type=content_type)


def last_event_id(call: Call) -> int | None:
    """Where an EventSource that has reconnected left off."""
    if not (given := str(call.metadata.get("last-event-id", "")).strip()):
        return None
    if not (given.isascii() and given.isdecimal() and len(given) < 19):
        raise OutOfRange("BAD_CURSOR", "Last-Event-ID must be the `id` of an event from this stream.")
    return int(given)


def body_length(call: Call) -> int | None:
    """An HTTP upload's Content-Length, which the front passes on under this name."""
    given = str(call.metadata.get("x-body-length", ""))
    return int(given) if given.isascii() and given.isdecimal() and len(given) < 19 else None


async def peek(pieces: AsyncIterator[T]) -> tuple[T, AsyncIterator[T]]:
    """The first piece, and all of them."""
    pieces = aiter(pieces)
    if (first := await anext(pieces, None)) is None:
        raise InvalidArgument("EMPTY_UPLOAD", "The upload has no message. Send at least one.")

    async def again() -> AsyncIterator[T]:
        yield first
        async for piece in pieces:
            yield piece

    return first, again()
