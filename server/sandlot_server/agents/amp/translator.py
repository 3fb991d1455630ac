"""Amp's `stream-json`: whole messages, with no deltas and no control messages."""

import itertools
import re
from dataclasses import dataclass

from sandlot import v1 as pb
from sandlot_server.agents import stream_json
from sandlot_server.agents.amp import tools
from sandlot_server.agents.contract import Json, Output, Prompt, Setup, Translator
from sandlot_server.agents.mapping import provider_error

_USABLE_MCP_STATES = ("connected", "connecting", "reconnecting")
_HTTP_STATUS = re.compile(r"(?:^|\b(?:status|error|failure|HTTP)\W{1,3})([45]\d\d)\b", re.IGNORECASE)


@dataclass
class _Call:
    """The delegate is not told a call's id, and may ask before it is printed, so they meet by content."""

    key: str
    name: str
    arguments: Json
    call: pb.ToolCall
    tool_use_id: str = ""
    asked: bool = False


class AmpTranslator(Translator):
    def __init__(self, setup: Setup, out: Output) -> None:
        self._cwd = setup.session.cwd
        self._out = out
        self._numbers = itertools.count(1)
        self._calls: list[_Call] = []  # those that are open
        self._keys: dict[str, str] = {}  # by tool use id
        self._cut_short = False

    def start(self) -> None:
        self._out.ready()  # it says nothing until it has a prompt

    def prompt(self, prompt: Prompt) -> None:
        self._out.send(stream_json.user_line(prompt))

    def resolve(self, key: str, allowed: bool, message: str) -> None:
        self._out.send({"type": "decision", "id": key, "allowed": allowed, "reason": message})

    def receive(self, message: Json) -> None:
        match message.get("type"):
            case "system" if message.get("subtype") == "init":
                self._on_init(message)
            case "assistant":
                self._on_assistant(
                    message["message"], self._keys.get(message.get("parent_tool_use_id", ""), "")
                )
            case "user":
                for block in stream_json.blocks_of(message["message"]["content"]):
                    if block["type"] == "tool_result":  # the rest echoes the prompt
                        self._on_tool_result(block)
            case "result":
                self._on_result(message)
            case "permission":
                self._on_permission(message)
            case "permission_withdrawn":
                self._out.withdraw(message["id"])
            case "login_needed":
                remedy = "Amp has no key. Set AMP_API_KEY for the server, or as a secret of the session."
                self._out.fail(pb.TurnError(kind=pb.TurnError.AUTH, message=remedy))
            case _:
                self._out.unmapped("unknown message")

    def _on_init(self, message: Json) -> None:
        self._out.remember(message["session_id"])
        for server in message.get("mcp_servers", ()):
            if server["status"] not in _USABLE_MCP_STATES:
                text = f"The MCP server {server['name']} did not start: {server['status']}"
                self._out.notice(pb.Notice.MCP_SERVER_FAILED, text)

    def _on_assistant(self, message: Json, parent: str) -> None:
        if message.get("usage"):
            self._out.add_usage(stream_json.usage_of(message["usage"]), message.get("model") or "")
        if not parent:
            self._cut_short = message.get("stop_reason") == "max_tokens"
        for block in stream_json.blocks_of(message["content"]):
            match kind := block["type"]:
                case "text" | "thinking":
                    if block[kind]:
                        self._out.complete_item(
                            self._new_key(), stream_json.prose_item(kind, block[kind]), parent
                        )
                case "tool_use":
                    waiting = [call for call in self._calls if not call.tool_use_id]
                    call = self._same_or_new(waiting, block["name"], block["input"])
                    call.tool_use_id, self._keys[block["id"]] = block["id"], call.key
                    self._out.put_item(call.key, pb.Item(tool_call=call.call), parent)
                case "redacted_thinking":
                    pass
                case _:
                    self._out.unmapped(f"unknown block {kind}")

    def _on_permission(self, request: Json) -> None:
        unasked = [call for call in self._calls if not call.asked]
        call = self._same_or_new(unasked, request["name"], request["input"])
        call.asked = True
        self._out.ask_permission(request["id"], call.key, call.call)

    def _same_or_new(self, candidates: list[_Call], name: str, arguments: Json) -> _Call:
        for call in candidates:
            if (call.name, call.arguments) == (name, arguments):
                return call
        self._calls.append(
            _Call(self._new_key(), name, arguments, tools.describe(name, arguments, self._cwd))
        )
        return self._calls[-1]

    def _on_tool_result(self, block: Json) -> None:
        call = next((call for call in self._calls if call.tool_use_id == block["tool_use_id"]), None)
        if call is None:
            self._out.unmapped("the result of an unknown call")
            return
        self._calls.remove(call)
        status = tools.add_result(call.call, stream_json.result_text(block), block.get("is_error", False))
        self._out.complete_item(call.key, pb.Item(tool_call=call.call, status=status))

    def _on_result(self, result: Json) -> None:
        if result["subtype"] == "error_max_turns" or self._cut_short:
            self._out.finish(pb.Turn.LIMIT_REACHED)
        elif result["subtype"] == "success" and not result.get("is_error"):
            self._out.finish(pb.Turn.COMPLETED)
        else:
            message = str(result.get("error") or result["subtype"])
            error = pb.TurnError(kind=pb.TurnError.AGENT_ERROR, message=message)
            if status := _HTTP_STATUS.search(message):
                error = provider_error(int(status[1]), message)
            self._out.finish(pb.Turn.FAILED, error)

    def _new_key(self) -> str:
        return f"item-{next(self._numbers)}"
