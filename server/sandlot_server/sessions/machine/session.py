"""The session as a whole: its settings, its queue, its slot, and coming back after a restart."""

import copy

from sandlot import v1 as pb
from sandlot_server.config.schema import Limits
from sandlot_server.errors import FailedPrecondition, ResourceExhausted
from sandlot_server.sessions.machine import (
    agent,
    budget,
    delegation,
    effects,
    inputs,
    memory,
    notes,
    requests,
)
from sandlot_server.sessions.machine.state import CANCELLED, DELEGATED_TURN, Outcome, Slot, State, failure
from sandlot_server.sessions.machine.transition import Transition

_UPDATABLE_WHILE_RUNNING = {"labels", "permission_policy", "budget", "include_raw"}


def create(t: Transition, _: inputs.Create) -> None:
    t.state.session.create_time.FromNanoseconds(t.now.wall_ns)
    t.state.agent_wanted = t.settings_changed = True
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
    if session.inherited_policies != now.inherited_policies:
        session.permission_policy.CopyFrom(now.permission_policy)
        del session.inherited_policies[:]
        session.inherited_policies.extend(now.inherited_policies)
        t.settings_changed = True
        requests.reconsider(t)
    if command.unenforceable:
        t.stop_turn(failure(pb.TurnError.LIMIT, f"The parent's policy changed. {command.unenforceable}"))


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
    turn.session_id, turn.state = state.session.id, pb.Turn.QUEUED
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


def unload(t: Transition, command: inputs.Unload) -> None:
    t.state.unloading = True
    if command.outcome:
        t.stop_turn(command.outcome)
        agent.stop(t)


def withdrawn(t: Transition, gone: inputs.Withdrawn) -> None:
    requests.cancel(t, lambda request: request.resource.id == gone.id, reply=gone.wants_reply)
    if t.state.turn and (call := t.state.turn.delegate_calls.get(gone.id)):
        call.abandoned = True


def restarted(t: Transition, restart: inputs.Restarted) -> None:
    state, turn = t.state, t.state.turn
    state.agent, state.slot, state.audits, state.meter.provisional = None, Slot.NONE, 0, pb.Usage()
    state.agent_wanted = state.suspending = state.unloading = state.queue_held = False
    if state.rewind:
        state.rewind.busy = False
    requests.cancel(t, lambda _: True, reply=False)
    if turn:
        turn.busy = False
        if not turn.is_ending:
            turn.close(restart.cause)
        assert turn.outcome
        for task in turn.tasks:
            delegation.task_ended(t, inputs.TaskEnded(task.child_id, pb.Turn(stop_reason=pb.Turn.FAILED)))
        t.writes.append(effects.CloseItems(turn.id, turn.outcome.stop_reason))
    t.writes.append(effects.CloseAllItems(pb.Turn.CANCELLED))
    if state.session.parent_session_id:  # which no longer waits
        _end_queued(t, DELEGATED_TURN, restart.cause)


def slot_taken(t: Transition, _: inputs.SlotTaken) -> None:
    t.state.slot = Slot.HELD


def slot_released(t: Transition, _: inputs.SlotReleased) -> None:
    t.state.slot = Slot.NONE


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
        if state.agent is None and state.slot in (Slot.ASKED, Slot.HELD):
            state.slot = Slot.RELEASING
            t.effects.append(effects.ReleaseSlot())
    elif state.slot is Slot.NONE:
        state.slot = Slot.ASKED
        t.effects.append(effects.TakeSlot())
    elif state.slot is Slot.HELD and state.queue:
        return not state.queue_held
    elif state.slot is Slot.HELD and state.agent is None:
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
    if state.agent.ready if state.agent else state.turn and state.turn.prompted:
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
