"""A session's items as a file, with nothing cut short."""

import json
import re
from collections.abc import AsyncIterator

import anyio
from google.protobuf.json_format import MessageToDict

from sandlot import v1 as pb
from sandlot_server.masking.fields import texts
from sandlot_server.scoping import bare
from sandlot_server.sessions.reading.content import scan, whole_text
from sandlot_server.sessions.reading.queries import items
from sandlot_server.store.contract import Kind, Store
from sandlot_server.store.index import PAYLOAD_NUMBERS


async def as_json_lines(store: Store, session_id: str) -> AsyncIterator[bytes]:
    session = await store.get_session(session_id)
    yield b""
    async for item in _whole_items(store, session):
        yield json.dumps(MessageToDict(item), ensure_ascii=False).encode() + b"\n"


async def as_markdown(store: Store, session_id: str) -> AsyncIterator[bytes]:
    session = await store.get_session(session_id)
    yield f"# Session {bare(session.id)}\n".encode()
    rewound, turn_id = await _rewound_turns(store, session), ""
    async for item in _whole_items(store, session):
        paragraphs = await anyio.to_thread.run_sync(_paragraphs, item)
        if item.turn_id and item.turn_id != turn_id:
            yield await _changed_files(store, session_id, turn_id)
            turn_id = item.turn_id
            if turn_id in rewound:
                paragraphs.insert(1, "*This turn was rewound. The agent has no memory of it.*")
        if item.turn_id in rewound and paragraphs[0].startswith("## "):
            paragraphs[0] += " (rewound)"
        text = "\n\n".join(filter(None, paragraphs))
        yield ("\n" + (re.sub(r"(?m)^", "> ", text) if item.parent_item_id else text) + "\n").encode()
    yield await _changed_files(store, session_id, turn_id)


async def _rewound_turns(store: Store, session: pb.Session) -> set[str]:
    """The latest rewind names them all, and none that an undo has brought back."""
    rewound: set[str] = set()
    async for stored in scan(store, session.id, 0, session.last_sequence):
        if stored.payload == PAYLOAD_NUMBERS["session_rewound"]:
            rewound = set(pb.Event.FromString(stored.data).session_rewound.forgotten_turn_ids)
    return rewound


async def _changed_files(store: Store, session_id: str, turn_id: str) -> bytes:
    resource = await store.get_resource(session_id, Kind.TURN, turn_id)
    turn = resource.latest.turn_ended if resource else pb.Turn()
    lines = [_change(change) for change in turn.file_changes]
    if any(mark.field == "file_changes" for mark in turn.truncated):
        lines.append("- More files changed than the log lists. `sandlot sessions diff` has them all.")
    return "\n".join(["\n### Changed files\n", *lines, ""]).encode() if lines else b""


def _change(change: pb.FileChange) -> str:
    facts = [
        f"moved from {_code(change.old_path)}" if change.old_path else change.Kind.Name(change.kind).lower()
    ]
    if change.added_lines or change.removed_lines:
        facts.append(f"+{change.added_lines} -{change.removed_lines}")
    if change.omission in (change.BINARY, change.MODE_ONLY, change.IGNORED, change.EMPTY):
        facts.append(change.Omission.Name(change.omission).lower().replace("_", " "))
    return f"- {_code(change.path)}: {', '.join(facts)}"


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
    # Past the last closing fence, each opening one would start a search to the end.
    fenced = len(text) if text.endswith("\n```") else text.rfind("\n```\n") + 1
    fenced += 3 if 0 < fenced < len(text) else 0
    parts = re.split(r"(?ms)(^```[^`\n]*\n.*?^```$|`[^`\n]+`)", text[:fenced])
    parts += ["", *re.split(r"(`[^`\n]+`)", text[fenced:])]
    parts[::2] = [part.replace("<", "&lt;").replace("![", "!\\[") for part in parts[::2]]
    return "".join(parts)


def _code(name: str) -> str:
    ticks = "`" * (1 + max(map(len, re.findall(r"`+", name)), default=0))
    shown = json.dumps(name, ensure_ascii=False)[1:-1]  # on one line
    return f"{ticks} {shown} {ticks}" if "`" in name else f"`{shown}`"


def _fenced(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall(r"`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}" if text.strip() else ""
