"""Keeps known secret values out of what is stored and shown."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from mmap import mmap
from traceback import format_exception
from typing import Any

from google.protobuf.message import Message

from sandlot_server.masking.fields import texts

MASK = "[masked]"
MIN_SECRET_LENGTH = 6  # anything shorter turns up in ordinary text
_MIN_LINE_LENGTH = 20
_MIN_BEGINNING_LENGTH = 4
_MIN_DISTINCTIVE_LENGTH = 16
_MAX_UNINDEXED_FORMS = 32


class Masker:
    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = set(secrets)
        forms: set[str] = set()
        for secret in self._secrets:
            # Tool input and raw payloads are JSON, in which a value can be quoted once or twice.
            quoted = {json.dumps(secret, ensure_ascii=ascii_only)[1:-1] for ascii_only in (True, False)}
            forms |= {secret, secret.strip(), *quoted, *(json.dumps(form)[1:-1] for form in quoted)}
            # A diff or a listing puts its own text between the lines of a key file.
            forms |= {line for line in map(str.strip, secret.splitlines()) if len(line) >= _MIN_LINE_LENGTH}
        self._forms = sorted(
            (form for form in forms if len(form) >= MIN_SECRET_LENGTH), key=len, reverse=True
        )
        self._encoded = [form.encode(errors="replace") for form in self._forms]
        self._index = None
        if len(self._forms) > _MAX_UNINDEXED_FORMS:
            from sandlot_server.masking.index import Index

            self._index = Index(self._forms)

    def found_in(self, data: bytes) -> bool:
        return any(form in data for form in self._candidates_in_bytes(data))

    def may_span_pages(self, data: bytes) -> bool:
        """Like `found_in`, for a database, which splits a long value anywhere."""
        starts = (form[:64] for form in self._encoded)
        return any(each[: len(each) // 2] in data or each[len(each) // 2 :] in data for each in starts)

    @cached_property
    def distinctive(self) -> "Masker":
        """For binary and encoded data, in which a short value can occur by chance."""
        return Masker(secret for secret in self._secrets if len(secret) >= _MIN_DISTINCTIVE_LENGTH)

    def spans(self, data: bytes | mmap) -> list[tuple[int, int]]:
        """Where each secret begins and ends."""
        return _spans(data, self._candidates_in_bytes(data))

    def stars(self, text: str) -> str:
        """Keeps the length, and so any positions in the text."""
        return self._replaced(text, lambda length: "*" * length)

    def text(self, text: str) -> str:
        return self._replaced(text, lambda _: MASK)

    def fragment(self, text: str) -> str:
        """For text that may stop in the middle of a secret, with no more to come."""
        shown, held = self.stream(text)
        return shown + (held if len(held) < _MIN_BEGINNING_LENGTH else MASK)

    def traceback(self, error: BaseException) -> str:
        """The server's log masks only the server's own secrets."""
        return self.text("".join(format_exception(error)))

    def message(self, message: Message) -> None:
        for field in texts(message):
            if (masked := self.text(field.value)) != field.value:
                field.replace(masked)

    def file(self, data: bytes) -> bytes:
        """Keeps the length, so that a binary format stays readable."""
        for form in self._candidates_in_bytes(data):
            data = data.replace(form, b"*" * len(form))
        return data

    def stream(self, text: str) -> tuple[str, str]:
        """What can be shown now, and the end that must wait because a secret may begin with it."""
        held, forms = len(text), self._candidates(text)
        for form in [*forms, *self._index.begun_at_the_end_of(text)] if self._index else forms:
            start = text.find(form[0], max(0, len(text) - len(form) + 1), held)
            while start >= 0 and not form.startswith(text[start:]):
                start = text.find(form[0], start + 1, held)
            held = held if start < 0 else start
        if held < len(text):
            # Never cut through a whole secret.
            for start, end in reversed(_spans(text, forms)):
                held = start if start < held < end else held
        return self.text(text[:held]), text[held:]

    def _candidates(self, text: str) -> list[str]:
        return self._index.begun_in(text.encode(errors="replace")) if self._index else self._forms

    def _candidates_in_bytes(self, data: bytes | mmap) -> list[bytes]:
        if self._index is None:
            return self._encoded
        return [form.encode(errors="replace") for form in self._index.begun_in(data)]

    def _replaced(self, text: str, mask: Callable[[int], str]) -> str:
        if not (forms := [form for form in self._candidates(text) if form in text]):
            return text
        parts, done = [], 0
        for start, end in sorted(_spans(text, forms), key=lambda span: (span[0], -span[1])):
            if end > done:
                parts += [text[done:start], mask(end - max(start, done))]
                done = end
        return "".join(parts) + text[done:]


def _spans(data: Any, forms: Sequence[Any]) -> list[tuple[int, int]]:
    spans = []
    for form in forms:
        end = 0
        while (start := data.find(form, end)) >= 0:
            spans.append((start, end := start + len(form)))
    return sorted(spans)


def map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of a JSON value with each string changed."""
    if isinstance(value, dict):
        return {key: map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
