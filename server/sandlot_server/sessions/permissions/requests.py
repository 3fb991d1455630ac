"""Permission requests, questions and tool requests. Each closes exactly once; only a decision allows."""

import math
import posixpath
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import anyio

from sandlot import v1 as pb
from sandlot_server.agents.mapping import workspace_path
from sandlot_server.errors import InvalidArgument
from sandlot_server.policy.decision import Judgement, judge
from sandlot_server.policy.gathering import needs_facts
from sandlot_server.policy.policy import NO_FACTS, Facts
from sandlot_server.policy.uses import arguments_of, is_command, paths_of
from sandlot_server.sessions.log.ids import new_id
from sandlot_server.sessions.log.items import OpenItem
from sandlot_server.sessions.permissions.examiner import Examiner
from sandlot_server.sessions.state import CANCELLED, SessionState
from sandlot_server.settings.tools import is_own_tool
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


@dataclass(eq=False)
class Pending:
    resource: Resource
    key: str  # the adapter's
    item: OpenItem | None
    reply: Callable[[Any], None]  # gets the resource once it is closed
    expires: float = math.inf
    facts: Facts = NO_FACTS  # for a tool call
    grant_keys: frozenset[str] = frozenset()


class Requests:
    def __init__(self, state: SessionState, on_change: Callable[[], None]) -> None:
        self.pending: dict[str, Pending] = {}
        self.examiner = Examiner(state)
        # By item: the changes that the agent stated in its request, and those that were shown instead.
        self.corrections = WeakKeyDictionary[OpenItem, tuple[list[pb.FileChange], list[pb.FileChange]]]()
        self._unopened: list[Pending] = []  # their files are being examined, and they are in no event yet
        self._approved = WeakKeyDictionary[
            OpenItem, pb.ToolCall
        ]()  # calls of own tools that have yet to arrive
        self._state = state
        self._on_change = on_change

    @property
    def is_waiting(self) -> bool:
        return bool(self.pending or self._unopened)

    def ask_permission(
        self, key: str, item: OpenItem | None, call: pb.ToolCall, reply: Callable[[Request], None]
    ) -> None:
        request = Request(title=call.title or call.command.line or call.name, tool_call=call)
        request.turn_id, request.item_id = (
            (item.turn_id, item.item.id) if item else (self._state.items.turn_id, "")
        )
        pending = Pending(request, key, item, reply)
        if self._is_stopping(request.turn_id):
            self._open(pending)
        elif self._unopened or needs_facts(self._state.session, call):
            self._unopened.append(pending)
            self.examiner.add(partial(self._examine, pending, request))
        else:
            self._open_judged(pending, request)

    async def refusal_of_own_call(self, call: pb.ToolCall) -> str:
        """Why a call of one of the session's own tools must not run; empty if it may.

        The agent's commands can reach those tools too, so an approval counts once, for the call it showed.
        """
        answer = self._judge(call, await self.examiner.facts(call)).answer
        if not answer.decision:
            for item, shown in list(self._approved.items()):
                is_open = item.item.status in (pb.Item.IN_PROGRESS, pb.Item.DETACHED)
                same_input = not shown.input_json or arguments_of(shown) == arguments_of(call)
                if is_open and shown.name == call.name and same_input:
                    del self._approved[item]
                    return ""
            key, closed = new_id("mcp"), list[Request]()
            self.ask_permission(key, None, call, closed.append)
            try:
                await self._state.changed.until(lambda: all(each.key != key for each in self._all()))
            finally:
                self.cancel(lambda pending: pending.key == key, reply=False)
            await self._state.log.committed()
            answer = closed[0] if closed else Request(message="The call was cancelled.")
        return "" if answer.decision in ALLOWING else answer.message or "The user did not allow this."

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
        self._take_effect(request, pending.grant_keys)
        self._on_change()

    def relay(self, copy: Resource, grant_keys: frozenset[str], reply: Callable[[Any], None]) -> None:
        """Opens a copy of a child session's request. It gets an id of its own."""
        timeout = max(0, copy.expire_time.ToNanoseconds() - copy.create_time.ToNanoseconds())
        copy.turn_id = self._state.turn_id
        pending = Pending(copy, f"child/{copy.id}", None, reply, grant_keys=grant_keys)
        if isinstance(copy, Request):
            copy.MergeFrom(self._granted(pending))
        self._open(pending, timeout)

    def close_like(self, request_id: str, other: Resource, *, with_effects: bool = False) -> None:
        """Closes a request as its twin in a parent or a child was closed."""
        if pending := self.pending.get(request_id):
            answer = {
                field.name: value for field, value in other.ListFields() if field.name in _ANSWER_FIELDS
            }
            self._close(pending, type(other)(**answer), other.state)
            if with_effects and isinstance(pending.resource, Request):
                self._take_effect(pending.resource, pending.grant_keys)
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

    def reconsider(self) -> None:
        """Applies a new grant or policy to the requests that wait."""
        for pending in list(self.pending.values()):
            request = pending.resource
            if not isinstance(request, Request) or not request.HasField("tool_call"):
                continue
            if request.child_session_id:  # a child applies this session's policy itself, with its own
                self._close_if_decided(pending, self._granted(pending))
                continue
            answer = self._judge(request.tool_call, pending.facts).answer
            # Old facts are enough to deny, but not to allow.
            if answer.decision == Request.DENY or not needs_facts(self._state.session, request.tool_call):
                self._close_if_decided(pending, answer)
            else:
                self.examiner.add(partial(self._examine_again, pending, request))
        self._on_change()

    def cancel(self, which: Callable[[Pending], bool], *, reply: bool) -> None:
        """With `reply`, the agent is told no."""
        if chosen := [pending for pending in self._all() if which(pending)]:
            for pending in chosen:
                if not reply:
                    pending.reply = lambda _: None
                if pending in self._unopened:
                    self._open(pending)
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

    def _take_effect(self, request: Request, grant_keys: frozenset[str]) -> None:
        if request.HasField("plan") and request.decision in ALLOWING:
            if not request.child_session_id:
                self._state.session.mode = pb.Session.DEFAULT
                self._state.publish()
        elif request.decision == Request.ALLOW_FOR_SESSION:
            self._state.note.grants |= grant_keys
            self._state.save_note()
            self.reconsider()
        elif request.decision == Request.DENY_AND_CANCEL and request.turn_id == self._state.turn_id:
            self._state.stop_turn(CANCELLED)

    def _all(self) -> list[Pending]:
        return [*self.pending.values(), *self._unopened]

    async def _examine(self, pending: Pending, request: Request) -> None:
        call, cwd = request.tool_call, self._state.session.cwd
        stated = changes = list(call.file_changes)
        if pending in self._unopened and call.category == pb.ToolCall.EDIT:
            changes = await self.examiner.changes(call)
        if pending in self._unopened:
            pending.facts = await self.examiner.facts(call)
        if pending not in self._unopened:  # it was cancelled meanwhile
            return
        # The request of an edit that the policy denies must not show what the file holds.
        if changes != stated and self._judge(call, pending.facts).answer.decision != Request.DENY:
            if pending.item:
                self.corrections[pending.item] = stated, changes
            del call.file_changes[:]
            call.file_changes.extend(changes)
        for path in [] if is_command(call) else paths_of(call):
            real = pending.facts.names(posixpath.join(cwd, path))[-1].encode(errors="replace").decode()
            if (real := workspace_path(real, pending.facts.names(cwd)[-1])) != workspace_path(path, cwd):
                request.title += f" ({path} leads to {real})"
        self._open_judged(pending, request)

    async def _examine_again(self, pending: Pending, request: Request) -> None:
        if request.id in self.pending:
            pending.facts = await self.examiner.facts(request.tool_call)
            self._close_if_decided(pending, self._judge(request.tool_call, pending.facts).answer)
            self._on_change()

    def _open_judged(self, pending: Pending, request: Request) -> None:
        if pending.item:  # which may have been detached from its turn by now
            request.turn_id = pending.item.turn_id
        if not self._is_stopping(request.turn_id):
            judgement = self._judge(request.tool_call, pending.facts)
            pending.grant_keys = judgement.grant_keys
            request.MergeFrom(judgement.answer)
            request.title += f" ({judgement.warning})" if judgement.warning else ""
        self._open(pending)

    def _judge(self, call: pb.ToolCall, facts: Facts) -> Judgement:
        return judge(self._state.session, self._state.note.grants, call, facts)

    def _granted(self, pending: Pending) -> Request:
        if pending.grant_keys and pending.grant_keys <= self._state.note.grants:
            return Request(decision=Request.ALLOW_ONCE, decider=Request.GRANT)
        return Request()

    def _close_if_decided(self, pending: Pending, answer: Request) -> None:
        if answer.decision:
            self._close(pending, answer, Request.RESOLVED)

    def _is_stopping(self, turn_id: str) -> bool:
        running = self._state.running
        return bool(running and running.stop and running.turn.id == turn_id)

    def _open(self, pending: Pending, timeout: int = 0) -> None:
        resource, sort = pending.resource, SORTS[type(pending.resource)]
        if pending in self._unopened:
            self._unopened.remove(pending)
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
            by_person = resource.decider == Request.CALLER
            if by_person and not pending.item.denied and is_own_tool(self._state.session, resource.tool_call):
                self._approved[pending.item] = resource.tool_call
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
