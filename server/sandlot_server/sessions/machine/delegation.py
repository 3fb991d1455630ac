"""A parent's side of its children's tasks: usage and requests come up, and answers go down."""

import copy
import json

from sandlot import v1 as pb
from sandlot_server.policy.own_tools import DELEGATE
from sandlot_server.scoping import bare, project_of, scoped
from sandlot_server.sessions.machine import budget, effects, held, inputs, prompts, requests, usage
from sandlot_server.sessions.machine.state import (
    DELEGATED_TURN,
    DelegateCall,
    Held,
    Link,
    Request,
    State,
    Task,
    Turn,
)
from sandlot_server.sessions.machine.transition import Transition

_MAX_ANSWER_CHARS = 20_000


def room(state: State) -> int:
    """How many more tasks it and its descendants may delegate in this turn."""
    return state.session.delegation.max_children - (state.turn.children if state.turn else 0)


def called(t: Transition, asked: inputs.Delegate) -> None:
    turn, call, count = t.state.turn, asked.call, len(asked.call.tasks)
    call.digest = held.digest(_as_request(call))
    if found := held.find(t.state, call.digest):
        t.state.held.remove(found)
        _give_result(t, call, pb.ToolRequest.FromString(found.answer))
        return
    for earlier in turn.delegate_calls.values() if turn else ():
        if not earlier.waiter and earlier.digest == call.digest:
            earlier.waiter = call.waiter
            return
    if turn is None or not turn.is_prompting or turn.stop:
        refusal = "Tasks can be delegated only during a turn."
    elif t.state.session.mode == pb.Session.PLAN:
        refusal = "Nothing can be delegated in plan mode. Propose a plan instead."
    elif count > (left := min(room(t.state), asked.room)):
        refusal = f"Only {left} more task(s) may be delegated in this turn (delegation.max_children)."
    else:
        turn.delegate_calls[call.waiter] = call
        child_delegated(t, inputs.ChildDelegated(count))
        return
    t.effects.append(effects.Reply(call.waiter, pb.ToolRequest(output=refusal, is_error=True)))


def advance(t: Transition, turn: Turn) -> None:
    for call_id, call in list(turn.delegate_calls.items()):
        is_wanted = (turn.is_prompting or turn.interrupted) and not (
            turn.stop or turn.is_ending or call.abandoned
        )
        for task in call.tasks:
            if not task.child_id and is_wanted and not t.state.unloading:
                _begin(t, turn, task)
            elif task.is_running and not (is_wanted or task.aborted):
                task.aborted, task.link = True, Link.MADE if task.link is Link.MADE else Link.NEEDED
                t.effects.append(effects.ToChild(task.child_id, inputs.CancelTurn(DELEGATED_TURN)))
            if task.is_running and task.link is Link.NEEDED and not t.state.unloading:
                task.link = Link.MADE
                t.effects.append(effects.RunTask(task))
            if not (call.parallel or _is_completed(task)):
                break
        has_more = is_wanted and not task.child_id  # for the next server
        if not (has_more or any(task.is_running for task in call.tasks)):
            del turn.delegate_calls[call_id]
            _give_result(t, call, _result(call))


def describe(call: DelegateCall) -> str:
    return held.describe(_as_request(call))


def task_asleep(t: Transition, asleep: inputs.TaskAsleep) -> None:
    if task := _find(t, asleep.child_id):  # what happened meanwhile may not have reached the child
        task.link = Link.NEEDED if task.aborted or task.answers or task.link is Link.NEEDED else asleep.link


def child_awoke(t: Transition, awoke: inputs.ChildAwoke) -> None:
    if (task := _find(t, awoke.child_id)) and task.link is Link.ASLEEP:
        task.link, t.must_store = Link.NEEDED, True


def linked(t: Transition, link: inputs.Linked) -> None:
    """A child tells its parent how things stand."""
    state = t.state
    state.linked = link.linked
    if link.linked:
        t.effects.append(
            effects.ToParent(inputs.ChildUsage(state.session.id, usage.total(state.meter.session)))
        )
        for request in [each for each in state.requests.values() if each.logged]:
            t.tell_parent(
                inputs.ChildRequest(state.session.id, copy.copy(request.resource), request.grant_keys)
            )


def child_created(t: Transition, created: inputs.ChildCreated) -> None:
    if (task := _find(t, created.child_id)) and not task.created:
        task.created = True
        t.emit(t.state.turn_id, item_updated=_item(t, task))


def task_ended(t: Transition, ended: inputs.TaskEnded) -> None:
    if (task := _find(t, ended.child_id)) is None:
        return
    requests.cancel(t, lambda request: request.child_id == ended.child_id, reply=False)
    its, item, task.link = ended.turn, _item(t, task), Link.ASLEEP
    outcome = pb.Turn.StopReason.Name(its.stop_reason or pb.Turn.CANCELLED)
    task.report = {"outcome": outcome, "answer": prompts.shorten(its.output_text, _MAX_ANSWER_CHARS)}
    task.report |= {"session_id": bare(task.child_id)} if task.created else {}
    task.report |= {"error": its.error.message} if its.error.message else {}
    item.tool_call.output = its.error.message or its.output_text
    item.status = pb.Item.Status.Value(outcome if outcome in ("COMPLETED", "CANCELLED") else "FAILED")
    t.emit(item.turn_id, item_completed=item)


def child_request(t: Transition, message: inputs.ChildRequest) -> None:
    """Whoever watches the parent sees what the child waits for, and can answer there."""
    resource, task = message.resource, _find(t, message.child_id)
    twin = next((it for it in t.state.requests.values() if it.child_request_id == resource.id), None)
    if task and resource.id in task.answers:  # which the child may have missed
        answer = inputs.Answer(resource.id, type(resource).FromString(task.answers.pop(resource.id)), True)
        if resource.state == resource.PENDING:
            task.answers[resource.id] = answer.fields.SerializeToString()
            t.effects.append(effects.ToChild(task.child_id, answer))
    elif twin and resource.state != resource.PENDING:
        requests.close(t, twin, resource, reply=False)
    elif not twin and resource.state == resource.PENDING and task and not task.aborted:
        twin = Request(resource, grant_keys=message.grant_keys, from_agent=False, child_id=task.child_id)
        twin.child_request_id, resource.id = resource.id, t.new_id(requests.ID_PREFIXES[type(resource)])
        resource.turn_id = t.state.turn_id
        resource.child_session_id = resource.child_session_id or bare(task.child_id)
        if not isinstance(resource, pb.ToolRequest):
            resource.item_id = task.item_id
        if isinstance(resource, pb.PermissionRequest):
            resource.MergeFrom(requests.granted(t, twin))
        timeout_ns = resource.expire_time.ToNanoseconds() - resource.create_time.ToNanoseconds()
        requests.open_request(t, twin, max(0, timeout_ns))


def child_request_lost(t: Transition, lost: inputs.ChildRequestLost) -> None:
    if task := _find(t, lost.child_id):
        task.answers.pop(lost.request_id, None)
    requests.cancel(t, lambda request: request.child_request_id == lost.request_id, reply=False)


def child_usage(t: Transition, message: inputs.ChildUsage) -> None:
    message.total.ClearField("working_time")
    if (task := _find(t, message.child_id)) and message.total != task.counted:
        gained, task.counted = usage.difference(message.total, task.counted), message.total
        budget.charge(t, gained)
        budget.check(t)


def child_delegated(t: Transition, message: inputs.ChildDelegated) -> None:
    if t.state.turn:
        t.state.turn.children += message.count
        t.tell_parent(message)


def _begin(t: Transition, turn: Turn, task: Task) -> None:
    task.child_id, task.item_id = scoped(project_of(t.state.session.id), t.new_id("ses")), t.new_id("item")
    t.state.note.children.append(task.child_id)  # so that deleting the parent finds it, whatever happens next
    t.save_note()
    t.emit(turn.id, item_started=_item(t, task))
    budget.tool_called(t, inputs.ToolCalled(turn.id))


def _item(t: Transition, task: Task) -> pb.Item:
    call = pb.ToolCall(
        name=DELEGATE,
        category=pb.ToolCall.SUBAGENT,
        title=f"{task.profile}: {task.prompt.strip().partition(chr(10))[0][:200]}",
        input_json=json.dumps({"profile": task.profile, "prompt": task.prompt}, ensure_ascii=False),
        child_session_id=bare(task.child_id) if task.created else "",
    )
    return pb.Item(id=task.item_id, turn_id=t.state.turn_id, status=pb.Item.IN_PROGRESS, tool_call=call)


def _give_result(t: Transition, call: DelegateCall, result: pb.ToolRequest) -> None:
    state, process = t.state, t.state.agent
    if process:
        process.heard = t.now.monotonic
    if call.waiter and not (process and process.draining):
        t.effects.append(effects.Reply(call.waiter, result))
    elif state.turn:
        state.held.append(
            Held(call.digest, result.SerializeToString(), prompts.held_answer(describe(call), result))
        )
        state.turn.has_news, state.turn.cuts = True, 0


def _as_request(call: DelegateCall) -> pb.ToolRequest:
    tasks = [{"profile": task.profile, "prompt": task.prompt} for task in call.tasks]
    arguments = {"tasks": tasks, "parallel": call.parallel}
    return pb.ToolRequest(name=DELEGATE, input_json=json.dumps(arguments, ensure_ascii=False))


def _result(call: DelegateCall) -> pb.ToolRequest:
    reports = [{"profile": task.profile, **(task.report or {"outcome": "SKIPPED"})} for task in call.tasks]
    is_error = not all(map(_is_completed, call.tasks))
    return pb.ToolRequest(output=json.dumps(reports, ensure_ascii=False), is_error=is_error)


def _find(t: Transition, child_id: str) -> Task | None:
    tasks = t.state.turn.tasks if t.state.turn else []
    return next((task for task in tasks if task.child_id == child_id and task.is_running), None)


def _is_completed(task: Task) -> bool:
    return bool(task.report and task.report["outcome"] == "COMPLETED")
