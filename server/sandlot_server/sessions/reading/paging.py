"""Pages of lists, bounded in count and in bytes."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Protocol, TypeVar

from google.protobuf.message import Message

from sandlot_server.errors import InvalidArgument

M = TypeVar("M", bound=Message)

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 1000
PAGE_BYTES = 2 << 20  # one more message of 1 MiB still fits a default client


class PageRequest(Protocol):
    page_size: int
    page_token: str


def page_size(request: PageRequest) -> int:
    if request.page_size < 0:
        raise InvalidArgument("BAD_PAGE", "page_size must not be negative.")
    return min(request.page_size or DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE)


def token_numbers(request: PageRequest, count: int = 1) -> list[int]:
    """A page token is numbers joined by dots. No token reads as zeros."""
    parts = request.page_token.split(".") if request.page_token else ["0"] * count
    if len(parts) != count or not all(
        part.isascii() and part.isdecimal() and len(part) < 20 and int(part) < 1 << 63 for part in parts
    ):
        raise InvalidArgument("BAD_PAGE", "page_token is not one of this list. Use the last next_page_token.")
    return [int(part) for part in parts]


async def collect(
    request: PageRequest, entries: AsyncGenerator[tuple[object, M], None]
) -> tuple[list[M], str]:
    """One page and the next one's token, from messages that each come with the token that follows them."""
    limit = page_size(request)
    page: list[M] = []
    size, token = 0, ""
    async with aclosing(entries):
        async for after, message in entries:
            if len(page) == limit or size >= PAGE_BYTES:
                return page, token
            page.append(message)
            size, token = size + message.ByteSize(), str(after)
    return page, ""


def slice_of(request: PageRequest, entries: Sequence[M]) -> tuple[Sequence[M], str]:
    """One page of a short list that is in memory."""
    [start] = token_numbers(request)
    end, size = start, 0
    while end < min(start + page_size(request), len(entries)) and size < PAGE_BYTES:
        end, size = end + 1, size + entries[end].ByteSize()
    return entries[start:end], str(end) if end < len(entries) else ""
