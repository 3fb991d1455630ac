"""OpenAI's Responses API."""

import json
import time
from collections.abc import Iterable, Iterator

from sandlot_server.models.scripted.conversation import (
    Block,
    Call,
    Conversation,
    Entry,
    Image,
    Json,
    Reply,
    SystemText,
    Text,
    Thought,
    Tool,
    ToolResult,
    UserText,
)
from sandlot_server.models.scripted.formats import (
    check_pairs,
    new_id,
    openai_chat,
    parts_of,
    server_sent,
    text_of,
)

_CALLS = ("function_call", "custom_tool_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")

error = openai_chat.error
refuse = openai_chat.refuse


def read(body: Json) -> Conversation:
    given = body["input"]
    items: list[Json] = [{"role": "user", "content": given}] if isinstance(given, str) else given
    check_pairs(
        [it["call_id"] for it in items if it.get("type") in _CALLS],
        [it["call_id"] for it in items if it.get("type") in _OUTPUTS],
        "No tool output found for function call {}.",
        "No tool call found for function call output with call_id {}.",
    )
    entries: list[Entry] = [SystemText(body.get("instructions") or "")]
    tools = list(_tools(body.get("tools") or ()))
    reasoning = body.get("reasoning") or {}
    for item in items:
        tools += _tools(item.get("tools") or ())  # Codex lists some among the input
        if item.get("type", "").endswith("_call_output"):
            entries.append(ToolResult(text_of(item["output"])))
            entries += _images(parts_of(item["output"]))
        elif item.get("type") == "configuration_update":
            reasoning = item.get("reasoning") or reasoning
        elif item.get("type") == "agent_message":
            _deliver(parts_of(item["content"]), entries)
        elif item.get("role") in ("system", "developer"):
            entries.append(SystemText(text_of(item.get("content"))))
        elif item.get("role") == "user":
            parts = parts_of(item["content"])
            entries += [UserText(part["text"]) for part in parts if "text" in part]
            entries += _images(parts)
    return Conversation(body["model"], entries, tools, reasoning.get("effort") or "")


def _deliver(parts: list[Json], entries: list[Entry]) -> None:
    """Between Codex's agents, a task is a prompt, and an answer adds to the parent's last result."""
    text = "".join(part.get("text") or part.get("encrypted_content", "") for part in parts)
    header, _, payload = text.partition("Payload:\n")
    if "NEW_TASK" in header:
        entries.append(UserText(payload))
    elif isinstance(last := entries[-1], ToolResult):
        entries[-1] = ToolResult(f"{last.text}\n{payload}")


def _images(parts: list[Json]) -> list[Image]:
    return [Image.from_url(part["image_url"]) for part in parts if part.get("image_url")]


def _tools(specs: Iterable[Json], namespace: str = "") -> Iterator[Tool]:
    for spec in specs:
        if spec["type"] == "namespace":
            yield from _tools(spec["tools"], spec["name"])
        else:
            name, schema = spec.get("name") or spec["type"], spec.get("parameters") or {}
            yield Tool(name, schema, spec.get("description") or "", namespace, spec["type"] == "custom")


def whole(reply: Reply, model: str) -> Json:
    *_, last = _events(reply, model)
    response: Json = last["response"]
    return response


def stream(reply: Reply, model: str) -> Iterator[bytes]:
    for number, event in enumerate(_events(reply, model)):
        yield server_sent(event | {"sequence_number": number})


def stream_error(message: str) -> bytes:
    response = {"id": new_id("resp"), "object": "response", "status": "failed", "output": []}
    failed = response | {"error": {"code": "server_error", "message": message}}
    return server_sent(_event("failed", response=failed, sequence_number=0))


def _events(reply: Reply, model: str) -> Iterator[Json]:
    response = {"id": new_id("resp"), "object": "response", "created_at": int(time.time()), "model": model}
    yield _event("created", response=response | {"status": "in_progress", "output": []})
    output = []
    for index, block in enumerate(reply.blocks):
        for event in _item_events(block):
            yield event | {"output_index": index}
        output.append(event["item"])
    status = "incomplete" if reply.at_output_limit else "completed"
    ending: Json = {"status": status, "output": output}
    if reply.at_output_limit:
        ending["incomplete_details"] = {"reason": "max_output_tokens"}
    if usage := reply.usage:
        cache = {"cached_tokens": usage.cache_read, "cache_write_tokens": usage.cache_write}
        ending["usage"] = {
            "input_tokens": usage.input,
            "input_tokens_details": cache,
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage.input + usage.output,
        }
    yield _event(status, response=response | ending)


def _item_events(block: Block) -> Iterator[Json]:
    match block:
        case Text(deltas):
            item = {"type": "message", "id": new_id("msg"), "role": "assistant"}
            part = {"type": "output_text", "annotations": []}
            return _text_item(item, "content", part, "content_part", "output_text", deltas)
        case Thought(deltas):
            item = {"type": "reasoning", "id": new_id("rs")}
            names = "reasoning_summary_part", "reasoning_summary_text"
            return _text_item(item, "summary", {"type": "summary_text"}, *names, deltas)
        case Call():
            return _call_item(block)


def _text_item(
    item: Json, field: str, part: Json, part_event: str, text_event: str, deltas: Iterable[str]
) -> Iterator[Json]:
    where = {"item_id": item["id"], f"{field}_index": 0}
    yield _event("output_item.added", item=item | {"status": "in_progress", field: []})
    yield _event(f"{part_event}.added", **where, part=part | {"text": ""})
    sent = []
    for delta in deltas:
        sent.append(delta)
        yield _event(f"{text_event}.delta", **where, delta=delta)
    part = part | {"text": "".join(sent)}
    yield _event(f"{text_event}.done", **where, text=part["text"])
    yield _event(f"{part_event}.done", **where, part=part)
    yield _event("output_item.done", item=item | {"status": "completed", field: [part]})


def _call_item(call: Call) -> Iterator[Json]:
    if isinstance(call.arguments, str):
        kind, prefix, field, payload = "custom_tool_call", "ctc", "input", call.arguments
    else:
        kind, prefix, field, payload = "function_call", "fc", "arguments", json.dumps(call.arguments)
    item = {"type": kind, "id": new_id(prefix), "call_id": new_id("call"), "name": call.tool.name}
    if call.tool.namespace:
        item["namespace"] = call.tool.namespace
    yield _event("output_item.added", item=item | {"status": "in_progress", field: ""})
    yield _event(f"{kind}_{field}.delta", item_id=item["id"], delta=payload)
    yield _event(f"{kind}_{field}.done", item_id=item["id"], **{field: payload})
    yield _event("output_item.done", item=item | {"status": "completed", field: payload})


def _event(name: str, /, **fields: object) -> Json:
    return {"type": f"response.{name}", **fields}
