"""Refuses a request of very many small fields before it is parsed: two bytes can become a hundred."""

from contextlib import suppress
from typing import Any

from sandlot_server.errors import ResourceExhausted

MAX_FIELDS = 50_000
_VARINT, _WITH_LENGTH, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types


def refuse_too_many_fields(data: bytes, descriptor: Any) -> None:
    count, messages = 0, [(descriptor, 0, len(data))]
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
                at, count = at + size, count + 1
                if count > MAX_FIELDS:
                    message = f"A request may have {MAX_FIELDS:,} fields and list entries in all. Send fewer."
                    raise ResourceExhausted("REQUEST_TOO_LARGE", message)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for length, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * length
        if byte < 0x80:
            return value, at + length + 1
    raise IndexError
