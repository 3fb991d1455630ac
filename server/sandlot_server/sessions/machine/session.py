"""The session as a whole: its settings, its queue, its slot, and coming back after a restart."""

import copy
import math

from sandlot import v1 as pb
from sandlot_server.config.schema import Limits
from sandlot_server.errors import FailedPrecondition, ResourceExhausted
from sandlot_server.scoping import bare
from sandlot_server.sessions.machine import (
    agent,
    budget,
    effects,
    inputs,
    memory,
    notes,
    requests,
    slot,
)
from sandlot_server.sessions.machine.state import (
    CANCELLED,
    DELEGATED_TURN,
    SERVER_RESTART,
    Link,
    Outcome,
    Slot,
    State,
    failure,
)
from sandlot_server.sessions.machine.transition import Transition
from sandlot_server.sessions.machine.turn import pausing

_UPDATABLE_WHILE_RUNNING = {"labels", "permission_policy", "budget", "include_raw"}
UNKNOWN_TO_THE_AGENT = {*_UPDATABLE_WHILE_RUNNING, "check"}


def create(t: Transition, _: inputs.Create) -> None:
    t.state.session.create_time.FromNanoseconds(t.now.wall_ns)
    t.state.agent_wanted = t.settings_changed = True
    t.save_note()


def adopt(t: Transition, command: inputs.Adopt) -> None:
    """A warm draft becomes the session that a caller has asked for."""
    state, asked = t.state, command.session
    for name in UNKNOWN_TO_THE_AGENT:
        state.session.ClearField(name)  # type: ignore[arg-type]
    state.session.MergeFrom(
        pb.Session(**{it.name: value for it, value in asked.ListFields() if it.name in UNKNOWN_TO_THE_AGENT})
    )
    state.session.id = state.session.sandbox.owner_session_id = asked.id
    state.session.create_time.FromNanoseconds(t.now.wall_ns)
    state.note.fingerprint, t.settings_changed = command.fingerprint, True
    if state.agent:
        state.agent.heard = t.now.monotonic
    t.save_note()


def update(t: Transition, command: inputs.Update) -> None:
    state, previous_agent = t.state, t.state.session.agent
    if command.names - _UPDATABLE_WHILE_RUNNING:  # the agent is started again with the new settings
        if state.is_busy:
            raise FailedPrecondition(
                "SESSION_BUSY", "That can change only between turns. Wait for the turn to end, or cancel it."
            )
        state.agent_wanted |= bool(state.agent)
        agent.stop(t)
    for name in command.names:
        state.session.ClearField(name)  # type: ignore[arg-type]
    state.session.MergeFrom(command.values)
    t.settings_changed = True
    memory.hand_over(t, previous_agent)
    requests.reconsider(t)
    budget.check(t)


def set_secrets(t: Transition, command: inputs.SetSecrets) -> None:
    note = t.state.note
    note.sealed_secrets, note.sealed_masked = command.sealed_secrets, command.sealed_masked
    note.stale_home |= command.stale_home
    t.save_note()


def inherit(t: Transition, command: inputs.Inherit) -> None:
    session, now = t.state.session, command.session
    if session.project_policy != now.project_policy:
        session.ClearField("project_policy")
        session.MergeFrom(
            pb.Session(project_policy=now.project_policy if now.HasField("project_policy") else None)
        )
        t.settings_changed = True
    if session.inherited_policies != now.inherited_policies:
        session.permission_policy.CopyFrom(now.permission_policy)
        del session.inherited_policies[:]
        session.inherited_policies.extend(now.inherited_policies)
        t.settings_changed = True
    if t.settings_changed:
        requests.reconsider(t)
    if command.refusal:
        t.stop_turn(failure(pb.TurnError.LIMIT, command.refusal))


def checked_out(t: Transition, result: inputs.CheckedOut) -> None:
    if result.base_commit:
        t.state.session.base_commit, t.state.session.git_url = result.base_commit, result.git_url
        t.settings_changed = True
        t.effects.append(effects.FirstCheckpoint())


def checkpoint_status(t: Transition, status: inputs.CheckpointStatus) -> None:
    t.settings_changed = t.state.session.checkpoints_off != status.why_off
    t.state.session.checkpoints_off = status.why_off


def require_room(state: State, turn: pb.Turn, limits: Limits) -> None:
    if turn.fail_if_busy and state.is_busy:
        raise FailedPrecondition(
            "SESSION_BUSY", "Another turn is running. Wait for it, or leave fail_if_busy out."
        )
    if len(state.queue) >= (limit := limits.max_queued_turns):
        raise ResourceExhausted(
            "QUEUE_FULL", f"{limit} turns are queued (limits.max_queued_turns). Wait for one, or cancel one."
        )


def queue_turn(t: Transition, command: inputs.QueueTurn) -> None:
    state, turn = t.state, command.turn
    require_room(state, turn, t.limits)
    turn.session_id, turn.state = bare(state.session.id), pb.Turn.QUEUED
    turn.create_time.FromNanoseconds(t.now.wall_ns)
    t.writes.append(effects.Note(notes.turn_note(turn.id), notes.encode(command.note)))
    t.emit(turn.id, turn_queued=turn)
    state.queue.append(copy.copy(turn))


def hold_queue(t: Transition, command: inputs.HoldQueue) -> None:
    t.state.queue_held = command.held


def cancel_turn(t: Transition, command: inputs.CancelTurn) -> None:
    if t.state.turn_id == command.turn_id:
        t.stop_turn(CANCELLED)
    _end_queued(t, command.turn_id, CANCELLED)


def suspend(t: Transition, _: inputs.Suspend) -> None:
    while t.state.queue:
        t.end_turn(t.state.queue.pop(0), CANCELLED)
    t.stop_turn(CANCELLED)
    t.state.suspending = True


def drain(t: Transition, _: inputs.Drain) -> None:
    state = t.state
    state.unloading = True
    if state.agent and state.turn and state.turn.is_prompting:  # one that cannot resume may finish instead
        state.agent.draining = pausing.can_resume(t)


def unload(t: Transition, command: inputs.Unload) -> None:
    was_cut, t.state.unloading = t.state.agent and t.state.agent.stopping and t.state.unloading, True
    if command.cancel:
        t.stop_turn(CANCELLED)
    elif t.state.turn and not was_cut:
        pausing.cut(t, t.state.turn)
    agent.stop(t)


def answer(t: Transition, command: inputs.Answer) -> None:
    request = t.state.requests.get(command.request_id)
    is_correction = isinstance(command.fields, pb.PermissionRequest) and command.fields.updated_input_json
    if request and request.logged and is_correction:
        pausing.prepare_correction(t, request)
    requests.answered(t, command)


def withdrawn(t: Transition, gone: inputs.Withdrawn) -> None:
    requests.cancel(t, lambda request: request.waiter == gone.id, reply=gone.wants_reply)
    for call in t.state.turn.delegate_calls.values() if t.state.turn else ():
        call.abandoned |= call.waiter == gone.id


def parent_woken(t: Transition, woken: inputs.ParentWoken) -> None:
    t.state.parent_uninformed = False
    if not woken.is_waiting:
        cancel_turn(t, inputs.CancelTurn(DELEGATED_TURN))


def restarted(t: Transition, restart: inputs.Restarted) -> None:
    state, turn, process = t.state, t.state.turn, t.state.agent
    state.slot, state.audits, state.unloading, state.linked = Slot.NONE, 0, restart.draining, False
    state.agent_wanted = state.suspending = state.queue_held = False
    for request in state.requests.values():
        left_ns = request.resource.expire_time.ToNanoseconds() - t.now.wall_ns
        request.deadline = (
            t.now.monotonic + left_ns / 1e9 if request.resource.HasField("expire_time") else math.inf
        )
    if state.rewind:
        state.rewind.busy = False
    if process:
        process.stopping, process.error = True, None
    if turn:
        for task in turn.tasks:
            task.link = Link.NEEDED if task.link is Link.MADE else task.link
        if not turn.resumable or (restart.failure and not turn.is_paused):
            t.stop_turn(restart.failure or SERVER_RESTART)
        pausing.restarted(t, turn, restart.last_seen_ns)
        if turn.stop and not turn.is_ending:
            turn.close(turn.stop)
    is_paused = turn and turn.is_paused
    requests.cancel(t, lambda each: not (is_paused and each.resource.turn_id == state.turn_id), reply=False)
    if process:
        agent.exited(t, inputs.AgentExited())
    elif not is_paused:
        t.writes.append(
            effects.CloseAllItems(turn.stop.stop_reason if turn and turn.stop else pb.Turn.CANCELLED)
        )
    has_task = state.has_turn(DELEGATED_TURN)
    if state.parent_uninformed or (state.session.parent_session_id and has_task and not is_paused):
        state.parent_uninformed = True
        t.effects.append(effects.WakeParent())
    requests.expire(t)


def between_turns(t: Transition) -> bool:
    """Starts or stops the agent, and takes or releases the slot. Returns whether a turn is to begin."""
    state = t.state
    if state.suspending or state.unloading:
        agent.stop(t)
        state.agent_wanted, state.suspending = False, bool(state.agent)
    elif state.background_stop and state.agent and not (state.agent.stopping or state.queue):
        t.notice(pb.Notice.WARNING, f"The agent's background work is stopped. {state.background_stop}")
        agent.stop(t)
    if state.agent is None:
        state.background_stop = ""
    if not (_has_work(state) or state.agent_wanted):
        if state.agent is None:
            slot.release(t)
    elif not slot.take(t):
        pass
    elif state.queue:
        return not state.queue_held
    elif state.agent is None:
        agent.start(t)
        t.effects.append(effects.FirstCheckpoint())
    return False


def publish(t: Transition) -> None:
    """Logs the session if its settings or its state have changed."""
    session, status = t.state.session, _status(t.state)
    if t.settings_changed or status != session.state:
        session.state = status
        session.usage.CopyFrom(t.state.meter.session)
        t.writes.append(effects.EmitSession(only_state=not t.settings_changed))


def _status(state: State) -> pb.Session.State.ValueType:
    if state.is_waiting:
        return pb.Session.WAITING
    if (turn := state.turn) and (turn.is_paused or turn.resume_phase or turn.interrupted):
        return pb.Session.RUNNING if any(task.is_running for task in turn.tasks) else pb.Session.STARTING
    if state.agent.ready if state.agent else turn and turn.prompted:
        return pb.Session.RUNNING if _has_work(state) else pb.Session.IDLE
    if state.agent or state.agent_wanted or _has_work(state):
        return pb.Session.STARTING
    # Whoever waits for an idle session to be suspended finds its sandbox suspended too.
    was_idle = state.slot is Slot.RELEASING and state.session.state == pb.Session.IDLE
    return pb.Session.IDLE if was_idle else pb.Session.SUSPENDED


def _has_work(state: State) -> bool:
    return bool(state.turn or (state.queue and not state.unloading))


def _end_queued(t: Transition, turn_id: str, outcome: Outcome) -> None:
    for turn in [turn for turn in t.state.queue if turn.id == turn_id]:
        t.state.queue.remove(turn)
        t.end_turn(turn, outcome)
