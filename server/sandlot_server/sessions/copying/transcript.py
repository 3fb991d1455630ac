"""A session's items as a file, with nothing cut short."""

import json
import re
from collections.abc import AsyncIterator

from google.protobuf.json_format import MessageToDict

from sandlot import v1 as pb
from sandlot_server.sessions.reading.content import whole_text
from sandlot_server.sessions.reading.queries import items
from sandlot_server.sessions.writing.fields import texts
from sandlot_server.store.contract import Store


async def as_json_lines(store: Store, session_id: str) -> AsyncIterator[bytes]:
    session = await store.get_session(session_id)
    yield b""
    async for item in _whole_items(store, session):
        yield json.dumps(MessageToDict(item), ensure_ascii=False).encode() + b"\n"


async def as_markdown(store: Store, session_id: str) -> AsyncIterator[bytes]:
    session = await store.get_session(session_id)
    yield f"# Session {session.id}\n".encode()
    async for item in _whole_items(store, session):
        text = "\n\n".join(filter(None, _paragraphs(item)))
        yield ("\n" + (re.sub(r"(?m)^", "> ", text) if item.parent_item_id else text) + "\n").encode()


async def _whole_items(store: Store, session: pb.Session) -> AsyncIterator[pb.Item]:
    async for _, item in items(store, session.id, session.last_sequence):
        for field in list(texts(item)) if item.truncated else ():
            if marks := [mark for mark in item.truncated if mark.field == field.path]:
                field.replace(await whole_text(store, session.id, field.value, marks, field.path))
                item.truncated.remove(marks[0])
        yield item


def _paragraphs(item: pb.Item) -> list[str]:
    match item.WhichOneof("kind"):
        case "user_message":
            message = item.user_message
            attached = "\n".join(
                f"{each.name or 'attachment'} ({each.media_type})" for each in message.attachments
            )
            return ["## Sandlot" if message.generated else "## User", _prose(message.text), _fenced(attached)]
        case "agent_message":
            return ["## Agent", _prose(item.agent_message.text)]
        case "reasoning":
            return ["### Reasoning", _prose(item.reasoning.text)]
        case "plan":
            box = {pb.Plan.Step.COMPLETED: "x"}
            steps = (f"- [{box.get(step.status, ' ')}] {_prose(step.text)}" for step in item.plan.steps)
            return ["### To do", "\n".join(steps)]
        case "tool_call":
            call = item.tool_call
            name = re.sub(r"[^\w.:-]+", " ", call.name or "Tool")
            diffs = "\n".join(change.diff.rstrip("\n") for change in call.file_changes)
            what = (
                _fenced(call.command.line, "sh") or _fenced(diffs, "diff") or _fenced(call.input_json, "json")
            )
            return [f"### {name} ({pb.Item.Status.Name(item.status).lower()})", what, _fenced(call.output)]
    return ["*The agent compacted its context.*"]


def _prose(text: str) -> str:
    """Markdown as it was written, but with no HTML, and no image that a viewer would fetch."""
    parts = re.split(r"(?ms)(^```[^`\n]*\n.*?^```$|`[^`\n]+`)", text)
    parts[::2] = [part.replace("<", "&lt;").replace("![", "!\\[") for part in parts[::2]]
    return "".join(parts)


def _fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}" if text.strip() else ""
