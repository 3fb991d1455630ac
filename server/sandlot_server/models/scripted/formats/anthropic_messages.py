"""Anthropic's Messages API."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby

from sandlot_server.models.scripted.conversation import (
    Block,
    Call,
    Conversation,
    Entry,
    Failure,
    Image,
    Json,
    Refusal,
    Reply,
    SystemText,
    Text,
    Thought,
    Tool,
    ToolResult,
    UserText,
    in_pieces,
)
from sandlot_server.models.scripted.formats import check_pairs, new_id, parts_of, server_sent, text_of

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
    _check_history(body["messages"])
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


def _check_history(messages: list[Json]) -> None:
    calls: list[str] = []
    spoken = [it for it in messages if it["role"] != "system"]
    for role, group in groupby([*spoken, {"role": "user", "content": []}], lambda it: it["role"]):
        parts = [part for message in group for part in parts_of(message["content"])]
        if role == "assistant":
            calls = [part["id"] for part in parts if part["type"] == "tool_use"]
        else:
            check_pairs(
                calls,
                [part["tool_use_id"] for part in parts if part["type"] == "tool_result"],
                "`tool_use` ids were found without `tool_result` blocks immediately after: {}.",
                "unexpected `tool_use_id` found in `tool_result` blocks: {}.",
            )


def _images(parts: list[Json]) -> list[Image]:
    sources = [part["source"] for part in parts if part["type"] == "image"]
    return [Image.from_base64(it.get("media_type", "url"), it.get("data", "")) for it in sources]


def whole(reply: Reply, model: str) -> Json:
    content: list[Json] = []
    for block in reply.blocks:
        match block:
            case Text(deltas):
                content.append({"type": "text", "text": "".join(deltas)})
            case Thought(deltas):
                content.append({"type": "thinking", "thinking": "".join(deltas), "signature": _SIGNATURE})
            case Call():
                content.append(_tool_use(block) | {"input": block.arguments})
    return _message(model) | {"content": content, "stop_reason": _stop_reason(reply)} | _usage(reply)


def stream(reply: Reply, model: str) -> Iterator[bytes]:
    start = _message(model) | _usage(reply, output_tokens=1)
    yield server_sent({"type": "message_start", "message": start})
    for index, block in enumerate(reply.blocks):
        empty, deltas = _streamed(block)
        yield server_sent({"type": "content_block_start", "index": index, "content_block": empty})
        for delta in deltas:
            yield server_sent({"type": "content_block_delta", "index": index, "delta": delta})
        yield server_sent({"type": "content_block_stop", "index": index})
    ending = {"stop_reason": _stop_reason(reply), "stop_sequence": None}
    yield server_sent({"type": "message_delta", "delta": ending} | _usage(reply))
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


def refuse(refusal: Refusal) -> Failure:
    message = {
        "image": "Could not process image",
        "content": "Output blocked by content filtering policy",
        "length": "prompt is too long: {tokens} tokens > {limit} maximum",
        "quota": "Your credit balance is too low to access the Anthropic API.",
    }[refusal.cause]
    return Failure(400, message.format_map(refusal.figures))


def stream_error(message: str) -> bytes:
    return server_sent(error(Failure(529, message)))


def _usage(reply: Reply, **changes: int) -> Json:
    if (usage := reply.usage) is None:
        # The SDKs need these fields, so a gateway that has no figures sends zeros.
        return {"usage": {"input_tokens": 0, "output_tokens": 0}}
    counts = {
        "input_tokens": usage.input - usage.cache_read - usage.cache_write,
        "cache_read_input_tokens": usage.cache_read,
        "cache_creation_input_tokens": usage.cache_write,
        "output_tokens": usage.output,
    }
    return {"usage": counts | changes}


def _message(model: str) -> Json:
    return {
        "id": new_id("msg"),
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
    }


def _tool_use(call: Call) -> Json:
    return {"type": "tool_use", "id": new_id("toolu"), "name": call.tool.name, "input": {}}


def _stop_reason(reply: Reply) -> str:
    if reply.at_output_limit:
        return "max_tokens"
    return "tool_use" if isinstance(reply.blocks[-1], Call) else "end_turn"
