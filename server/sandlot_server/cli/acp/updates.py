"""Turns a session's events into ACP's session updates."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any

from sandlot import v1 as pb

Json = dict[str, Any]

_Call = pb.ToolCall
_KINDS = {
    _Call.COMMAND: "execute",
    _Call.EDIT: "edit",
    _Call.READ: "read",
    _Call.WEB: "fetch",
    _Call.SUBAGENT: "think",
}
_STATUSES = {
    pb.Item.IN_PROGRESS: "in_progress",
    pb.Item.DETACHED: "in_progress",
    pb.Item.COMPLETED: "completed",
}
_STEP_STATUSES = {pb.Plan.Step.IN_PROGRESS: "in_progress", pb.Plan.Step.COMPLETED: "completed"}


class Updates:
    def __init__(self, cwd: str) -> None:
        self.own_turns: set[str] = set()  # whose prompt the editor shows already
        self._cwd = PurePosixPath(cwd)
        self._streaming: dict[str, str] = {}  # by item, the kind of its chunks
        self._calls: set[str] = set()
        self._has_spoken = False

    def of(self, event: pb.Event, *, live: bool) -> Iterator[Json]:
        """Events that are not `live` come without their deltas."""
        match kind := event.WhichOneof("payload"):
            case "item_delta" if event.item_delta.item_id in self._streaming:
                yield _chunk(self._streaming[event.item_delta.item_id], event.item_delta.text)
            case "item_started" | "item_updated" | "item_completed":
                yield from self._item(getattr(event, kind), kind, live)
            case "notice":
                yield _chunk("agent_thought_chunk", f"Sandlot: {event.notice.message}\n\n")
            case "turn_ended":
                self._has_spoken = False

    def tool_call(self, item_id: str, call: pb.ToolCall) -> Json:
        content = [diff for change in call.file_changes for diff in self._diffs(change)]
        content += [text_content(call.output)] if call.output else []
        fields: Json = {
            "toolCallId": item_id,
            "title": call.command.line or call.title or call.name,
            "kind": _KINDS.get(call.category, "other"),
            "content": content,
            "locations": [{"path": str(self._cwd / path)} for path in call.paths],
        }
        with suppress(ValueError):  # there is none yet, or it was cut short
            fields["rawInput"] = json.loads(call.input_json)
        return fields

    def _item(self, item: pb.Item, phase: str, live: bool) -> Iterator[Json]:
        match item.WhichOneof("kind"):
            case "user_message" if phase == "item_completed" and not item.parent_item_id:
                if item.turn_id in self.own_turns:
                    self.own_turns.remove(item.turn_id)
                else:
                    yield _chunk("user_message_chunk", item.user_message.text)
            case "agent_message" | "reasoning":
                is_answer = item.HasField("agent_message") and not item.parent_item_id
                kind = "agent_message_chunk" if is_answer else "agent_thought_chunk"
                if phase == "item_started":
                    if is_answer and self._has_spoken:  # an editor joins chunks that follow one another
                        yield _chunk(kind, "\n\n")
                    self._has_spoken = is_answer
                    if live:
                        self._streaming[item.id] = kind
                elif phase == "item_completed" and not self._streaming.pop(item.id, None):
                    yield _chunk(kind, item.agent_message.text or item.reasoning.text)
            case "tool_call":
                update = "tool_call_update" if item.id in self._calls else "tool_call"
                self._calls.add(item.id)
                self._has_spoken = False
                status = _STATUSES.get(item.status, "failed")
                yield {"sessionUpdate": update, "status": status, **self.tool_call(item.id, item.tool_call)}
            case "plan" if not item.parent_item_id:
                entries = [
                    {
                        "content": step.text,
                        "priority": "medium",
                        "status": _STEP_STATUSES.get(step.status, "pending"),
                    }
                    for step in item.plan.steps
                ]
                yield {"sessionUpdate": "plan", "entries": entries}

    def _diffs(self, change: pb.FileChange) -> Iterator[Json]:
        """ACP wants the text before and after, so there is one for each hunk."""
        for hunk in re.split(r"^@@.*\n", change.diff, flags=re.MULTILINE)[1:]:
            lines = re.findall(
                r"^([-+ ])(.*\n?)", hunk.replace("\n\\ No newline at end of file", "\0"), re.MULTILINE
            )
            old, new = (
                "".join(text for mark, text in lines if mark != other).replace("\0\n", "") for other in "+-"
            )
            before = None if change.kind == change.ADDED else old
            yield {"type": "diff", "path": str(self._cwd / change.path), "oldText": before, "newText": new}


def text_content(text: str) -> Json:
    return {"type": "content", "content": {"type": "text", "text": text}}


def _chunk(kind: str, text: str) -> Json:
    return {"sessionUpdate": kind, "content": {"type": "text", "text": text}}
