"""What a run of Pi produces: messages, tool calls with their requests, compactions and usage."""

import itertools
import json
import re
from dataclasses import dataclass

from sandlot import v1 as pb
from sandlot_server.agents import question_tool
from sandlot_server.agents.contract import Answers, Ending, Json, Output
from sandlot_server.agents.mapping import output_limit, provider_error
from sandlot_server.agents.pi import tools

# Pi keeps the HTTP status only in the error's text, which differs with the API.
_STATUS = re.compile(r'(?:^|error \(|"code\\?": ?)([45]\d\d)\b')
# Each API's own stop reasons. Pi makes an error of them all.
_REFUSALS = frozenset({"refusal", "content_filter", "SAFETY", "PROHIBITED_CONTENT", "BLOCKLIST", "SPII"})


@dataclass
class OpenCall:
    key: str  # its id will not do, since some providers repeat theirs
    call: pb.ToolCall
    streamed: int = 0  # how many bytes of its output were passed on


class Work:
    def __init__(self, out: Output, session: pb.Session) -> None:
        self._out = out
        self._session = session
        self.ending: Ending = pb.Turn.COMPLETED, None  # by the model's latest reply
        self._model = ""
        self._keys = map(str, itertools.count(1))
        self._blocks: dict[int, str] = {}  # the keys of the reply's open texts, by their place in it
        self._calls: dict[str, OpenCall] = {}
        self._plans: dict[str, Json] = {}
        self._plan_key = ""
        self._compaction_key = ""
        self._questions: dict[str, list[pb.Question.Part]] = {}
        self.cancelled = False

    def end_turn(self) -> None:
        if self._plan_key:
            self._out.complete_item(self._plan_key)
        self._plan_key = ""
        for leftovers in (self._blocks, self._calls, self._plans, self._questions):
            leftovers.clear()

    # Messages

    def message_update(self, message: Json) -> None:
        event = message["assistantMessageEvent"]
        kind = event["type"]
        if kind == "text_delta" or kind == "thinking_delta":
            key = self._blocks.get(event["contentIndex"])
            if key is None:  # started only now, since a block may stay empty
                key = self._blocks[event["contentIndex"]] = next(self._keys)
                self._out.put_item(key, _prose(kind, ""))
            self._out.append(key, event["delta"])
        elif kind in ("text_end", "thinking_end"):
            key = self._blocks.pop(event["contentIndex"], None)
            if key or event["content"]:
                self._out.complete_item(key or next(self._keys), _prose(kind, event["content"]))

    def message_end(self, message: Json) -> None:
        reply = message["message"]
        if reply["role"] != "assistant":
            return
        self._model = reply["model"]
        self._add_usage(reply["usage"])
        self.ending = _ending_of(reply)
        if self.ending[0] != pb.Turn.CANCELLED:
            for key in self._blocks.values():  # a retry would use the same places
                self._out.complete_item(key)
            self._blocks.clear()

    def _add_usage(self, usage: Json) -> None:
        sent = usage["input"] + usage["cacheRead"] + usage["cacheWrite"]
        if sent or usage["output"]:
            used = pb.Usage(
                input_tokens=sent,
                cached_input_tokens=usage["cacheRead"],
                output_tokens=usage["output"],
                cost_usd=usage["cost"]["total"] or None,  # zero where Pi has no price
            )
            self._out.add_usage(used, self._model)

    def compaction_start(self, message: Json) -> None:
        self._compaction_key = next(self._keys)
        self._out.put_item(self._compaction_key, pb.Item(compaction=pb.Compaction()))

    def compaction_end(self, message: Json) -> None:
        item = pb.Item(compaction=pb.Compaction())
        if result := message.get("result"):
            item.compaction.tokens_before = result["tokensBefore"]
            if "estimatedTokensAfter" in result:
                item.compaction.tokens_after = result["estimatedTokensAfter"]
            if result.get("usage"):
                self._add_usage(result["usage"])
        else:
            item.status = pb.Item.CANCELLED if message["aborted"] else pb.Item.FAILED
        self._out.complete_item(self._compaction_key or next(self._keys), item)
        self._compaction_key = ""
        if message.get("errorMessage"):
            self._out.notice(pb.Notice.WARNING, message["errorMessage"])

    # Tools

    def tool_start(self, message: Json) -> None:
        if message["toolName"] == tools.TODO_TOOL["name"]:
            self._plans[message["toolCallId"]] = message["args"]  # shown once Pi has checked them
            return
        call = tools.tool_call(message["toolName"], message["args"], self._session)
        started = self._calls[message["toolCallId"]] = OpenCall(next(self._keys), call)
        self._out.put_item(started.key, pb.Item(tool_call=call))

    def tool_update(self, message: Json) -> None:
        """A command's update is its output so far, or the tail of that."""
        if message["toolName"] != "bash":
            return
        running, partial = self._calls[message["toolCallId"]], message["partialResult"]
        tail = tools.text_of(partial).encode()
        total = ((partial.get("details") or {}).get("truncation") or {}).get("totalBytes", len(tail))
        if (new := total - running.streamed) > 0:
            running.streamed = total
            self._out.append(running.key, tail[-new:].decode(errors="ignore"))

    def tool_end(self, message: Json) -> None:
        call_id, failed = message["toolCallId"], message["isError"]
        if call_id in self._plans:
            arguments = self._plans.pop(call_id)
            if not failed:
                self._plan_key = self._plan_key or next(self._keys)
                self._out.put_item(self._plan_key, pb.Item(plan=tools.plan_of(arguments)))
            return
        ended = self._calls.pop(call_id)
        call = ended.call
        tools.add_result(call, message["result"], self._session.cwd)
        item = pb.Item(tool_call=call)
        if failed or call.command.exit_code:
            item.status = pb.Item.CANCELLED if self.cancelled else pb.Item.FAILED
        self._out.complete_item(ended.key, item)

    # Our extension's dialogs

    def dialog(self, key: str, title: str) -> None:
        if self.cancelled:
            self._dismiss(key)
            return
        try:
            self._ask(key, json.loads(title))
        except Exception:
            self._dismiss(key)  # or Pi would wait for ever
            raise

    def _ask(self, key: str, request: Json) -> None:
        asking = self._calls[request["toolCallId"]]
        if request["kind"] == "question":
            self._questions[key] = question_tool.parts_of(request["input"])
            self._out.ask_question(key, asking.key, self._questions[key])
        else:
            asking.call = tools.tool_call(request["toolName"], request["input"], self._session, request)
            self._out.put_item(asking.key, pb.Item(tool_call=asking.call))
            self._out.ask_permission(key, asking.key, asking.call)

    def resolve(self, key: str, allowed: bool, message: str) -> None:
        self._reply(key, "allow" if allowed else f"The call was denied: {message or 'no reason was given.'}")

    def answer(self, key: str, answers: Answers) -> None:
        self._reply(key, question_tool.reply(self._questions.pop(key), answers))

    def _reply(self, key: str, value: str) -> None:
        self._out.send({"type": "extension_ui_response", "id": key, "value": value})

    def _dismiss(self, key: str) -> None:
        self._out.send({"type": "extension_ui_response", "id": key, "cancelled": True})


def _prose(kind: str, text: str) -> pb.Item:
    if kind.startswith("text"):
        return pb.Item(agent_message=pb.AgentMessage(text=text))
    return pb.Item(reasoning=pb.Reasoning(text=text))


def _ending_of(reply: Json) -> Ending:
    if reply["stopReason"] == "error":
        if _REFUSALS.intersection((reply.get("rawStopReason") or "").split(".")):
            return pb.Turn.REFUSED, None
        message = reply.get("errorMessage") or "The model call failed."
        status = _STATUS.search(message)
        return pb.Turn.FAILED, provider_error(int(status[1]) if status else None, message)
    if reply["stopReason"] == "length":
        return pb.Turn.LIMIT_REACHED, output_limit()
    return pb.Turn.CANCELLED if reply["stopReason"] == "aborted" else pb.Turn.COMPLETED, None
