"""Routes an ACP agent's messages, and runs its turns."""

import json
from collections.abc import Callable
from typing import Any

from sandlot import v1 as pb
from sandlot_server.agents.acp.failures import failure
from sandlot_server.agents.acp.fields import table, text
from sandlot_server.agents.acp.handshake import Handshake
from sandlot_server.agents.acp.items import MESSAGE, THOUGHT, Items, new_key
from sandlot_server.agents.acp.launch import takes_model_by_variable
from sandlot_server.agents.acp.requests import Requests
from sandlot_server.agents.acp.tool_calls import read_call
from sandlot_server.agents.acp.usage import Cost, read_tokens
from sandlot_server.agents.contract import Answers, Json, Output, Prompt, Setup, Translator
from sandlot_server.agents.json_rpc import JsonRpcPeer

_REQUEST_CANCELLED = -32800
_STOP_REASONS = {"refusal": pb.Turn.REFUSED, "cancelled": pb.Turn.CANCELLED, "end_turn": pb.Turn.COMPLETED}
_LIMITS = {
    "max_tokens": "The model reached its limit of tokens.",
    "max_turn_requests": "The agent reached its limit of model calls for one turn.",
}
# An editor's furniture, and echoes of what is in the log already.
_IGNORED = {
    "available_commands_update",
    "session_info_update",
    "user_message_chunk",
    "session_message",
    "session_message_chunk",
}


class AcpTranslator(Translator):
    def __init__(self, setup: Setup, out: Output) -> None:
        session_id, cost = _read_token(setup.resume_token)
        self.setup, self.out = setup, out
        self.rpc = JsonRpcPeer(out.send)
        self.handshake = Handshake(self.rpc, out, setup.session, session_id)
        self.handshake.mode = setup.config.mode or None
        if takes_model_by_variable(setup.config):
            self.handshake.wanted = pb.Session()
            self.handshake.wanted.CopyFrom(setup.session)
            self.handshake.wanted.ClearField("model")
        self.items = Items(out, self.read_call)
        self.requests = Requests(self.rpc, out)
        # By method. Each takes the request's id and its params; a notification's id is None.
        self.handlers: dict[str, Callable[[Any, Json], None]] = {
            "session/request_permission": self._permission,
            "elicitation/create": self._elicitation,
        }
        self._subagents: dict[str, Items] = {}  # by session; one that is idle has no `parent`
        self._cost = Cost(cost)
        self._replaying = bool(session_id)  # some agents answer session/load before they end its history
        self._in_turn = False

    def start(self) -> None:
        self.handshake.start()

    def receive(self, message: Json) -> None:
        items = self.items
        try:  # Nearly every message is one more chunk of the text that is open.
            params = message["params"]
            update = params["update"]
            piece = update["content"]["text"]
            continues = (
                update["sessionUpdate"] == items.text_kind
                and params["sessionId"] == self.handshake.session_id
                and update.get("messageId") == items.message_id
            )
        except (KeyError, TypeError):
            continues = False
        if continues and type(piece) is str and items.text_key and "id" not in message:
            self.out.append(items.text_key, piece)
        else:
            self.route(message)

    def prompt(self, prompt: Prompt) -> None:
        if prompt.images and not table(self.handshake.capabilities.get("promptCapabilities")).get("image"):
            message = "The agent takes no images. Send the prompt without them."
            self.out.finish(pb.Turn.FAILED, pb.TurnError(kind=pb.TurnError.AGENT_ERROR, message=message))
            return
        self._replaying, self._in_turn = False, True
        self.items.end_text()
        self._remember()  # not sooner: agents do not keep a session that has had no prompt
        # A zero-width space survives trimming, and so keeps the text from being taken for a command.
        guard = "\u200b" if prompt.text.lstrip().startswith(("/", "$")) else ""
        blocks: list[Json] = [
            {"type": "image", "mimeType": image.media_type, "data": image.base64} for image in prompt.images
        ]
        blocks.append({"type": "text", "text": guard + prompt.text})
        params = {"sessionId": self.handshake.session_id, "prompt": blocks}

        def send() -> None:
            if self.requests.cancelling:
                self.finish(pb.Turn.CANCELLED)
            else:
                self.rpc.request("session/prompt", params, self.prompt_answered, self.prompt_failed)

        if self.handshake.has_left_its_mode:  # an agent can change it by itself
            self.handshake.select_mode(send)
        else:
            send()

    def interrupt(self) -> None:
        self.rpc.notify("session/cancel", {"sessionId": self.handshake.session_id})
        self.requests.cancel()
        self.requests.cancelling = self._in_turn

    def resolve(self, key: str, allowed: bool, message: str) -> None:
        self.requests.respond(key, allowed, message)

    def answer(self, key: str, answers: Answers) -> None:
        self.requests.respond(key, answers)

    def list_models(self) -> None:
        self.out.offer_models(self.handshake.settings.models())

    # What a preset may override.

    def read_call(self, fields: Json) -> pb.ToolCall:
        return read_call(fields, self.setup.session.cwd)

    def update(self, items: Items, update: Json) -> None:
        kind = text(update.get("sessionUpdate"))
        if self.handshake.banner and table(update.get("content")).get("text") == self.handshake.banner:
            self.handshake.banner = ""
        elif kind in (MESSAGE, THOUGHT):
            items.chunk(kind, update)
        elif kind in ("tool_call", "tool_call_update"):
            items.tool_call(update)
        elif kind == "plan":
            items.plan(update.get("entries"))
        elif kind == "subagent_update":
            self._subagent(items, update)
        elif kind == "notice":
            message = ": ".join(filter(None, [text(update.get("title")), text(update.get("description"))]))
            self.out.notice(
                pb.Notice.INFO if update.get("severity") == "info" else pb.Notice.WARNING, message
            )
        elif kind not in _IGNORED:
            self.out.unmapped("an unknown kind of update")

    def settle_usage(self, result: Json) -> None:
        usage = self._cost.add_to(read_tokens(table(result.get("usage"))))
        if usage.ListFields():
            self.out.settle_usage(usage, self.model())

    def prompt_answered(self, result: Json) -> None:
        self.settle_usage(result)
        reason = text(result.get("stopReason"), "end_turn")
        if reason in _STOP_REASONS:
            self.finish(_STOP_REASONS[reason])
        elif reason in _LIMITS:
            self.finish(pb.Turn.LIMIT_REACHED, pb.TurnError(kind=pb.TurnError.LIMIT, message=_LIMITS[reason]))
        else:
            message = f"The agent stopped for a reason that ACP does not have: {reason}"
            self.finish(pb.Turn.FAILED, pb.TurnError(kind=pb.TurnError.AGENT_ERROR, message=message))

    def prompt_failed(self, error: Json) -> None:
        self.settle_usage({})
        if error.get("code") == _REQUEST_CANCELLED:
            self.finish(pb.Turn.CANCELLED)
        else:
            self.finish(pb.Turn.FAILED, failure(error, pb.TurnError.AGENT_ERROR))

    def finish(self, reason: pb.Turn.StopReason.ValueType, error: pb.TurnError | None = None) -> None:
        detached: list[str] = []
        if reason == pb.Turn.COMPLETED and not self.requests.cancelling:
            self.items.close()
            for items in self._subagents.values():
                detached += [items.parent, *items.open_keys()] if items.parent else []
        else:
            self.items.abandon()
            self._subagents.clear()
        self.requests.cancel(spared_items=detached)
        self._in_turn = self.requests.cancelling = False
        self.out.finish(reason, error, detached)

    def route(self, message: Json) -> None:
        method, request_id = message.get("method"), message.get("id")
        params = table(message.get("params"))
        if not isinstance(method, str):
            if not self.rpc.deliver(message):
                self.out.unmapped("a message that answers no open request")
        elif method in self.handlers and request_id is not None:
            self.handlers[method](request_id, params)
        elif request_id is not None:
            self.rpc.refuse(request_id, method)
            self.out.unmapped("a request that is not supported, which was refused")
        else:
            self.notified(method, params)

    def notified(self, method: str, params: Json) -> None:
        if method == "session/update":
            self._session_update(params)
        elif method == "$/cancel_request":
            self.requests.withdraw(params.get("requestId"))
        else:
            self.out.unmapped("an unknown notification")

    def _session_update(self, params: Json) -> None:
        update, items = table(params.get("update")), self._items_of(params)
        kind = update.get("sessionUpdate")
        if kind == "config_option_update" and items is self.items:
            self.handshake.settings.read(update)
        elif kind == "current_mode_update":
            if items is self.items and (selector := self.handshake.settings.mode):
                selector.current = text(update.get("currentModeId"), update.get("modeId"))
        elif kind == "usage_update" and items is self.items:
            self.usage_update(update)
        elif self._replaying or (items and kind in ("config_option_update", "usage_update")):
            return
        elif items:
            self.update(items, update)
        else:
            self.out.unmapped("an update for an unknown session")

    def usage_update(self, update: Json) -> None:
        if (added := self._cost.advance(update)) is None:
            return
        if self._in_turn:
            self.out.add_usage(added, self.model())
        else:
            priced = self._cost.add_to(added)
            if self._replaying or not priced.cost_usd:
                return
            self.out.settle_usage(priced, self.model())
        self._remember()

    def _subagent(self, parent: Items, update: Json) -> None:
        """A sub-agent is a session of its own. Each spell of its work is one tool call."""
        child = self._subagents.setdefault(text(update.get("sessionId")), Items(self.out, self.read_call))
        state = table(update.get("state"))
        if state.get("state") == "idle":
            if child.parent:
                child.close()
                self.out.complete_item(child.parent)
                child.parent = ""
        elif not child.parent:
            parent.end_text()
            child.parent = new_key()
            title = text(update.get("title"), update.get("description"))
            call = pb.ToolCall(name="subagent", title=title, category=pb.ToolCall.SUBAGENT)
            self.out.put_item(child.parent, pb.Item(tool_call=call), parent.parent)

    def _permission(self, request_id: Any, params: Json) -> None:
        items = self._items_of(params) or self.items
        item_key, call = items.awaiting_permission(table(params.get("toolCall")))
        self.requests.permission(request_id, params.get("options"), item_key, call)

    def _elicitation(self, request_id: Any, params: Json) -> None:
        items = self._items_of(params) or self.items
        items.end_text()
        self.requests.elicitation(request_id, params, items.key_of(params.get("toolCallId")) or items.parent)

    def _items_of(self, params: Json) -> Items | None:
        session_id = text(params.get("sessionId"))
        if not session_id or self.handshake.session_id in ("", session_id):
            return self.items
        child = self._subagents.get(session_id)
        return child if child and child.parent else None

    def model(self) -> str:
        selector = self.handshake.settings.model
        if takes_model_by_variable(self.setup.config) and self.setup.session.model:
            return self.setup.session.model
        return selector.current if selector else self.setup.session.model

    def _remember(self) -> None:
        if self.handshake.resume_method:
            self.out.remember(json.dumps([self.handshake.session_id, self._cost.total]))


def _read_token(token: str) -> tuple[str, float]:
    """The session's id and its cost so far. An imported token may be anything."""
    try:
        session_id, cost = json.loads(token)
        return str(session_id), float(cost)
    except (ValueError, TypeError):
        return token, 0
