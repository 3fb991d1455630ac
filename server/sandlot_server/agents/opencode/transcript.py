"""The messages and parts of one turn, sub-agents' included, as items and usage."""

from collections.abc import Callable
from dataclasses import dataclass

from sandlot import v1 as pb
from sandlot_server.agents.contract import Json, Output
from sandlot_server.agents.mapping import plan_step
from sandlot_server.agents.opencode import tools

_SILENT_PARTS = frozenset({"step-start", "file", "agent", "subtask", "snapshot", "patch", "retry"})


def call_key(reference: Json) -> str:
    # Some providers number their calls anew in each message.
    return f"{reference['messageID']}/{reference['callID']}"


@dataclass
class _Call:
    call: pb.ToolCall
    preview: str = ""


class Transcript:
    def __init__(self, session: pb.Session, out: Output) -> None:
        self._session = session
        self._out = out
        self._models: dict[str, str] = {}  # by assistant message
        self._summaries: set[str] = set()  # the assistant messages that compaction wrote
        self._parents: dict[str, str] = {}  # by a sub-agent's session: the call that started it
        self._unstarted: dict[str, tuple[pb.Item, str]] = {}  # text that is empty so far, and its parent
        self._streaming: set[str] = set()
        self._calls: dict[str, _Call] = {}
        self._awaited: dict[str, Callable[[pb.ToolCall], None]] = {}
        self._done: set[str] = set()
        self._plans: dict[str, str] = {}  # by session
        self._compactions: dict[str, str] = {}  # by session

    def on_assistant_message(self, info: Json) -> None:
        self._models[info["id"]] = info["modelID"]
        if info.get("summary"):
            self._summaries.add(info["id"])
            if info.get("error") and (key := self._compactions.pop(info["sessionID"], "")):
                self._out.complete_item(key, pb.Item(compaction=pb.Compaction(), status=pb.Item.FAILED))

    def on_delta(self, event: Json) -> None:
        key = event["partID"]
        if key not in self._streaming:
            if key not in self._unstarted or not event["delta"]:
                return
            self._out.put_item(key, *self._unstarted.pop(key))
            self._streaming.add(key)
        self._out.append(key, event["delta"])

    def on_part(self, event: Json) -> None:
        part = event["part"]
        kind, parent = part["type"], self._parents.get(part["sessionID"], "")
        if kind == "compaction":
            if part["id"] not in self._done:
                self._done.add(part["id"])
                self._compactions[part["sessionID"]] = part["id"]
                self._out.put_item(part["id"], pb.Item(compaction=pb.Compaction()), parent)
        elif part["messageID"] not in self._models:
            pass  # the user's own words, or an earlier turn's output that is being pruned
        elif kind in ("text", "reasoning"):
            self._on_text(part, parent)
        elif kind == "tool":
            self._on_tool(part, parent)
        elif kind == "step-finish":
            self._on_usage(part)
        elif kind not in _SILENT_PARTS:
            self._out.unmapped(f"unknown part type {kind}")

    def on_compacted(self, event: Json) -> None:
        if key := self._compactions.pop(event["sessionID"], ""):
            self._out.complete_item(key)

    def on_todos(self, event: Json) -> None:
        steps = [
            plan_step(todo["content"], todo["status"])
            for todo in event["todos"]
            if todo["status"] != "cancelled"
        ]
        session = event["sessionID"]
        key = self._plans.setdefault(session, f"plan/{session}/{next(iter(self._models), '')}")
        self._out.put_item(key, pb.Item(plan=pb.Plan(steps=steps)), self._parents.get(session, ""))

    def with_call(self, key: str, use: Callable[[pb.ToolCall], None]) -> None:
        """A tool can ask permission before its arguments are announced."""
        if key in self._calls:
            use(self._calls[key].call)
        else:
            self._awaited[key] = use

    def close(self) -> None:
        for key in self._plans.values():
            self._out.complete_item(key)

    def _on_text(self, part: Json, parent: str) -> None:
        key = part["id"]
        if key in self._done or part["messageID"] in self._summaries:
            return
        item = pb.Item()
        body = item.agent_message if part["type"] == "text" else item.reasoning
        body.SetInParent()
        if "end" not in part["time"]:
            self._unstarted[key] = item, parent
            return
        self._done.add(key)
        self._unstarted.pop(key, None)
        if part["text"] or key in self._streaming:
            body.text = part["text"]
            self._out.complete_item(key, item, parent)
        self._streaming.discard(key)

    def _on_tool(self, part: Json, parent: str) -> None:
        key, state = call_key(part), part["state"]
        if key in self._done or state["status"] == "pending" or part["tool"] in tools.HIDDEN:
            return
        if key not in self._calls:
            self._calls[key] = _Call(tools.describe(part["tool"], state["input"], self._session))
            self._out.put_item(key, pb.Item(tool_call=self._calls[key].call), parent)
        running = self._calls[key]
        if state["status"] != "running":
            status = tools.add_result(running.call, state)
            self._out.complete_item(key, pb.Item(tool_call=running.call, status=status), parent)
            self._done.add(key)
            del self._calls[key]
            return
        if use := self._awaited.pop(key, None):
            use(running.call)
        metadata = state.get("metadata") or {}
        if part["tool"] == "task" and "sessionId" in metadata:
            self._parents[metadata["sessionId"]] = key
        # The output so far. Once it is long, only its end is given, and the preview stops.
        output = metadata.get("output", "")
        if output != running.preview and output.startswith(running.preview):
            self._out.append(key, output[len(running.preview) :])
            running.preview = output

    def _on_usage(self, part: Json) -> None:
        tokens, cache = part["tokens"], part["tokens"]["cache"]
        usage = pb.Usage(
            input_tokens=tokens["input"] + cache["read"] + cache["write"],
            cached_input_tokens=cache["read"],
            output_tokens=tokens["output"] + tokens["reasoning"],
        )
        # OpenCode says 0 for what it does not know.
        if part["cost"]:
            usage.cost_usd = part["cost"]
        if usage.input_tokens or usage.output_tokens:
            self._out.settle_usage(usage, self._models[part["messageID"]])  # no later total will come
