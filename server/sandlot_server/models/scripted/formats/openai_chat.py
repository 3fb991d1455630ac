"""OpenAI's Chat Completions API."""

import json
import time
from collections.abc import Iterator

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
    Tool,
    ToolResult,
    UserText,
)
from sandlot_server.models.scripted.formats import (
    QUOTA_MESSAGE,
    check_pairs,
    new_id,
    parts_of,
    server_sent,
    text_of,
)

_ERROR_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


def read(body: Json) -> Conversation:
    _check_history(body["messages"])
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
    model, effort = body["model"], body.get("reasoning_effort") or ""
    if (
        tools and model.startswith(("gpt-5.6", "gpt-6")) and effort != "none"
    ):  # they reason unless told not to
        raise Failure(400, f"Function tools with reasoning are not supported for {model}. Use /v1/responses.")
    return Conversation(model, entries, tools, effort)


def _check_history(messages: list[Json]) -> None:
    calls: list[str] = []
    results: list[str] = []
    for message in [*messages, {"role": "user"}]:
        if message["role"] == "tool":
            results.append(message["tool_call_id"])
            continue
        check_pairs(
            calls,
            results,
            "An assistant message with 'tool_calls' must be followed by tool messages for: {}",
            "Messages with role 'tool' must be a response to a preceding message with 'tool_calls': {}",
        )
        calls, results = [call["id"] for call in message.get("tool_calls") or ()], []


def whole(reply: Reply, model: str) -> Json:
    message: Json = {"role": "assistant", "content": None}
    for block in reply.blocks:
        if isinstance(block, Call):
            message["tool_calls"] = [_tool_call(block)]
        else:
            message[_field(block)] = (message.get(_field(block)) or "") + "".join(block.deltas)
    choice = {"index": 0, "message": message, "finish_reason": _finish_reason(reply)}
    return _head("chat.completion", model) | {"choices": [choice]} | _usage(reply)


def stream(reply: Reply, model: str) -> Iterator[bytes]:
    head = _head("chat.completion.chunk", model)

    def chunk(delta: Json, finish_reason: str | None = None) -> bytes:
        return server_sent(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

    yield chunk({"role": "assistant"})
    for block in reply.blocks:
        if isinstance(block, Call):
            yield chunk({"tool_calls": [_tool_call(block) | {"index": 0}]})
        else:
            yield from (chunk({_field(block): delta}) for delta in block.deltas)
    yield chunk({}, _finish_reason(reply))
    if reply.usage:
        yield server_sent(head | {"choices": []} | _usage(reply))
    yield b"data: [DONE]\n\n"


def error(failure: Failure) -> Json:
    kind = "invalid_request_error" if failure.status < 500 else "server_error"
    overflow = failure.status == 400 and "context" in failure.message.lower()
    code = "context_length_exceeded" if overflow else _ERROR_CODES.get(failure.status)
    return {
        "error": {"message": failure.message, "type": kind, "param": None, "code": code} | failure.details
    }


def refuse(refusal: Refusal) -> Failure:
    if refusal.cause == "quota":
        return Failure(429, QUOTA_MESSAGE, details=dict.fromkeys(("type", "code"), "insufficient_quota"))
    code, message = {
        "image": ("invalid_image_format", "The image data you provided does not represent a valid image."),
        "content": ("invalid_prompt", "Invalid prompt: your prompt was flagged as violating our policy."),
        "length": (
            "context_length_exceeded",
            "This model's maximum context length is {limit} tokens. However, your messages resulted in "
            "{tokens} tokens.",
        ),
    }[refusal.cause]
    return Failure(400, message.format_map(refusal.figures), details={"code": code})


def stream_error(message: str) -> bytes:
    return server_sent(error(Failure(500, message)))


def _usage(reply: Reply) -> Json:
    if (usage := reply.usage) is None:
        return {}
    counts = {
        "prompt_tokens": usage.input,
        "prompt_tokens_details": {"cached_tokens": usage.cache_read, "cache_write_tokens": usage.cache_write},
        "completion_tokens": usage.output,
        "total_tokens": usage.input + usage.output,
    }
    return {"usage": counts}


def _head(kind: str, model: str) -> Json:
    return {"id": new_id("chatcmpl"), "object": kind, "created": int(time.time()), "model": model}


def _field(block: Block) -> str:
    return "content" if isinstance(block, Text) else "reasoning_content"


def _tool_call(call: Call) -> Json:
    function = {"name": call.tool.name, "arguments": json.dumps(call.arguments)}
    return {"id": new_id("call"), "type": "function", "function": function}


def _finish_reason(reply: Reply) -> str:
    if reply.at_output_limit:
        return "length"
    return "tool_calls" if isinstance(reply.blocks[-1], Call) else "stop"
