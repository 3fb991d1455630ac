"""The tool calls that are under way: who started each, and which go on in the background."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass

from sandlot import v1 as pb
from sandlot_server.agents.claude.tools import Tools, todo_list
from sandlot_server.agents.contract import Json, Output, Setup
from sandlot_server.agents.stream_json import result_text

_TASK_STATUSES = {"completed": pb.Item.COMPLETED, "failed": pb.Item.FAILED}
_TASK_EXIT_CODE = re.compile(r"exit code (\d+)\)?$")


@dataclass
class _Call:
    parent: str
    shown: pb.ToolCall | None  # None for the agent's own bookkeeping, which is no item and asks nobody
    todos: Json | None = None
    task_id: str = ""
    in_background: bool = False
    answered: bool = False  # the model has its tool result, which for background work only says that it began
    task_end: Json | None = None


class Calls:
    """Keyed by `tool_use_id`, which is also the key of the call's item."""

    def __init__(self, setup: Setup, out: Output) -> None:
        self._out = out
        self._tools = Tools(setup.session.cwd)
        self._plans_folder = f"{setup.home}/.claude/plans"
        self._open: dict[str, _Call] = {}
        self._todo_keys: dict[str, str] = {}  # by the key of the sub-agent; "" for the main agent

    def start(self, key: str, name: str, arguments: Json, parent: str) -> pb.ToolCall | None:
        """Starts the call, or updates it: a permission request repeats it with its paths made absolute."""
        shown = None if self._is_bookkeeping(name, arguments) else self._tools.describe(name, arguments)
        call = self._open.setdefault(key, _Call(parent, None, arguments if name == "TodoWrite" else None))
        if shown and call.shown is None:
            self._out.put_item(key, pb.Item(tool_call=shown), call.parent)
        call.shown = shown or call.shown
        return call.shown

    def key_of_task(self, task_id: str | None) -> str:
        return next((key for key, call in self._open.items() if call.task_id == task_id), "")

    def add_result(self, block: Json, detail: object, interrupted: bool) -> None:
        key, failed = block["tool_use_id"], bool(block.get("is_error"))
        call = self._open.get(key)
        if call is None:  # it was closed with its turn, or with its sub-agent
            return
        call.answered = True
        if call.todos is not None and not failed:
            todo_key = self._todo_keys.setdefault(call.parent, f"todos:{key}")
            self._out.put_item(todo_key, todo_list(call.todos), call.parent)
        if call.shown is None:
            self._close(key, pb.Item.COMPLETED)
        elif not failed and (
            call.in_background or (call.task_end and call.shown.category == pb.ToolCall.SUBAGENT)
        ):
            self._close_if_task_ended(key)
        elif self._tools.add_result(call.shown, result_text(block), detail, failed):
            self._close(key, pb.Item.CANCELLED if interrupted else pb.Item.FAILED)
        else:
            self._close(key, pb.Item.COMPLETED)

    def task_started(self, message: Json) -> None:
        if call := self._open.get(message.get("tool_use_id", "")):
            call.task_id, call.in_background = message["task_id"], message.get("is_backgrounded", True)

    def task_updated(self, message: Json) -> None:
        if message["patch"].get("is_backgrounded") and (key := self.key_of_task(message["task_id"])):
            self._open[key].in_background = True

    def task_ended(self, message: Json) -> None:
        if key := self.key_of_task(message["task_id"]):
            self._open[key].task_end = message
            self._close_if_task_ended(key)

    def end_turn(self) -> list[str]:
        """Forgets the calls that end with the turn, and returns the keys of the items that go on."""
        roots = [key for key, call in self._open.items() if call.in_background and call.answered]
        going_on = {key for root in roots for key in self._family(root)}
        self._open = {key: call for key, call in self._open.items() if key in going_on}
        for owner in self._todo_keys.keys() - going_on:
            self.close_todos(owner)
        return [key for key, call in self._open.items() if call.shown] + list(self._todo_keys.values())

    def close_todos(self, owner: str) -> None:
        if key := self._todo_keys.pop(owner, ""):
            self._out.complete_item(key)

    def _close_if_task_ended(self, key: str) -> None:
        call = self._open[key]
        if call.task_end and call.answered and call.shown:
            call.shown.output = call.task_end.get("summary", "")
            if call.shown.HasField("command") and (exited := _TASK_EXIT_CODE.search(call.shown.output)):
                call.shown.command.exit_code = int(exited[1])
            self._close(key, _TASK_STATUSES.get(call.task_end["status"], pb.Item.CANCELLED))

    def _close(self, key: str, status: pb.Item.Status.ValueType) -> None:
        for child in self._children(key):
            if not self._open[child].in_background:
                self._close(child, pb.Item.CANCELLED)
        self.close_todos(key)
        call = self._open.pop(key)
        if call.shown:
            self._out.complete_item(key, pb.Item(tool_call=call.shown, status=status), call.parent)

    def _children(self, key: str) -> list[str]:
        return [child for child, call in self._open.items() if call.parent == key]

    def _family(self, key: str) -> Iterator[str]:
        yield key
        for child in self._children(key):
            yield from self._family(child)

    def _is_bookkeeping(self, name: str, arguments: Json) -> bool:
        if name in ("Write", "Edit", "Read"):
            # A plan is drafted in a file outside the workspace, and shown when it is proposed.
            return (
                posixpath.dirname(posixpath.normpath(str(arguments.get("file_path")))) == self._plans_folder
            )
        return name in ("TodoWrite", "ToolSearch")
