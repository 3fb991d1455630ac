"""Keeps every event small enough for a default client, and what is cut from it whole."""

import hashlib
import json
from collections.abc import Callable
from functools import partial
from typing import Any

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from sandlot import v1 as pb
from sandlot_server.masking.fields import lists, texts

MAX_EVENT_BYTES = 1_000_000  # leaves room under 1 MiB for the marks
_KEEP_BYTES = (256 << 10, 16 << 10, 1 << 10)
_MAX_CUTS = 64


def content_id(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def head(data: bytes | bytearray, size: int) -> str:
    """The first bytes, without half a character."""
    return data[:size].decode(errors="ignore")


def fit(event: pb.Event, keep: Callable[[bytes], str]) -> None:
    """Cuts the longest texts, then the longest lists. `keep` stores content and returns its id."""
    payload = getattr(event, event.WhichOneof("payload") or "")
    if len(raw := event.raw_json.encode()) > _KEEP_BYTES[1]:
        event.raw_json = head(raw, _KEEP_BYTES[1])
        event.truncated.add(field="raw_json", content_id=keep(raw), size_bytes=len(raw))
    owner = payload if hasattr(payload, "truncated") else event

    def mark(path: str, whole: Callable[[], bytes]) -> None:
        if all(earlier.field != path for earlier in owner.truncated):
            data = whole()
            owner.truncated.add(field=path, content_id=keep(data), size_bytes=len(data))

    longest = sorted(texts(owner), key=lambda text: len(text.value), reverse=True)[:_MAX_CUTS]
    for size in _KEEP_BYTES:
        for text in longest:
            if len(data := text.value.encode()) > size:
                if event.ByteSize() <= MAX_EVENT_BYTES:
                    return
                mark(text.path, text.value.encode)
                text.replace(head(data, size))
    while event.ByteSize() > MAX_EVENT_BYTES:
        candidates = (entry for entry in lists(owner) if entry[0] != "truncated")
        path, values = max(candidates, key=lambda entry: sum(map(_size, entry[1])))
        mark(path, partial(as_json, values))
        del values[len(values) // 2 :]


def _size(value: Any) -> int:
    return 2 + (value.ByteSize() if isinstance(value, Message) else len(value))


def as_json(values: Any) -> bytes:
    entries = (json.dumps(MessageToDict(each) if isinstance(each, Message) else each) for each in values)
    return f"[{', '.join(entries)}]".encode()
