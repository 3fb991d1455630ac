"""OpenAI's Chat Completions API."""

import json
import time
from collections.abc import Iterator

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
    Tool,
    ToolResult,
    UserText,
)
from sandlot_server.models.scripted.formats import new_id, parts_of, server_sent, text_of

_USAGE = {
    "prompt_tokens": INPUT_TOKENS,
    "prompt_tokens_details": {"cached_tokens": CACHED_INPUT_TOKENS},
    "completion_tokens": OUTPUT_TOKENS,
    "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS,
}
_ERROR_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


def read(body: Json) -> Conversation:
    entries: list[Entry] = []
    for message in body["messages"]:
        match message["role"]:
            case "system" | "developer":
                entries.append(SystemText(text_of(message["content"])))
            case "tool":
                entries.append(ToolResult(text_of(message["content"])))
            case "user":
                for part in parts_of(message["content"]):
                    if "text" in part:
                        entries.append(UserText(part["text"]))
                    elif "image_url" in part:
                        entries.append(Image.from_url(part["image_url"]["url"]))
    functions = [tool["function"] for tool in body.get("tools") or () if "function" in tool]
    tools = [Tool(it["name"], it.get("parameters") or {}, it.get("description") or "") for it in functions]
    return Conversation(body["model"], entries, tools, body.get("reasoning_effort") or "")


def whole(reply: list[Block], model: str) -> Json:
    message: Json = {"role": "assistant", "content": None}
    for block in reply:
        if isinstance(block, Call):
            message["tool_calls"] = [_tool_call(block)]
        else:
            message[_field(block)] = (message.get(_field(block)) or "") + "".join(block.deltas)
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(reply)}
    return _head("chat.completion", model) | {"choices": [choice], "usage": _USAGE}


def stream(reply: list[Block], model: str) -> Iterator[bytes]:
    head = _head("chat.completion.chunk", model)

    def chunk(delta: Json, finish_reason: str | None = None) -> bytes:
        return server_sent(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

    yield chunk({"role": "assistant"})
    for block in reply:
        if isinstance(block, Call):
            yield chunk({"tool_calls": [_tool_call(block) | {"index": 0}]})
        else:
            yield from (chunk({_field(block): delta}) for delta in block.deltas)
    yield chunk({}, _finish_reason(reply))
    yield server_sent(head | {"choices": [], "usage": _USAGE})
    yield b"data: [DONE]\n\n"


def error(failure: Failure) -> Json:
    kind = "invalid_request_error" if failure.status < 500 else "server_error"
    overflow = failure.status == 400 and "context" in failure.message.lower()
    code = "context_length_exceeded" if overflow else _ERROR_CODES.get(failure.status)
    return {"error": {"message": failure.message, "type": kind, "param": None, "code": code}}


def _head(kind: str, model: str) -> Json:
    return {"id": new_id("chatcmpl"), "object": kind, "created": int(time.time()), "model": model}


def _field(block: Block) -> str:
    return "content" if isinstance(block, Text) else "reasoning_content"


def _tool_call(call: Call) -> Json:
    function = {"name": call.tool.name, "arguments": json.dumps(call.arguments)}
    return {"id": new_id("call"), "type": "function", "function": function}


def _finish_reason(reply: list[Block]) -> str:
    return "tool_calls" if isinstance(reply[-1], Call) else "stop"
