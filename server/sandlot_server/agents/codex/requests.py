"""What Codex asks of its client: approvals, and answers to questions."""

import json
from collections.abc import Callable
from typing import Any

from sandlot import v1 as pb
from sandlot_server.agents import question_tool
from sandlot_server.agents.codex.work import Work
from sandlot_server.agents.contract import Answers, Json, Output
from sandlot_server.agents.json_rpc import JsonRpcPeer


class Requests:
    def __init__(self, out: Output, peer: JsonRpcPeer, work: Work) -> None:
        self._out = out
        self._peer = peer
        self._work = work
        self._approvals: dict[str, Callable[[bool, str], None]] = {}
        self._questions: dict[str, Callable[[Answers], None]] = {}

    def receive(self, request_id: Any, method: str, params: Json) -> None:
        if method in ("item/commandExecution/requestApproval", "item/fileChange/requestApproval"):
            self._approve(request_id, params, params["itemId"], "decision")
        elif method == "mcpServer/elicitation/request":
            self._elicit(request_id, params)
        elif method == "item/tool/call" and params["tool"] == question_tool.NAME:
            self._ask(request_id, params)
        else:
            self._peer.refuse(request_id, method)
            self._out.unmapped("an unknown request, which was refused")

    def resolve(self, key: str, allowed: bool, message: str) -> None:
        if reply := self._approvals.pop(key, None):
            reply(allowed, message)

    def answer(self, key: str, answers: Answers) -> None:
        if reply := self._questions.pop(key, None):
            reply(answers)

    def withdraw(self, params: Json) -> None:
        key = f"request:{params['requestId']}"
        if self._approvals.pop(key, None) or self._questions.pop(key, None):
            self._out.withdraw(key)

    def _approve(self, request_id: Any, params: Json, item_id: str, field: str) -> None:
        def reply(allowed: bool, message: str) -> None:
            if message and not allowed:
                self._explain_denial(params["threadId"], message)
            self._peer.respond(request_id, {field: "accept" if allowed else "decline"})

        item = self._work.open.get(item_id)
        if item is None or item.call is None:
            reply(False, "")
            self._out.unmapped("a request about an unknown tool call, which was denied")
            return
        item.has_asked = True
        key = f"request:{request_id}"
        self._approvals[key] = reply
        self._out.ask_permission(key, item.key, item.call)

    def _explain_denial(self, thread_id: str, reason: str) -> None:
        """A decision has no room for a reason."""
        self._peer.request(
            "thread/inject_items",
            developer_note(thread_id, f"The last tool call was denied: {reason}"),
            lambda _: None,
            lambda _: self._out.notice(pb.Notice.WARNING, "Codex was not told the reason for a denial."),
        )

    def _elicit(self, request_id: Any, params: Json) -> None:
        meta, server = params.get("_meta") or {}, params["serverName"]
        if meta.get("codex_approval_kind") != "mcp_tool_call":
            self._peer.respond(request_id, {"action": "decline"})
            self._out.notice(pb.Notice.WARNING, f"The MCP server {server} asked for input, and was declined.")
            return
        # The request does not name its item, so it is the oldest such call that has not asked yet.
        name, arguments = f"mcp__{server}__{meta['tool_name']}", meta.get("tool_params") or {}
        matches = (
            item_id
            for item_id, item in self._work.open.items()
            if item.call and not item.has_asked and item.thread.id == params["threadId"]
            if item.call.name == name and json.loads(item.call.input_json) == arguments
        )
        self._approve(request_id, params, next(matches, ""), "action")

    def _ask(self, request_id: Any, params: Json) -> None:
        def respond(success: bool, text: str) -> None:
            content = [{"type": "inputText", "text": text}]
            self._peer.respond(request_id, {"success": success, "contentItems": content})

        try:
            parts = question_tool.parts_of(params["arguments"])
        except ValueError as mistake:
            respond(False, str(mistake))
            return
        key = f"request:{request_id}"
        self._questions[key] = lambda answers: respond(True, question_tool.reply(parts, answers))
        item = self._work.open.get(params["callId"])
        self._out.ask_question(key, item.key if item else "", parts)


def developer_note(thread_id: str, text: str) -> Json:
    """The parameters that put a text into a thread's history, without starting a turn."""
    message = {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": text}]}
    return {"threadId": thread_id, "items": [message]}
