"""Permission requests, questions and tool requests. Each closes exactly once; only a decision allows."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from sandlot import v1 as pb
from sandlot_server.errors import InvalidArgument
from sandlot_server.policy.own_tools import is_own_tool
from sandlot_server.sessions.machine import budget, effects, held, inputs, prompts
from sandlot_server.sessions.machine.state import CANCELLED, Held, Link, Request, Tool
from sandlot_server.sessions.machine.transition import Transition

Permission = pb.PermissionRequest
ALLOWING = (Permission.ALLOW_ONCE, Permission.ALLOW_FOR_SESSION)
ID_PREFIXES = {Permission: "perm", pb.Question: "question", pb.ToolRequest: "call"}
_PAYLOADS = {
    Permission: ("permission_requested", "permission_resolved"),
    pb.Question: ("question_asked", "question_resolved"),
    pb.ToolRequest: ("tool_requested", "tool_resolved"),
}
_ANSWER_FIELDS = {
    *("state", "decision", "decider", "decided_by", "message", "updated_input_json", "on_behalf_of"),
    *("answers", "answered_by", "output", "is_error"),
}


def asked(t: Transition, ask: inputs.Asked) -> None:
    resource = ask.resource
    request = Request(resource, waiter=resource.id, item_id=getattr(resource, "item_id", ""))
    _set_tool(t, request, Tool.NOT_RUN)
    if not _is_for_a_call(resource):
        if not _was_asked_before(t, request, Permission()):
            open_request(t, request, ask.timeout_ns)
    elif resource.item_id and (reason := budget.background_refusal(t.state, ask.origin)):
        t.emit(
            "", notice={"kind": "WARNING", "message": f"A tool call in the background is denied. {reason}"}
        )
        t.effects.append(effects.Reply(resource.id, Permission(decision=Permission.DENY, message=reason)))
    elif _is_stopping(t, resource):
        open_request(t, request)
    else:
        t.state.requests[resource.id] = request
        t.effects.append(effects.Judge(resource.id))


def judged(t: Transition, verdict: inputs.Judged) -> None:
    if (request := t.state.requests.get(verdict.request_id)) is None:  # it was closed meanwhile
        return
    resource = request.resource
    if request.logged:
        _close_if_decided(t, request, verdict.answer)
        return
    if verdict.changes is not None:
        del resource.tool_call.file_changes[:]
        resource.tool_call.file_changes.extend(verdict.changes)
    if not _is_stopping(t, resource):
        request.grant_keys = verdict.grant_keys
        if verdict.answer.decision != Permission.DENY and _was_asked_before(t, request, verdict.answer):
            return
        resource.title += verdict.remarks
        resource.MergeFrom(verdict.answer)
    open_request(t, request)


def answered(t: Transition, answer: inputs.Answer) -> None:
    request = t.state.requests.get(answer.request_id)
    if not (request and request.logged and type(request.resource) is type(answer.fields)):
        return
    resource = request.resource
    if isinstance(resource, pb.Question) and answer.fields.answers and not answer.from_parent:
        _check_answers(resource.parts, answer.fields.answers)
    if t.state.turn:
        t.state.turn.cuts = 0
    close(t, request, answer.fields)
    if not isinstance(resource, Permission):
        return
    if resource.HasField("plan") and resource.decision in ALLOWING:
        if not request.child_id:
            t.state.session.mode, t.settings_changed = pb.Session.DEFAULT, True
    elif resource.decision == Permission.ALLOW_FOR_SESSION:
        t.state.note.grants |= request.grant_keys
        t.save_note()
        reconsider(t)
    elif resource.decision == Permission.DENY_AND_CANCEL and resource.turn_id == t.state.turn_id:
        t.stop_turn(CANCELLED)


def reconsider(t: Transition) -> None:
    """Applies a new grant or policy to the requests that wait."""
    for request in list(t.state.requests.values()):
        if request.child_id:  # a child applies this session's policy itself, with its own
            _close_if_decided(t, request, granted(t, request))
        elif request.logged and _is_for_a_call(request.resource):
            t.effects.append(effects.Judge(request.resource.id))


def granted(t: Transition, request: Request) -> Permission:
    if request.grant_keys and request.grant_keys <= t.state.note.grants:
        return Permission(decision=Permission.ALLOW_ONCE, decider=Permission.GRANT)
    return Permission()


def cancel(t: Transition, which: Callable[[Request], bool], *, reply: bool) -> None:
    """With `reply`, the agent is told no."""
    for request in list(filter(which, t.state.requests.values())):
        if not request.logged:
            _log(t, request, 0)
        close(t, request, type(request.resource)(state="CANCELLED"), reply=reply)


def detach(t: Transition, turn_id: str) -> None:
    """The agent is about to be stopped, and its turn's requests outlive it."""
    for request in [each for each in t.state.requests.values() if each.resource.turn_id == turn_id]:
        request.waiter = ""
        if not request.logged:
            del t.state.requests[request.resource.id]


def expire(t: Transition) -> None:
    for request in [each for each in t.state.requests.values() if each.deadline <= t.now.monotonic]:
        answer = type(request.resource)(state="EXPIRED")
        if isinstance(answer, Permission):
            answer.decision, answer.decider = Permission.DENY, Permission.TIMEOUT
            answer.message = "Nobody answered in time."
        close(t, request, answer)


def open_request(t: Transition, request: Request, timeout_ns: int = 0) -> None:
    resource = request.resource
    _log(t, request, timeout_ns)
    if resource.state != resource.PENDING:
        close(t, request, type(resource)())
    elif _is_stopping(t, resource):
        close(t, request, type(resource)(state="CANCELLED"))
    else:
        if t.state.turn and sum(each.logged for each in t.state.requests.values()) == 1:
            t.state.turn.park_time = t.now.monotonic + t.limits.park_seconds
        t.tell_parent(inputs.ChildRequest(t.state.session.id, copy.copy(resource), request.grant_keys))


def close(t: Transition, request: Request, answer: Any, *, reply: bool = True) -> None:
    """Of `answer`, only the fields that belong to an answer count."""
    state, resource = t.state, request.resource
    del state.requests[resource.id]
    resource.MergeFrom(_answer_in(answer))
    t.emit(resource.turn_id, **{_PAYLOADS[type(resource)][1]: resource})
    t.tell_parent(inputs.ChildRequest(state.session.id, copy.copy(resource), request.grant_keys))
    if state.agent:  # waiting for a person is neither a stall nor idleness
        state.agent.heard = t.now.monotonic
    if request.from_agent and reply:
        _tell_agent(t, request, resource)
    elif request.from_agent:
        t.effects.append(effects.Reply(request.waiter, None))
    elif request.child_id:
        # A copy is cancelled when this turn is ending, and the child's with it.
        if reply and resource.state != resource.CANCELLED and state.turn:
            task, answer = (
                next(it for it in state.turn.tasks if it.child_id == request.child_id),
                _answer_in(resource),
            )
            task.answers[request.child_request_id] = answer.SerializeToString()
            task.link = Link.NEEDED if task.link is Link.ASLEEP else task.link
            t.effects.append(
                effects.ToChild(task.child_id, inputs.Answer(request.child_request_id, answer, True))
            )
    elif state.turn and resource.decision in ALLOWING:
        state.turn.plan_verdict = prompts.PLAN_APPROVED
    elif state.turn and resource.message and resource.decider == Permission.CALLER:
        state.turn.plan_verdict = prompts.plan_feedback(resource.message)


def _tell_agent(t: Transition, request: Request, resource: Any) -> None:
    """If it is not there to hear, or must start no more tools, the answer is held until it asks again."""
    state, process = t.state, t.state.agent
    is_cancelled, is_permission = resource.state == resource.CANCELLED, isinstance(resource, Permission)
    is_heard = is_cancelled or bool(request.waiter and not (process and process.draining))
    correction = resource.updated_input_json if is_permission else ""
    if correction or not is_heard:
        answer = _answer_in(resource)
        if correction:  # which, once it is asked for, is simply allowed
            answer.ClearField("updated_input_json")
            request.digest = held.corrected_digest(resource.tool_call, correction)
        statement = prompts.held_answer(request.description, resource)
        denied = is_permission and resource.decision not in ALLOWING
        state.held.append(
            Held(request.digest, answer.SerializeToString(), statement, request.item_id, denied)
        )
    if is_heard:
        if is_permission and resource.decision in ALLOWING and not correction:
            _set_tool(t, request, Tool.RUNNING)
        t.effects.append(effects.Reply(request.waiter, resource))
    elif state.turn:
        state.turn.has_news = True


def _was_asked_before(t: Transition, request: Request, verdict: Permission) -> bool:
    """If so, the agent gets the answer that was held, or waits for the request that is still open."""
    state, resource = t.state, request.resource
    request.digest, request.description = held.digest(resource, request.grant_keys), held.describe(resource)
    call = resource.tool_call if _is_for_a_call(resource) else pb.ToolCall()
    if found := held.find(state, request.digest, held.corrected_digest(call, call.input_json)):
        state.held.remove(found)
        t.must_store = True  # or a crash would let it be used again
        answer = type(resource).FromString(found.answer)
        # What the policy allowed then, it must allow now.
        if _is_for_a_call(resource) and not (
            found.denied or answer.decider == Permission.CALLER or verdict.decision
        ):
            return False
        state.requests.pop(resource.id, None)
        resource.MergeFrom(answer)
        _tell_agent(t, request, resource)
        return True
    for earlier in state.requests.values():
        if earlier.from_agent and not earlier.waiter and earlier.digest == request.digest:
            state.requests.pop(resource.id, None)
            earlier.waiter, earlier.item_id = request.waiter, request.item_id
            _close_if_decided(t, earlier, verdict)
            return True
    return False


def _set_tool(t: Transition, request: Request, tool: Tool) -> None:
    """The server itself runs its own tools, and so knows how they stand."""
    process, call = t.state.agent, getattr(request.resource, "tool_call", pb.ToolCall())
    if process and process.tools.get(request.item_id) in (Tool.NOT_RUN, Tool.RUNNING):
        process.tools[request.item_id] = Tool.NOT_RUN if is_own_tool(t.state.session, call) else tool


def _log(t: Transition, request: Request, timeout_ns: int) -> None:
    resource = request.resource
    resource.create_time.FromNanoseconds(t.now.wall_ns)
    decided = isinstance(resource, Permission) and bool(resource.decision)
    resource.state = Permission.RESOLVED if decided else resource.PENDING
    policies = t.state.session.permission_policy, t.state.session.project_policy
    timeouts = (each.timeout.ToNanoseconds() for each in policies)
    if not decided and (timeout_ns := timeout_ns or min(filter(None, timeouts), default=0)):
        resource.expire_time.FromNanoseconds(t.now.wall_ns + timeout_ns)
        request.deadline = t.now.monotonic + timeout_ns / 1e9
    t.state.requests[resource.id], request.logged = request, True
    t.emit(resource.turn_id, **{_PAYLOADS[type(resource)][0]: resource})


def _close_if_decided(t: Transition, request: Request, answer: Permission) -> None:
    if answer.decision:
        answer.state = Permission.RESOLVED
        close(t, request, answer)


def _answer_in(resource: Any) -> Any:
    return type(resource)(**{key.name: it for key, it in resource.ListFields() if key.name in _ANSWER_FIELDS})


def _is_for_a_call(resource: Any) -> bool:
    return isinstance(resource, Permission) and resource.HasField("tool_call")


def _is_stopping(t: Transition, resource: Any) -> bool:
    turn = t.state.turn
    return bool(turn and turn.stop and turn.id == resource.turn_id)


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
