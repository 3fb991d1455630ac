"""Permission requests, questions and tool requests. Each closes exactly once; only a decision allows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import anyio

from sandlot import v1 as pb
from sandlot_server.errors import InvalidArgument
from sandlot_server.sessions.ids import new_id
from sandlot_server.sessions.permissions import policy
from sandlot_server.sessions.state import CANCELLED, SessionState
from sandlot_server.sessions.tools.declaration import is_own_tool
from sandlot_server.sessions.writing.items import OpenItem
from sandlot_server.store.contract import Kind

Request = pb.PermissionRequest
Resource = Request | pb.Question | pb.ToolRequest
ALLOWING = (Request.ALLOW_ONCE, Request.ALLOW_FOR_SESSION)
_ANSWER_FIELDS = {
    "decision",
    "decider",
    "decided_by",
    "message",
    "answers",
    "answered_by",
    "output",
    "is_error",
}


class Sort(NamedTuple):
    kind: Kind
    id_prefix: str
    opened: str  # the payloads of its two events
    closed: str


SORTS = {
    Request: Sort(Kind.PERMISSION_REQUEST, "perm", "permission_requested", "permission_resolved"),
    pb.Question: Sort(Kind.QUESTION, "question", "question_asked", "question_resolved"),
    pb.ToolRequest: Sort(Kind.TOOL_REQUEST, "call", "tool_requested", "tool_resolved"),
}


@dataclass
class Pending:
    resource: Resource
    key: str  # the adapter's
    item: OpenItem | None
    reply: Callable[[Any], None]  # gets the resource once it is closed
    expires: float = math.inf


class Requests:
    def __init__(self, state: SessionState, on_change: Callable[[], None]) -> None:
        self.pending: dict[str, Pending] = {}
        self._state = state
        self._on_change = on_change

    def ask_permission(
        self, key: str, item: OpenItem, call: pb.ToolCall, reply: Callable[[Request], None]
    ) -> None:
        title = call.title or call.command.line or call.name
        request = Request(title=title, tool_call=call, turn_id=item.turn_id, item_id=item.item.id)
        if not self._is_stopping(item.turn_id):
            request.MergeFrom(self._decide(call))
        self._open(Pending(request, key, item, reply))

    def propose_plan(self, key: str, item_id: str, plan: str, reply: Callable[[Request], None]) -> None:
        request = Request(
            title="Carry out this plan?", plan=plan, turn_id=self._state.turn_id, item_id=item_id
        )
        self._open(Pending(request, key, None, reply))

    def ask_question(
        self,
        key: str,
        item: OpenItem | None,
        parts: Sequence[pb.Question.Part],
        reply: Callable[[pb.Question], None],
    ) -> None:
        turn_id, item_id = (item.turn_id, item.item.id) if item else (self._state.items.turn_id, "")
        self._open(Pending(pb.Question(parts=parts, turn_id=turn_id, item_id=item_id), key, item, reply))

    def call_tool(
        self, key: str, tool: pb.Tool, input_json: str, reply: Callable[[pb.ToolRequest], None]
    ) -> None:
        request = pb.ToolRequest(name=tool.name, input_json=input_json, turn_id=self._state.items.turn_id)
        self._open(Pending(request, key, None, reply), tool.timeout.ToNanoseconds())

    def resolve(
        self, request_id: str, decision: Request.Decision.ValueType, message: str, caller: str
    ) -> None:
        pending = self.pending.get(request_id)
        if pending is None or not isinstance(request := pending.resource, Request):
            return
        answer = Request(decision=decision, decider=Request.CALLER, decided_by=caller, message=message)
        self._close(pending, answer, Request.RESOLVED)
        self._take_effect(request)
        self._on_change()

    def relay(self, copy: Resource, reply: Callable[[Any], None]) -> None:
        """Opens a copy of a child session's request. It gets an id of its own."""
        timeout = max(0, copy.expire_time.ToNanoseconds() - copy.create_time.ToNanoseconds())
        copy.turn_id = self._state.turn_id
        if isinstance(copy, Request):
            copy.MergeFrom(self._reconsidered(copy))
        self._open(Pending(copy, f"child/{copy.id}", None, reply), timeout)

    def close_like(self, request_id: str, other: Resource, *, with_effects: bool = False) -> None:
        """Closes a request as its twin in a parent or a child was closed."""
        if pending := self.pending.get(request_id):
            answer = {
                field.name: value for field, value in other.ListFields() if field.name in _ANSWER_FIELDS
            }
            self._close(pending, type(other)(**answer), other.state)
            if with_effects and isinstance(pending.resource, Request):
                self._take_effect(pending.resource)
            self._on_change()

    def answer(self, question_id: str, answers: Sequence[pb.Question.Answer], caller: str) -> None:
        """No answers decline."""
        pending = self.pending.get(question_id)
        if pending is None or not isinstance(pending.resource, pb.Question):
            return
        if answers:
            _check_answers(pending.resource.parts, answers)
        state = pb.Question.ANSWERED if answers else pb.Question.DECLINED
        self._close(pending, pb.Question(answers=answers, answered_by=caller), state)
        self._on_change()

    def answer_tool(self, request_id: str, output: str, is_error: bool, caller: str) -> None:
        pending = self.pending.get(request_id)
        if pending and isinstance(pending.resource, pb.ToolRequest):
            answer = pb.ToolRequest(output=output, is_error=is_error, answered_by=caller)
            self._close(pending, answer, pb.ToolRequest.ANSWERED)
            self._on_change()

    def forbids(self, call: pb.ToolCall) -> bool:
        return self._decide(call).decision == Request.DENY

    def reconsider(self) -> None:
        """Applies a new grant or policy to the requests that wait."""
        for pending in list(self.pending.values()):
            request = pending.resource
            if isinstance(request, Request) and (verdict := self._reconsidered(request)).decision:
                self._close(pending, verdict, Request.RESOLVED)
        self._on_change()

    def cancel(self, which: Callable[[Pending], bool], *, reply: bool) -> None:
        """With `reply`, the agent is told no."""
        if chosen := [pending for pending in self.pending.values() if which(pending)]:
            for pending in chosen:
                if not reply:
                    pending.reply = lambda _: None
                self._close(pending, None, type(pending.resource).CANCELLED)
            self._on_change()

    async def expire_forever(self) -> None:
        while True:
            for pending in [each for each in self.pending.values() if each.expires <= anyio.current_time()]:
                denial = Request(
                    decision=Request.DENY, decider=Request.TIMEOUT, message="Nobody answered in time."
                )
                resource = pending.resource
                self._close(
                    pending, denial if isinstance(resource, Request) else None, type(resource).EXPIRED
                )
                self._on_change()
            await self._state.changed.wait(
                min((each.expires for each in self.pending.values()), default=math.inf)
            )

    def _take_effect(self, request: Request) -> None:
        if request.HasField("plan") and request.decision in ALLOWING:
            if not request.child_session_id:
                self._state.session.mode = pb.Session.DEFAULT
                self._state.publish()
        elif request.decision == Request.ALLOW_FOR_SESSION:
            self._state.note.grants |= self._grants_for(request.tool_call)
            self._state.save_note()
            self.reconsider()
        elif request.decision == Request.DENY_AND_CANCEL and request.turn_id == self._state.turn_id:
            self._state.stop_turn(CANCELLED)

    def _reconsidered(self, request: Request) -> Request:
        if not request.HasField("tool_call"):
            return Request()
        # A child applies this session's policy itself, together with its own.
        return (self._granted if request.child_session_id else self._decide)(request.tool_call)

    def _decide(self, call: pb.ToolCall) -> Request:
        """The fields of a decision; none if a person must make it."""
        session = self._state.session
        policies = {"": session.permission_policy}
        policies |= {f"inherited_policies[{at}].": each for at, each in enumerate(session.inherited_policies)}
        verdicts = {owner: policy.decide(each, call, session.cwd) for owner, each in policies.items()}
        if is_own_tool(session, call):
            verdicts = {owner: each for owner, each in verdicts.items() if each.rule is not None}
            if not verdicts:
                return Request(decision=Request.ALLOW_ONCE, decider=Request.OWN_TOOL)
        owner, verdict = max(verdicts.items(), key=lambda pair: policy.STRICTNESS[pair[1].action])
        decider = Request.DEFAULT_ACTION if verdict.rule is None else Request.RULE
        rule = "" if verdict.rule is None else f"{owner}rules[{verdict.rule}]"
        if verdict.action == pb.PermissionPolicy.DENY:
            message = "The session's permission policy does not allow this."
            return Request(decision=Request.DENY, decider=decider, decided_by=rule, message=message)
        if session.mode == pb.Session.PLAN:
            if call.category == pb.ToolCall.EDIT:
                message = "Nothing may be edited in plan mode. Propose a plan instead."
                return Request(decision=Request.DENY, decider=Request.PLAN_MODE, message=message)
            if call.category == pb.ToolCall.COMMAND and not rule:
                return Request()  # a command can edit too, so it takes a rule or a person
        if verdict.action == pb.PermissionPolicy.ALLOW:
            return Request(decision=Request.ALLOW_ONCE, decider=decider, decided_by=rule)
        return self._granted(call)

    def _granted(self, call: pb.ToolCall) -> Request:
        if self._state.note.grants and self._grants_for(call) <= self._state.note.grants:
            return Request(decision=Request.ALLOW_ONCE, decider=Request.GRANT)
        return Request()

    def _grants_for(self, call: pb.ToolCall) -> frozenset[str]:
        return policy.grant_keys(call, self._state.session.cwd)

    def _is_stopping(self, turn_id: str) -> bool:
        running = self._state.running
        return bool(running and running.stop and running.turn.id == turn_id)

    def _open(self, pending: Pending, timeout: int = 0) -> None:
        resource, sort = pending.resource, SORTS[type(pending.resource)]
        resource.create_time.GetCurrentTime()
        timeout = timeout or self._state.session.permission_policy.timeout.ToNanoseconds()
        decided = isinstance(resource, Request) and bool(resource.decision)
        if timeout and not decided:
            resource.expire_time.FromNanoseconds(resource.create_time.ToNanoseconds() + timeout)
            pending.expires = anyio.current_time() + timeout / 1e9
        state: Any = Request.RESOLVED if decided else type(resource).PENDING
        resource.id, resource.state = new_id(sort.id_prefix), state
        self._state.log.emit(resource.turn_id, **{sort.opened: resource})
        self.pending[resource.id] = pending
        if decided or self._is_stopping(resource.turn_id):
            self._close(pending, None, Request.RESOLVED if decided else type(resource).CANCELLED)
        else:
            self._on_change()

    def _close(self, pending: Pending, answer: Any, state: Any) -> None:
        resource = pending.resource
        if self.pending.pop(resource.id, None) is None:  # the agent withdrew it on hearing of another
            return
        if answer is not None:
            resource.MergeFrom(answer)
        resource.state = state
        self._state.log.emit(resource.turn_id, **{SORTS[type(resource)].closed: resource})
        if isinstance(resource, Request) and pending.item and resource.decision:
            pending.item.denied = resource.decision not in ALLOWING
        pending.reply(resource)


def _check_answers(parts: Sequence[pb.Question.Part], answers: Sequence[pb.Question.Answer]) -> None:
    if len(answers) != len(parts):
        raise InvalidArgument(
            "BAD_ANSWER", f"The question has {len(parts)} part(s). Give one answer for each."
        )
    for number, (part, answer) in enumerate(zip(parts, answers, strict=True)):
        labels = [choice.label for choice in part.choices]
        given = len(answer.choices) + bool(answer.text.strip())
        if unknown := [label for label in answer.choices if label not in labels]:
            mistake = f"{unknown[0]!r} is not on offer. The choices are: {', '.join(labels) or 'none'}."
        elif answer.text and not part.free_text:
            mistake = "this part takes no free text. Pick from its choices."
        elif given == 0:
            mistake = "it is empty. Give a choice or text, or decline the question."
        elif given > 1 and not part.multiple:
            mistake = "this part takes only one choice or text."
        else:
            continue
        raise InvalidArgument("BAD_ANSWER", f"answers[{number}]: {mistake}")
