"""The model's text and thinking."""

import itertools

from sandlot import v1 as pb
from sandlot_server.agents.claude.usage import Usage
from sandlot_server.agents.contract import Json, Output
from sandlot_server.agents.stream_json import prose_item

_PROSE_DELTAS = {"text_delta": "text", "thinking_delta": "thinking"}


class Messages:
    """Only the main agent streams, one block at a time. Each block then comes again, whole."""

    def __init__(self, out: Output, usage: Usage) -> None:
        self._out = out
        self._usage = usage
        self._keys = (f"prose:{number}" for number in itertools.count())
        self._streaming = ""  # the key of the item that is getting deltas
        self._message: Json = {}

    def stream_event(self, event: Json) -> None:
        match event["type"]:
            case "content_block_delta":
                delta = event["delta"]
                if (block_type := _PROSE_DELTAS.get(delta["type"])) and (text := delta[block_type]):
                    if not self._streaming:
                        self._streaming = next(self._keys)
                        self._out.put_item(self._streaming, prose_item(block_type))
                    self._out.append(self._streaming, text)
            case "content_block_stop":
                self.close_stream()
            case "message_start":
                self.close_stream()  # the last call broke off, and this is its retry
                self._message = event["message"]
            case "message_delta":
                counts = {name: count for name, count in event.get("usage", {}).items() if count}
                self._usage.count_call(self._message["usage"] | counts, self._message["model"])

    def whole_block(self, block: Json, parent: str, aborted: bool) -> None:
        text = block[block["type"]]
        item = prose_item(block["type"], text)
        if aborted:
            item.status = pb.Item.CANCELLED
        if self._streaming and not parent:
            key, self._streaming = self._streaming, ""
            self._out.complete_item(key, item)
        elif text:
            self._out.complete_item(next(self._keys), item, parent)

    def close_stream(self) -> None:
        if self._streaming:
            key, self._streaming = self._streaming, ""
            self._out.complete_item(key)
