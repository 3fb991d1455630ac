"""Turns the updates of one ACP session, the main one or a sub-agent's, into items."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from sandlot import v1 as pb
from sandlot_server.agents.acp.fields import block_text, table, tables, text
from sandlot_server.agents.acp.tool_calls import patch
from sandlot_server.agents.contract import Json, Output
from sandlot_server.agents.mapping import plan_step

MESSAGE, THOUGHT = "agent_message_chunk", "agent_thought_chunk"

_EMPTY_TEXTS = {MESSAGE: pb.Item(agent_message=pb.AgentMessage()), THOUGHT: pb.Item(reasoning=pb.Reasoning())}
_ENDINGS = {"completed": pb.Item.COMPLETED, "failed": pb.Item.FAILED, "cancelled": pb.Item.CANCELLED}

_numbers = itertools.count(1)


def new_key() -> str:
    """Agents reuse their ids, and a key must not be."""
    return str(next(_numbers))


@dataclass
class OpenCall:
    key: str = field(default_factory=new_key)
    fields: Json = field(default_factory=dict)
    shown: pb.ToolCall | None = None


class Items:
    def __init__(self, out: Output, read_call: Callable[[Json], pb.ToolCall], parent: str = "") -> None:
        self._out, self._read_call = out, read_call
        self.parent = parent
        self._calls: dict[str, OpenCall] = {}
        self._ended: set[str] = set()
        self._plan_key = ""
        # The text that is being streamed: chunks have no start or end of their own.
        self.text_key = ""
        self.text_kind: str | None = None
        self.message_id: Any = None

    def chunk(self, kind: str, update: Json) -> None:
        piece, message_id = block_text(table(update.get("content"))), update.get("messageId")
        if piece is None:
            self._out.unmapped("a chunk that is not text")
        elif piece:
            if kind != self.text_kind or message_id not in (None, self.message_id):
                self.end_text()
                self.text_key, self.text_kind, self.message_id = new_key(), kind, message_id
                self._out.put_item(self.text_key, _EMPTY_TEXTS[kind], self.parent)
            self._out.append(self.text_key, piece)

    def end_text(self) -> None:
        if self.text_key:
            self._out.complete_item(self.text_key)
            self.text_key, self.text_kind = "", None

    def tool_call(self, update: Json) -> None:
        call_id = str(update.get("toolCallId"))
        if update.get("sessionUpdate") == "tool_call_update" and call_id in self._ended:
            self._out.unmapped("an update to a tool call that has ended")
            return
        call, now = self._patch(call_id, update)
        status = _ENDINGS.get(text(update.get("status")))
        if status is None:
            self._show(call, now)
            return
        if status == pb.Item.COMPLETED and now.command.exit_code:
            status = pb.Item.FAILED
        del self._calls[call_id]
        self._ended.add(call_id)
        self._out.complete_item(call.key, pb.Item(tool_call=now, status=status), self.parent)

    def awaiting_permission(self, update: Json) -> tuple[str, pb.ToolCall]:
        call, now = self._patch(str(update.get("toolCallId", new_key())), update | {"has_asked": True})
        call.fields.pop("content", None)  # a preview, and not the tool's output
        now.ClearField("output")
        self._show(call, now)
        return call.key, now

    def key_of(self, call_id: Any) -> str:
        call = self._calls.get(str(call_id))
        return call.key if call else ""

    def plan(self, entries: Any) -> None:
        steps = [
            plan_step(text(entry.get("content")), text(entry.get("status")))
            for entry in tables(entries)
            if entry.get("status") != "cancelled"
        ]
        self._plan_key = self._plan_key or new_key()
        self._out.put_item(self._plan_key, pb.Item(plan=pb.Plan(steps=steps)), self.parent)

    def open_keys(self) -> list[str]:
        keys = [self.text_key, self._plan_key, *(call.key for call in self._calls.values())]
        return list(filter(None, keys))

    def close(self) -> None:
        """The work came to its end. A tool call with no result did not."""
        self.end_text()
        if self._plan_key:
            self._out.complete_item(self._plan_key)
        for call in self._calls.values():
            self._out.complete_item(call.key, pb.Item(tool_call=call.shown, status=pb.Item.CANCELLED))
        self.abandon()

    def abandon(self) -> None:
        """The turn is over, and the core ends what is open."""
        self._ended = set(self._calls) | self._ended
        self._calls.clear()
        self.text_key, self.text_kind, self._plan_key = "", None, ""

    def _patch(self, call_id: str, update: Json) -> tuple[OpenCall, pb.ToolCall]:
        if call_id not in self._calls:
            self.end_text()
            self._ended.discard(call_id)
            self._calls[call_id] = OpenCall()
        call = self._calls[call_id]
        patch(call.fields, update)
        return call, self._read_call(call.fields)

    def _show(self, call: OpenCall, now: pb.ToolCall) -> None:
        """Each update repeats the output so far: log only what is new."""
        before, call.shown = call.shown, now
        if before is not None and now.output.startswith(before.output):
            added = now.output[len(before.output) :]
            before.output = now.output
            if before == now:
                if added:
                    self._out.append(call.key, added)
                return
        self._out.put_item(call.key, pb.Item(tool_call=now), self.parent)
