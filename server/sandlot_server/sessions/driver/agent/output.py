"""The core's side of `agents.contract.Output`. Items go straight to the log, and the rest to the machine."""

import json
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, Protocol, cast

import anyio
import msgspec

from sandlot import v1 as pb
from sandlot_server.agents.contract import Correcting, Json, Translator
from sandlot_server.policy.decision import must_be_audited
from sandlot_server.policy.own_tools import is_own_tool
from sandlot_server.sessions.driver.agent.model_calls import ModelCalls
from sandlot_server.sessions.driver.live_session import LiveSession
from sandlot_server.sessions.log.ids import new_id
from sandlot_server.sessions.log.items import OpenItem
from sandlot_server.sessions.machine import inputs
from sandlot_server.sessions.machine.requests import ALLOWING, ID_PREFIXES
from sandlot_server.sessions.machine.state import Outcome


class Process(Protocol):
    def send(self, message: Json) -> None: ...

    def tell(self, action: Callable[[Translator], None]) -> None: ...

    def fail(self, error: pb.TurnError, *, cannot_resume: bool = False) -> None: ...


def permission_request(call: pb.ToolCall) -> pb.PermissionRequest:
    return pb.PermissionRequest(title=call.title or call.command.line or call.name, tool_call=call)


class AgentOutput:
    def __init__(self, live: LiveSession, process: Process) -> None:
        self.is_ready = False
        self.has_finished_a_prompt = False
        self.models: Sequence[pb.Model] | None = None
        self.models_listed = anyio.Event()
        self.message: Json | None = None  # the one being translated
        self.calls = ModelCalls(live)
        self.allowed_edits: list[pb.ToolCall] = []  # of which the agent is about to be told
        self._live = live
        self._items = live.items
        self._process = process
        self._requests: dict[str, tuple[str, OpenItem | None]] = {}  # by id: the adapter's key, and the item

    def close(self) -> None:
        """Its process has ended. Requests that outlive it are answered to another."""
        self.models_listed.set()
        for request_id in self._requests:
            self._live.waiters.pop(request_id, None)

    def send(self, message: Json) -> None:
        self._process.send(message)

    def ready(self) -> None:
        self.is_ready = True
        self._live.submit(inputs.AgentReady())

    def remember(self, resume_token: str) -> None:
        if isinstance(resume_token, str) and resume_token != self._live.state.note.conversation.resume_token:
            self._live.submit(inputs.Remember(resume_token))

    def forget(self, reason: str) -> None:
        self._process.fail(pb.TurnError(kind=pb.TurnError.START_FAILED, message=reason), cannot_resume=True)

    def fail(self, error: pb.TurnError) -> None:
        self._process.fail(error)

    def put_item(self, key: str, item: pb.Item, parent: str = "") -> None:
        self._items.put(key, item, parent)

    def append(self, key: str, text: str) -> None:
        self._items.append(key, text)

    def complete_item(self, key: str, item: pb.Item | None = None, parent: str = "") -> None:
        live, entry, is_late = self._live, self._items.get(key), self._items.is_spent(key)
        for request_id in [id_ for id_, (_, its) in self._requests.items() if entry and its is entry]:
            live.submit(inputs.Withdrawn(request_id, wants_reply=True))
        if item and live.state.turn and live.state.turn.stop and _was_cut_short(item):
            item = pb.Item(tool_call=item.tool_call, status=pb.Item.CANCELLED)
        if item and entry and entry.correction:
            item = _corrected(item, *entry.correction)
        if closed := self._items.complete(key, item, parent):
            live.submit(inputs.ToolEnded(closed.id))
        ended = item if item and item.HasField("tool_call") else entry and entry.item
        if (
            ended
            and not (is_late or (entry and entry.asked))
            and must_be_audited(live.state.session, live.adapter, ended)
        ):
            live.submit(inputs.RanUnasked(pb.ToolCall.FromString(ended.tool_call.SerializeToString())))

    def ask_permission(self, key: str, item_key: str, call: pb.ToolCall) -> None:
        if self._items.is_spent(item_key):  # the agent must get an answer all the same
            item_key = f"{item_key}/{key}"
        if item := self._items.get(item_key) or self._items.put(item_key, pb.Item(tool_call=call)):
            item.asked = True
            self._ask(key, item, permission_request(call), partial(self._resolve, key, item))
        else:
            self._process.tell(lambda translator: translator.resolve(key, False, "The turn is over."))

    def propose_plan(self, key: str, item_key: str, plan: str) -> None:
        item, request = (
            self._items.get(item_key),
            pb.PermissionRequest(title="Carry out this plan?", plan=plan),
        )
        request.item_id = item.item.id if item else ""
        self._ask(key, None, request, partial(self._resolve, key, None))

    def ask_question(self, key: str, item_key: str, parts: Sequence[pb.Question.Part]) -> None:
        def reply(question: pb.Question) -> None:
            self._process.tell(lambda translator: translator.answer(key, list(question.answers) or None))

        self._ask(key, self._items.get(item_key), pb.Question(parts=parts), reply)

    def withdraw(self, key: str) -> None:
        for request_id in [id_ for id_, (its, _) in self._requests.items() if its == key]:
            self._live.submit(inputs.Withdrawn(request_id))

    def add_usage(self, usage: pb.Usage, model: str) -> None:
        self.calls.report(usage, model, is_total=False)

    def settle_usage(self, usage: pb.Usage, model: str) -> None:
        self.calls.report(usage, model, is_total=True)

    def offer_models(self, models: Sequence[pb.Model]) -> None:
        self.models = list(models)
        self.models_listed.set()

    def notice(self, kind: pb.Notice.Kind.ValueType, message: str) -> None:
        self._live.notice(kind, message)

    def unmapped(self, reason: str) -> None:
        text = msgspec.json.encode(self.message).decode() if self.message is not None else ""
        self._live.log.emit(self._live.state.turn_id, unmapped=pb.Unmapped(reason=reason, text=text))

    def finish(
        self,
        stop_reason: pb.Turn.StopReason.ValueType,
        error: pb.TurnError | None = None,
        detached: Collection[str] = (),
    ) -> None:
        self.has_finished_a_prompt = True
        self._live.submit(
            inputs.Finished(Outcome(stop_reason, error), self._items.with_descendants(detached))
        )

    def _ask(self, key: str, item: OpenItem | None, resource: Any, reply: Callable[[Any], None]) -> None:
        def replied(closed: Any) -> None:
            del self._requests[resource.id]
            if closed is not None:
                reply(closed)

        resource.id, resource.turn_id = new_id(ID_PREFIXES[type(resource)]), self._items.turn_id
        if item:
            resource.turn_id, resource.item_id = item.turn_id, item.item.id
        self._requests[resource.id], self._live.waiters[resource.id] = (key, item), replied
        self._live.submit(inputs.Asked(resource, item.origin if item else ""))

    def _resolve(self, key: str, item: OpenItem | None, request: pb.PermissionRequest) -> None:
        allowed, call = request.decision in ALLOWING, request.tool_call
        if corrected := request.updated_input_json:
            self._process.tell(
                lambda translator: cast(Correcting, translator).correct(key, json.loads(corrected))
            )
            return
        if item and request.decision:
            item.denied = not allowed
            if allowed and request.decider == request.CALLER and is_own_tool(self._live.state.session, call):
                item.approved = call
        if allowed and call.category == pb.ToolCall.EDIT:
            self.allowed_edits.append(call)
        message = request.message or ("" if allowed else "The user did not allow this.")
        self._process.tell(lambda translator: translator.resolve(key, allowed, message))


def _corrected(item: pb.Item, stated: list[pb.FileChange], shown: list[pb.FileChange]) -> pb.Item:
    """An agent that was wrong about a file in its request may say the same again at the end."""
    if list(item.tool_call.file_changes) != stated:
        return item
    corrected = pb.Item(tool_call=item.tool_call, status=item.status)
    del corrected.tool_call.file_changes[:]
    corrected.tool_call.file_changes.extend(shown)
    return corrected


def _was_cut_short(item: pb.Item) -> bool:
    """Agents pass off a command that their own interrupt killed as a failure, or as a success."""
    command = item.tool_call.command
    return item.tool_call.HasField("command") and (
        item.status == item.FAILED or not command.HasField("exit_code")
    )
