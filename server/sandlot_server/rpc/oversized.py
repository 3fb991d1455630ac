"""Refuses, before it is parsed, a request with too many fields or too much text. Parsing multiplies both."""

from contextlib import suppress
from typing import Any

from sandlot_server.errors import ResourceExhausted

MAX_FIELDS = 50_000
_MAX_TEXT_BYTES = 8 << 20
_VARINT, _WITH_LENGTH, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types


def refuse_oversized(data: bytes, descriptor: Any) -> None:
    count, text_bytes, messages = 0, 0, [(descriptor, 0, len(data))]
    with suppress(IndexError):  # the parser says that it is malformed
        while messages:
            descriptor, at, end = messages.pop()
            while at < end:
                tag, at = _varint(data, at)
                size = _FIXED_BYTES.get(tag & 7, 0)
                if tag & 7 == _VARINT:
                    _, at = _varint(data, at)
                elif tag & 7 == _WITH_LENGTH:
                    size, at = _varint(data, at)
                    field = descriptor.fields_by_number.get(tag >> 3 & 0x1FFFFFFF)
                    if field and field.message_type:
                        messages.append((field.message_type, at, at + size))
                    elif field and field.type == field.TYPE_STRING:
                        text_bytes += size
                at, count = at + size, count + 1
                if count > MAX_FIELDS or text_bytes > _MAX_TEXT_BYTES:
                    raise ResourceExhausted(
                        "REQUEST_TOO_LARGE",
                        f"A request may have {MAX_FIELDS:,} fields and list entries, and 8 MiB of text. "
                        "Send less, or send it as a file.",
                    )


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for length, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * length
        if byte < 0x80:
            return value, at + length + 1
    raise IndexError
