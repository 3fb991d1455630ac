"""Anthropic's Messages API."""

import json
from collections.abc import Iterable, Iterator

from sandlot_server.models.scripted import CACHED_INPUT_TOKENS, INPUT_TOKENS, OUTPUT_TOKENS
from sandlot_server.models.scripted.conversation import (
    Block,
    Call,
    Conversation,
    Entry,
    Failure,
    Image,
    Json,
    SystemText,
    Text,
    Thought,
    Tool,
    ToolResult,
    UserText,
    in_pieces,
)
from sandlot_server.models.scripted.formats import new_id, parts_of, server_sent, text_of

_USAGE = {
    "input_tokens": INPUT_TOKENS - CACHED_INPUT_TOKENS,
    "cache_read_input_tokens": CACHED_INPUT_TOKENS,
    "cache_creation_input_tokens": 0,
    "output_tokens": OUTPUT_TOKENS,
}
_SIGNATURE = "c2NyaXB0ZWQ="
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def read(body: Json) -> Conversation:
    entries: list[Entry] = [SystemText(text_of(body.get("system")))]
    for message in body["messages"]:
        if message["role"] == "system":
            entries.append(SystemText(text_of(message["content"])))
        elif message["role"] == "user":
            for part in parts_of(message["content"]):
                if part["type"] == "text":
                    entries.append(UserText(part["text"]))
                elif part["type"] == "tool_result":
                    entries.append(ToolResult(text_of(part.get("content"))))
                    entries += _images(parts_of(part.get("content")))
                entries += _images([part])
    tools = [
        Tool(tool["name"], tool.get("input_schema", {}), tool.get("description", ""))
        for tool in body.get("tools") or ()
    ]
    configs = [it["output_config"] for it in (body, *body["messages"]) if it.get("output_config")]
    effort = configs[-1].get("effort") if configs else None
    budget = (body.get("thinking") or {}).get("budget_tokens")
    return Conversation(body["model"], entries, tools, str(effort or budget or ""))


def _images(parts: list[Json]) -> list[Image]:
    sources = [part["source"] for part in parts if part["type"] == "image"]
    return [Image.from_base64(it.get("media_type", "url"), it.get("data", "")) for it in sources]


def whole(reply: list[Block], model: str) -> Json:
    content: list[Json] = []
    for block in reply:
        match block:
            case Text(deltas):
                content.append({"type": "text", "text": "".join(deltas)})
            case Thought(deltas):
                content.append({"type": "thinking", "thinking": "".join(deltas), "signature": _SIGNATURE})
            case Call():
                content.append(_tool_use(block) | {"input": block.arguments})
    return _message(model) | {"content": content, "stop_reason": _stop_reason(reply)}


def stream(reply: list[Block], model: str) -> Iterator[bytes]:
    start = _message(model) | {"usage": _USAGE | {"output_tokens": 1}}
    yield server_sent({"type": "message_start", "message": start})
    for index, block in enumerate(reply):
        empty, deltas = _streamed(block)
        yield server_sent({"type": "content_block_start", "index": index, "content_block": empty})
        for delta in deltas:
            yield server_sent({"type": "content_block_delta", "index": index, "delta": delta})
        yield server_sent({"type": "content_block_stop", "index": index})
    ending = {"stop_reason": _stop_reason(reply), "stop_sequence": None}
    yield server_sent({"type": "message_delta", "delta": ending, "usage": _USAGE})
    yield server_sent({"type": "message_stop"})


def _streamed(block: Block) -> tuple[Json, Iterable[Json]]:
    match block:
        case Text(deltas):
            return {"type": "text", "text": ""}, ({"type": "text_delta", "text": it} for it in deltas)
        case Thought(deltas):
            thinking = [{"type": "thinking_delta", "thinking": it} for it in deltas]
            signature = {"type": "signature_delta", "signature": _SIGNATURE}
            return {"type": "thinking", "thinking": "", "signature": ""}, [*thinking, signature]
        case Call():
            pieces = in_pieces(json.dumps(block.arguments))
            return _tool_use(block), ({"type": "input_json_delta", "partial_json": it} for it in pieces)


def error(failure: Failure) -> Json:
    usual = "invalid_request_error" if failure.status < 500 else "api_error"
    kind = _ERROR_TYPES.get(failure.status, usual)
    return {"type": "error", "error": {"type": kind, "message": failure.message}}


def _message(model: str) -> Json:
    return {
        "id": new_id("msg"),
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": _USAGE,
    }


def _tool_use(call: Call) -> Json:
    return {"type": "tool_use", "id": new_id("toolu"), "name": call.tool.name, "input": {}}


def _stop_reason(reply: list[Block]) -> str:
    return "tool_use" if isinstance(reply[-1], Call) else "end_turn"
