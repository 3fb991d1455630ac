"""Reads a reply as it passes, for its usage and for how it ends. It keeps one event at most."""

import json
import re
from contextlib import suppress
from typing import Any

from sandlot_server.config import Api
from sandlot_server.models.relay.calls import Ending, Tokens

Json = dict[str, Any]

# Most events are deltas, which are not worth decoding.
_TELLING = re.compile(
    rb'"(?:(?:usage|error)"\s*:\s*[{"]|usageMetadata"|finish_reason"\s*:\s*"|(?:finish|block)Reason"'
    rb'|message_(?:start|delta|stop)"|response\.(?:completed|incomplete|failed)"|error"\s*[,}])'
)
_DONE = re.compile(rb"data: ?\[DONE\]\n")
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+("|\\?\Z)', re.DOTALL)
_LONG_STRING_BYTES = 4 << 10
_LONG_EVENT_BYTES = 128 << 10
_MAX_EVENT_BYTES = 4 << 20  # even without its long strings
_MAX_COUNT = 1 << 40

_ENDINGS = {
    **dict.fromkeys(
        ("max_tokens", "length", "max_output_tokens", "model_context_window_exceeded", "model_length"),
        Ending.TRUNCATED,
    ),
    **dict.fromkeys(
        ("refusal", "content_filter", "safety", "recitation", "blocklist", "prohibited_content", "spii"),
        Ending.FILTERED,
    ),
    **dict.fromkeys(
        ("error", "failed", "incomplete", "other", "malformed_function_call", "unexpected_tool_call"),
        Ending.BROKEN,
    ),
}


class ReplyReader:
    def __init__(self, api: Api) -> None:
        self.model = ""
        self.ending: Ending | None = None  # None while the reply has not said
        self.reason = ""  # the provider's word for it
        self.error: object = None  # that the reply turned into
        self.closed = False  # its last event has come
        self._api = api
        self._usage: Json = {}
        self._pending = bytearray()
        self._is_stream: bool | None = None  # of events, rather than one JSON value
        self._shorten_at = _LONG_EVENT_BYTES

    def feed(self, chunk: bytes) -> None:
        if self._is_stream is None and (start := chunk.lstrip()[:1]):
            self._is_stream = start not in b"{["
        seen = max(len(self._pending) - 1, 0)
        self._pending += chunk.replace(b"\r", b"")
        if self._is_stream and (end := self._pending.rfind(b"\n\n", seen)) >= 0:
            events = self._pending[: end + 2]
            del self._pending[: end + 2]
            self._shorten_at = _LONG_EVENT_BYTES
            self._read_events(events)
        if len(self._pending) > self._shorten_at:
            # Some events repeat the whole answer, and so does a reply that is not streamed.
            shorter = _STRING.sub(_emptied_if_long, self._pending)
            self._pending = bytearray(shorter if len(shorter) < _MAX_EVENT_BYTES else b"")
            self._shorten_at = max(_LONG_EVENT_BYTES, 2 * len(self._pending))

    def finish(self) -> None:
        """The body has come to its end."""
        if self._is_stream:
            self._read_events(self._pending + b"\n\n")
        elif self._read(self._pending) and self.ending is None:
            self.ending = Ending.WHOLE

    def tokens(self) -> Tokens | None:
        def count(*path: str) -> int:
            value: Any = self._usage
            for name in path:
                value = value.get(name) if isinstance(value, dict) else None
            return int(value) if isinstance(value, int | float) and 0 < value < _MAX_COUNT else 0

        hour = searches = written = 0
        if self._api == "anthropic-messages":
            read, written = count("cache_read_input_tokens"), count("cache_creation_input_tokens")
            sent, made = count("input_tokens") + read + written, count("output_tokens")
            hour = count("cache_creation", "ephemeral_1h_input_tokens")
            searches = count("server_tool_use", "web_search_requests")
        elif self._api == "gemini":
            sent = count("promptTokenCount") + count("toolUsePromptTokenCount")
            made = count("candidatesTokenCount") + count("thoughtsTokenCount")
            read = count("cachedContentTokenCount")
        else:
            inward, outward = ("prompt", "completion") if self._api == "openai-chat" else ("input", "output")
            sent, made = count(f"{inward}_tokens"), count(f"{outward}_tokens")
            read = count(f"{inward}_tokens_details", "cached_tokens")
            written = count(f"{inward}_tokens_details", "cache_write_tokens")
        if not sent + made:  # some servers fill in zeros for what they do not count
            return None
        cost = self._usage.get("cost")
        # With the caller's own key at OpenRouter, `cost` is only its fee.
        charged = isinstance(cost, int | float) and 0 <= cost < _MAX_COUNT and not self._usage.get("is_byok")
        return Tokens(sent, made, read, written, hour, searches, cost if charged else None)

    def _read_events(self, events: bytearray) -> None:
        end = 0
        while match := _TELLING.search(events, end):
            start, end = events.rfind(b"\n\n", 0, match.start()) + 1, events.find(b"\n\n", match.end())
            lines = events[start:end].split(b"\n")
            self._read(b"".join(line[5:] for line in lines if line.startswith(b"data:")))
        if self._api == "openai-chat" and _DONE.search(events):
            self.ending, self.closed = self.ending or Ending.WHOLE, True

    def _read(self, data: bytes | bytearray) -> bool:
        """What cannot be read says nothing, and so a reply of only that has not finished."""
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            value = json.loads(data.decode(errors="replace"))
            for event in value if isinstance(value, list) else [value]:
                self._take(event)
            return True
        return False

    def _take(self, event: Json) -> None:
        kind, body = event.get("type"), event
        if self._api == "anthropic-messages":
            body = event["message"] if kind == "message_start" else event
            reason = event.get("delta", event).get("stop_reason")
            self.closed |= kind == "message_stop"
        elif self._api == "openai-responses":
            body = event.get("response", event)
            reason = (body.get("incomplete_details") or {}).get("reason")
            if kind in ("response.completed", "response.incomplete", "response.failed"):
                reason, self.closed = reason or kind.removeprefix("response."), True
        elif self._api == "openai-chat":
            reason = (event.get("choices") or [{}])[0].get("finish_reason")
        else:
            blocked = (event.get("promptFeedback") or {}).get("blockReason")
            reason = "blocklist" if blocked else (event.get("candidates") or [{}])[0].get("finishReason")
        if isinstance(model := body.get("model") or body.get("modelVersion"), str):
            self.model = model
        # Counts are running totals, and a later event may leave some out.
        usage = body.get("usage") or body.get("usageMetadata") or {}
        self._usage |= {name: value for name, value in usage.items() if value or name == "cost"}
        if reason and not self.error:
            self.reason, self.ending = reason, _ENDINGS.get(reason.lower(), Ending.WHOLE)
        if error := body.get("error") or (kind == "error" and event):
            self.error = error
            self.ending = self.ending if self.ending is Ending.TRUNCATED else Ending.BROKEN


def _emptied_if_long(string: re.Match[bytes]) -> bytes:
    return b'"' + string[1] if string.end() - string.start() > _LONG_STRING_BYTES else string[0]
