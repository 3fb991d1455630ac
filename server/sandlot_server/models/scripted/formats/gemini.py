"""Google's Gemini API."""

import json
from collections.abc import Iterator
from itertools import groupby

from sandlot_server.models.scripted.conversation import (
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
)
from sandlot_server.models.scripted.formats import QUOTA_MESSAGE, server_sent, text_of

_RPC = "type.googleapis.com/google.rpc"
_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
    503: "UNAVAILABLE",
}


def read(body: Json) -> Conversation:
    _check_history(body["contents"])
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


def _check_history(contents: list[Json]) -> None:
    calls = 0
    for by_model, group in groupby([*contents, {"parts": []}], lambda it: it.get("role") == "model"):
        parts = [part for content in group for part in content.get("parts", ())]
        if by_model:
            calls = sum("functionCall" in part for part in parts)
        elif calls != sum("functionResponse" in part for part in parts):
            raise Failure(
                400,
                "Please ensure that the number of function response parts is equal to the number of "
                "function call parts of the function call turn.",
            )


def whole(reply: Reply, model: str) -> Json:
    parts = [_call(it) if isinstance(it, Call) else _text(it, "".join(it.deltas)) for it in reply.blocks]
    return _response(parts, model, reply)


def stream(reply: Reply, model: str) -> Iterator[bytes]:
    for block in reply.blocks:
        if isinstance(block, Thought):  # Google sends each whole, and its CLI trims it
            yield server_sent(_response([_text(block, "".join(block.deltas))], model))
        elif isinstance(block, Text):
            yield from (server_sent(_response([_text(block, delta)], model)) for delta in block.deltas)
    calls = [_call(block) for block in reply.blocks if isinstance(block, Call)]
    yield server_sent(_response(calls or [{"text": ""}], model, reply))


def error(failure: Failure) -> Json:
    status = _STATUSES.get(failure.status, "INVALID_ARGUMENT" if failure.status < 500 else "INTERNAL")
    fields = {"code": failure.status, "message": failure.message, "status": status} | failure.details
    if failure.retry_after:
        fields["details"] = [{"@type": f"{_RPC}.RetryInfo", "retryDelay": f"{failure.retry_after}s"}]
    return {"error": fields}


def refuse(refusal: Refusal) -> Failure:
    if refusal.cause == "quota":
        violation = {"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}
        details = {"details": [{"@type": f"{_RPC}.QuotaFailure", "violations": [violation]}]}
        return Failure(429, QUOTA_MESSAGE, details=details)
    message = {
        "image": "Unable to process input image.",
        "content": "Request contains an invalid argument.",
        "length": "The input token count ({tokens}) exceeds the maximum number of tokens allowed ({limit}).",
    }[refusal.cause]
    return Failure(400, message.format_map(refusal.figures))


def stream_error(message: str) -> bytes:
    return server_sent(error(Failure(503, message)))


def _text(block: Text | Thought, text: str) -> Json:
    return {"text": text, "thought": True} if isinstance(block, Thought) else {"text": text}


def _call(call: Call) -> Json:
    return {"functionCall": {"name": call.tool.name, "args": call.arguments}}


def _response(parts: list[Json], model: str, ending: Reply | None = None) -> Json:
    candidate = {"index": 0, "content": {"role": "model", "parts": parts}}
    response: Json = {"candidates": [candidate], "modelVersion": model}
    if ending:
        candidate["finishReason"] = "MAX_TOKENS" if ending.at_output_limit else "STOP"
    if ending and (usage := ending.usage):
        response["usageMetadata"] = {
            "promptTokenCount": usage.input,
            "cachedContentTokenCount": usage.cache_read,
            "candidatesTokenCount": usage.output,
            "totalTokenCount": usage.input + usage.output,
        }
    return response
