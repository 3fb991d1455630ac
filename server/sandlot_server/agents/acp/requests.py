"""The agent's requests that wait for a person. Each gets exactly one response."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from sandlot import v1 as pb
from sandlot_server.agents.acp.fields import tables, text
from sandlot_server.agents.acp.forms import Form
from sandlot_server.agents.acp.items import new_key
from sandlot_server.agents.contract import Answers, Json, Output
from sandlot_server.agents.json_rpc import JsonRpcPeer

CANCELLED: Json = {"outcome": {"outcome": "cancelled"}}


@dataclass(frozen=True)
class _Open:
    request_id: Any
    item_key: str
    respond: Callable[..., Json]  # takes the arguments of `Translator.resolve` or `Translator.answer`
    cancelled: Json


class Requests:
    def __init__(self, rpc: JsonRpcPeer, out: Output) -> None:
        self._rpc, self._out = rpc, out
        self._open: dict[str, _Open] = {}
        self.cancelling = False

    def hold(
        self, request_id: Any, item_key: str, respond: Callable[..., Json], cancelled: Json = CANCELLED
    ) -> str:
        """The key to ask under; empty if the request crossed a cancel, and has been answered."""
        if self.cancelling:
            self._rpc.respond(request_id, cancelled)
            return ""
        key = new_key()
        self._open[key] = _Open(request_id, item_key, respond, cancelled)
        return key

    def permission(self, request_id: Any, options: Any, item_key: str, call: pb.ToolCall) -> None:
        def respond(allowed: bool, message: str) -> Json:
            choice = _option(options, "allow_once") if allowed else None
            if allowed and choice is None:
                warning = f"The agent offered no way to allow just this call, so it did not run: {call.title}"
                self._out.notice(pb.Notice.WARNING, warning)
            choice = choice or _option(options, "reject_once")
            result = (
                {"outcome": {"outcome": "selected", "optionId": choice.get("optionId")}} if choice else {}
            )
            # The protocol has no field for a reason.
            return CANCELLED | result | ({"_meta": {"message": message}} if message else {})

        if key := self.hold(request_id, item_key, respond):
            self._out.ask_permission(key, item_key, call)

    def elicitation(self, request_id: Any, params: Json, item_key: str) -> None:
        if params.get("mode") not in (None, "form"):
            self._rpc.respond(request_id, {"action": "decline"})
            self._out.unmapped("an elicitation that is not a form, which was declined")
            return
        form = Form(params)

        def respond(answers: Answers) -> Json:
            if answers is not None:
                try:
                    return {"action": "accept", "content": form.content(answers)}
                except ValueError:
                    warning = "The agent asked for a number, and was told that there is no answer."
                    self._out.notice(pb.Notice.WARNING, warning)
            return {"action": "decline"}

        if key := self.hold(request_id, item_key, respond, {"action": "cancel"}):
            self._out.ask_question(key, item_key, form.parts())

    def respond(self, key: str, *decision: Any) -> None:
        if request := self._open.pop(key, None):
            self._rpc.respond(request.request_id, request.respond(*decision))

    def withdraw(self, request_id: Any) -> None:
        for key in [key for key, request in self._open.items() if request.request_id == request_id]:
            self._rpc.respond(request_id, self._open.pop(key).cancelled)
            self._out.withdraw(key)

    def cancel(self, spared_items: Collection[str] = ()) -> None:
        for key in [key for key, request in self._open.items() if request.item_key not in spared_items]:
            request = self._open.pop(key)
            self._rpc.respond(request.request_id, request.cancelled)


def _option(options: Any, kind: str) -> Json | None:
    """Never an "always" option, whatever kind it claims: the agent would stop asking."""
    for option in tables(options):
        if option.get("kind") == kind and "always" not in text(option.get("optionId")).lower():
            return option
    return None
