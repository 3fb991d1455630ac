"""What Codex's threads produce: items, to-do lists, usage, and the threads of sub-agents."""

import itertools
from dataclasses import dataclass

from sandlot import v1 as pb
from sandlot_server.agents.codex import items
from sandlot_server.agents.contract import Ending, Json, Output
from sandlot_server.agents.mapping import plan_step

_ECHOES = ("userMessage", "hookPrompt", "functionCallOutput")
_CHILD_STATUSES = {pb.Turn.COMPLETED: pb.Item.COMPLETED, pb.Turn.CANCELLED: pb.Item.CANCELLED}


@dataclass
class Thread:
    """The session's own conversation, or a sub-agent's."""

    id: str
    model: str = ""
    turn_id: str = ""  # empty while it is idle
    message_id: str = ""  # of the latest that it began
    tokens: Json | None = None  # its totals so far
    name: str = ""
    task: str = ""
    parent: "Thread | None" = None
    call_id: str = ""  # of a sub-agent's tool call, while it works
    last_message: str = ""
    has_run: bool = False


@dataclass
class OpenItem:
    key: str  # its id will not do, since some providers repeat theirs
    thread: Thread
    call: pb.ToolCall | None = None
    detached: bool = False  # it belongs to an earlier turn
    has_asked: bool = False

    def is_a(self, *categories: pb.ToolCall.Category.ValueType) -> bool:
        return self.call is not None and self.call.category in categories


class Work:
    def __init__(self, out: Output, cwd: str) -> None:
        self._out = out
        self._cwd = cwd
        self.root = Thread("")
        self._children: dict[str, Thread] = {}
        self.open: dict[str, OpenItem] = {}  # by id
        self._keys = map(str, itertools.count(1))
        self._abandoned: set[str] = set()  # closed with their turn, whatever Codex still says of them

    def thread(self, thread_id: str) -> Thread:
        if thread_id == self.root.id:
            return self.root
        if thread_id not in self._children:
            self._children[thread_id] = Thread(thread_id, self.root.model, parent=self.root)
        return self._children[thread_id]

    # The end of a turn

    def busy_children(self) -> list[Thread]:
        """The sub-agents that the running turn set to work."""
        working = (child for child in self._children.values() if child.call_id in self.open)
        return [child for child in working if not self.open[child.call_id].detached]

    def abandon_commands(self) -> dict[str, set[str]]:
        """The ids of the commands that the running turn started, by thread."""
        commands: dict[str, set[str]] = {}
        for item_id, item in list(self.open.items()):
            if item.is_a(pb.ToolCall.COMMAND) and not item.detached:
                commands.setdefault(item.thread.id, set()).add(item_id)
                self._abandon(item_id)
        return commands

    def end_turn(self) -> list[str]:
        """Returns the keys of the items whose work goes on."""
        for item_id, item in list(self.open.items()):
            if item.thread is not self.root or item.is_a(pb.ToolCall.COMMAND, pb.ToolCall.SUBAGENT):
                item.detached = True
            else:
                self._abandon(item_id)
        return [item.key for item in self.open.values()]

    def _abandon(self, item_id: str) -> None:
        del self.open[item_id]
        self._abandoned.add(item_id)

    # Sub-agents. One tool call stands for each stretch of a sub-agent's work.

    def child_started(self, child: Thread) -> None:
        child.call_id, child.last_message, child.has_run = f"agent:{child.id}", "", True
        call = items.subagent(child.name, child.task)
        self._start(child.call_id, child.parent or self.root, pb.Item(tool_call=call))

    def child_ended(self, child: Thread, ending: Ending) -> None:
        for item_id, item in list(self.open.items()):
            if item.thread is child and not item.is_a(pb.ToolCall.COMMAND, pb.ToolCall.SUBAGENT):
                self._complete(item_id, child, None)
                self._abandoned.add(item_id)
        stop_reason, error = ending
        call = items.subagent(child.name, child.task, error.message if error else child.last_message)
        status = _CHILD_STATUSES.get(stop_reason, pb.Item.FAILED)
        item_id, child.call_id = child.call_id, ""
        self._complete(item_id, child.parent or self.root, pb.Item(tool_call=call, status=status))

    def _child_spawned(self, parent: Thread, child_id: str, item: Json) -> None:
        """The child's own thread may be heard from before this, or only after the parent's turn."""
        child = self.thread(child_id)
        child.parent, child.model = parent, item["model"] or parent.model
        child.name, child.task = item.get("agentPath", "").rpartition("/")[2], item.get("prompt") or ""
        if not child.has_run:
            self.child_started(child)

    # Items

    def item_started(self, params: Json) -> None:
        item, thread = params["item"], self.thread(params["threadId"])
        item_id, kind = item["id"], item["type"]
        self._abandoned.discard(item_id)
        if kind == "agentMessage" and not item.get("delivery"):  # else a tool sends it, and whole
            self._complete_cut_message(thread)
            thread.message_id = item_id
            self._start(item_id, thread, pb.Item(agent_message=pb.AgentMessage()))
        elif kind == "contextCompaction":
            self._start(item_id, thread, pb.Item(compaction=pb.Compaction()))
        elif not _is_spawn(item) and (call := items.tool_call(item, self._cwd)):
            self._start(item_id, thread, pb.Item(tool_call=call))

    def item_completed(self, params: Json) -> None:
        item, thread = params["item"], self.thread(params["threadId"])
        item_id, kind = item["id"], item["type"]
        if item_id in self._abandoned or kind in _ECHOES:
            return
        if kind == "agentMessage":
            thread.last_message = item["text"]
            self._complete(item_id, thread, pb.Item(agent_message=pb.AgentMessage(text=item["text"])))
        elif kind == "reasoning":
            self._reasoning_completed(item, thread)
        elif kind == "contextCompaction":
            self._complete(item_id, thread, pb.Item(compaction=pb.Compaction()))
        elif kind == "subAgentActivity":
            if item["kind"] == "started":  # the child's own thread tells the rest
                self._child_spawned(thread, item["agentThreadId"], item)
        elif _is_spawn(item) and item["receiverThreadIds"]:
            self._child_spawned(thread, item["receiverThreadIds"][0], item)
        elif call := items.tool_call(item, self._cwd):
            self._complete(item_id, thread, pb.Item(tool_call=call, status=items.final_status(item)))
        else:
            self._out.unmapped(f"an item of type {kind}")

    def _complete_cut_message(self, thread: Thread) -> None:
        """Codex never completes a message that a retry or steering cut short."""
        if thread.message_id in self.open:
            self._complete(thread.message_id, thread, None)

    def delta(self, params: Json) -> None:
        if item := self.open.get(params["itemId"]):
            self._out.append(item.key, params["delta"])

    def reasoning_delta(self, params: Json) -> None:
        # Started only now, since most reasoning is hidden and would be an empty item.
        item_id = params["itemId"]
        if item_id not in self.open and item_id not in self._abandoned:
            self._start(item_id, self.thread(params["threadId"]), pb.Item(reasoning=pb.Reasoning()))
        self.delta(params)

    def reasoning_part_added(self, params: Json) -> None:
        self.delta({**params, "delta": "\n\n"})

    def _reasoning_completed(self, item: Json, thread: Thread) -> None:
        if item["id"] in self.open:
            self._complete(item["id"], thread, None)
        elif text := "\n\n".join(item["summary"] or item["content"]):
            self._complete(item["id"], thread, pb.Item(reasoning=pb.Reasoning(text=text)))

    def plan_updated(self, params: Json) -> None:
        steps = [plan_step(step["step"], step["status"]) for step in params["plan"]]
        thread = self.thread(params["threadId"])
        self._start(f"plan:{thread.id}", thread, pb.Item(plan=pb.Plan(steps=steps)))

    def complete_plan(self, thread: Thread) -> None:
        if (item_id := f"plan:{thread.id}") in self.open:
            self._complete(item_id, thread, None)

    def usage_updated(self, params: Json) -> None:
        """Codex repeats its last figures on resuming and on an interrupt, so only a new total counts."""
        thread, usage = self.thread(params["threadId"]), params["tokenUsage"]
        names = ("inputTokens", "cachedInputTokens", "outputTokens")
        before, total = thread.tokens, usage["total"]
        thread.tokens = total
        used = [total[name] - before[name] if before else usage["last"][name] for name in names]
        if thread.turn_id == params["turnId"] and any(used) and min(used) >= 0:
            self._out.add_usage(
                pb.Usage(input_tokens=used[0], cached_input_tokens=used[1], output_tokens=used[2]),
                thread.model,
            )

    def _start(self, item_id: str, thread: Thread, item: pb.Item) -> None:
        parent = self.open.get(thread.call_id)
        if item_id not in self.open:
            self.open[item_id] = OpenItem(next(self._keys), thread, detached=bool(parent and parent.detached))
        self.open[item_id].call = item.tool_call if item.HasField("tool_call") else None
        self._out.put_item(self.open[item_id].key, item, parent.key if parent else "")

    def _complete(self, item_id: str, thread: Thread, item: pb.Item | None) -> None:
        known, parent = self.open.pop(item_id, None), self.open.get(thread.call_id)
        self._out.complete_item(known.key if known else next(self._keys), item, parent.key if parent else "")


def _is_spawn(item: Json) -> bool:
    return item["type"] == "collabAgentToolCall" and bool(item["tool"] == "spawnAgent")
