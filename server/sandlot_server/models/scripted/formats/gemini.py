"""Google's Gemini API."""

import json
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
    Thought,
    Tool,
    ToolResult,
    UserText,
)
from sandlot_server.models.scripted.formats import server_sent, text_of

_USAGE = {
    "promptTokenCount": INPUT_TOKENS,
    "cachedContentTokenCount": CACHED_INPUT_TOKENS,
    "candidatesTokenCount": OUTPUT_TOKENS,
    "totalTokenCount": INPUT_TOKENS + OUTPUT_TOKENS,
}
_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
}


def read(body: Json) -> Conversation:
    system = body.get("systemInstruction") or {}
    entries: list[Entry] = [SystemText(text_of(system.get("parts")))]
    for content in body["contents"]:
        for part in content["parts"] if content.get("role") != "model" else ():
            if "text" in part:
                entries.append(UserText(part["text"]))
            elif "inlineData" in part:
                entries.append(Image.from_base64(part["inlineData"]["mimeType"], part["inlineData"]["data"]))
            elif "functionResponse" in part:
                response = part["functionResponse"]["response"]
                output = response.get("output", response.get("error", response.get("content", response)))
                entries.append(ToolResult(output if isinstance(output, str) else json.dumps(output)))
    tools = [
        Tool(
            it["name"],
            # Google's Python SDK sends the second spelling, and the API takes both.
            it.get("parametersJsonSchema") or it.get("parameters_json_schema") or it.get("parameters") or {},
            it.get("description", ""),
        )
        for group in body.get("tools") or ()
        for it in group.get("functionDeclarations") or ()
    ]
    thinking = (body.get("generationConfig") or {}).get("thinkingConfig") or {}
    effort = thinking.get("thinkingLevel") or thinking.get("thinkingBudget") or ""
    return Conversation(body["model"], entries, tools, str(effort).lower())


def whole(reply: list[Block], model: str) -> Json:
    parts = [_call(it) if isinstance(it, Call) else _text(it, "".join(it.deltas)) for it in reply]
    return _response(parts, model, last=True)


def stream(reply: list[Block], model: str) -> Iterator[bytes]:
    for block in reply:
        if isinstance(block, Thought):  # Google sends each whole, and its CLI trims it
            yield server_sent(_response([_text(block, "".join(block.deltas))], model))
        elif isinstance(block, Text):
            yield from (server_sent(_response([_text(block, delta)], model)) for delta in block.deltas)
    calls = [_call(block) for block in reply if isinstance(block, Call)]
    yield server_sent(_response(calls or [{"text": ""}], model, last=True))


def error(failure: Failure) -> Json:
    status = _STATUSES.get(failure.status, "INVALID_ARGUMENT" if failure.status < 500 else "INTERNAL")
    return {"error": {"code": failure.status, "message": failure.message, "status": status}}


def _text(block: Text | Thought, text: str) -> Json:
    return {"text": text, "thought": True} if isinstance(block, Thought) else {"text": text}


def _call(call: Call) -> Json:
    return {"functionCall": {"name": call.tool.name, "args": call.arguments}}


def _response(parts: list[Json], model: str, last: bool = False) -> Json:
    candidate = {"index": 0, "content": {"role": "model", "parts": parts}}
    if not last:
        return {"candidates": [candidate], "modelVersion": model}
    ended = candidate | {"finishReason": "STOP"}
    return {"candidates": [ended], "modelVersion": model, "usageMetadata": _USAGE}
