"""The one way into a session's machine.

    input -> step -+-> writes  -> the log, in one transaction with the state
                   +-> effects -> the driver; each result comes back as an input

A step applies the input's rule, and then moves the session on as far as it can go without waiting.
"""

import math
from collections.abc import Callable
from typing import Any

from sandlot_server.config.schema import Limits
from sandlot_server.sessions.machine import (
    agent,
    budget,
    delegation,
    inputs,
    memory,
    model_calls,
    requests,
    rewind,
    session,
    slot,
    steering,
)
from sandlot_server.sessions.machine.state import Phase, State, Turn
from sandlot_server.sessions.machine.transition import Config, Now, Transition
from sandlot_server.sessions.machine.turn import (
    ending,
    pausing,
    preparing,
    prompting,
    refusals,
    retrying,
    reviewing,
)


def step(state: State, given: inputs.Input, now: Now, config: Config) -> Transition:
    """Changes `state` in place. A command that is refused raises a SandlotError."""
    t, wake_time = Transition(state, now, config), wake_ns(state)
    if isinstance(given, inputs.Restarted):  # the latest event is the last sign of life
        budget.add_time(state, (given.last_seen_ns - state.wall_ns) / 1e9)
    else:
        budget.add_time(state, now.monotonic - state.monotonic)
    state.wall_ns, state.monotonic = now.wall_ns, now.monotonic
    if rule := _RULES.get(type(given)):
        rule(t, given)
    else:
        assert state.turn and state.turn.busy, f"no turn waits for {type(given).__name__}"
        _RESULTS[type(given)](t, state.turn, given)
    while _advance(t):
        pass
    session.publish(t)
    t.must_store |= wake_ns(state) != wake_time
    return t


def deadline(state: State, limits: Limits) -> float:
    """When the machine next needs a Tick."""
    turn, process = state.turn, state.agent
    is_held = process and process.stopping
    return min(
        turn.deadline if turn and not is_held else math.inf,
        agent.deadline(state, limits),
        budget.deadline(state),
        pausing.park_deadline(state),
        process.quiet_time
        if process and process.draining and process.quiet_time > state.monotonic
        else math.inf,
        *(request.deadline for request in state.requests.values()),
    )


def wake_ns(state: State) -> int | None:
    """When a server must load the session, if its log does not show that."""
    if state.rewind or state.parent_uninformed:
        return 0
    return pausing.wake_ns(state, state.turn) if state.turn and state.turn.phase is Phase.PAUSED else None


def _advance(t: Transition) -> bool:
    """Returns whether there may be more to do."""
    state, turn = t.state, t.state.turn
    if turn is None:
        if state.rewind:
            rewind.advance(t, state.rewind)
        if begins := not state.rewind and session.between_turns(t):
            preparing.begin(t)
        return begins
    delegation.advance(t, turn)
    if turn.busy or (state.agent and state.agent.stopping):
        return False
    phase = turn.phase
    if state.unloading and not turn.stop:
        pausing.pause_if_unloading(t, turn)
    if turn.phase is phase and not (state.agent and state.agent.stopping):
        _PHASES[phase](t, turn)
    return turn.phase is not phase


def _tick(t: Transition, tick: inputs.Tick) -> None:
    requests.expire(t)
    budget.tick(t)
    agent.tick(t, tick)
    pausing.tick(t, tick)


_PHASES: dict[Phase, Callable[[Transition, Turn], None]] = {
    Phase.PREPARING: preparing.preparing,
    Phase.REPAIRING: preparing.repairing,
    Phase.ROUTING: preparing.routing,
    Phase.CHECKPOINTING: preparing.checkpointing,
    Phase.STARTING: preparing.starting,
    Phase.COMPOSING: prompting.composing,
    Phase.WORKING: prompting.working,
    Phase.INTERRUPTING: prompting.interrupting,
    Phase.ANSWERED: prompting.answered,
    Phase.REVIEWING: reviewing.reviewing,
    Phase.PLANNING: reviewing.planning,
    Phase.CHECKING: reviewing.checking,
    Phase.BACKING_OFF: retrying.backing_off,
    Phase.FALLING_BACK: retrying.falling_back,
    Phase.DIAGNOSING: refusals.diagnosing,
    Phase.PAUSING: pausing.pausing,
    Phase.PAUSED: pausing.paused,
    Phase.CLOSING: ending.closing,
    Phase.SAVING: ending.saving,
}

# What the effect of the turn's phase gives back.
_RESULTS: dict[type[inputs.Input], Callable[[Transition, Turn, Any], None]] = {
    inputs.Failed: preparing.failed,
    inputs.Moved: preparing.moved,
    inputs.Postponed: preparing.postponed,
    inputs.Prepared: preparing.prepared,
    inputs.Repaired: preparing.repaired,
    inputs.Vetted: preparing.vetted,
    inputs.Checkpointed: preparing.checkpointed,
    inputs.Outdated: prompting.outdated,
    inputs.Gathered: prompting.gathered,
    inputs.AnswerRead: reviewing.answer_read,
    inputs.Checked: reviewing.checked,
    inputs.ItemsRead: ending.items_read,
    inputs.MemorySaved: pausing.memory_saved,
    inputs.Saved: ending.saved,
}

# What can come at any time.
_RULES: dict[type[inputs.Input], Callable[[Transition, Any], None]] = {
    inputs.Create: session.create,
    inputs.Adopt: session.adopt,
    inputs.Update: session.update,
    inputs.SetSecrets: session.set_secrets,
    inputs.Inherit: session.inherit,
    inputs.Suspend: session.suspend,
    inputs.Drain: session.drain,
    inputs.Unload: session.unload,
    inputs.QueueTurn: session.queue_turn,
    inputs.HoldQueue: session.hold_queue,
    inputs.CancelTurn: session.cancel_turn,
    inputs.Steer: steering.steer,
    inputs.Answer: session.answer,
    inputs.BeginRewind: rewind.begin,
    inputs.FilesRestored: rewind.files_restored,
    inputs.Restarted: session.restarted,
    inputs.Tick: _tick,
    inputs.SlotTaken: slot.taken,
    inputs.SlotReleased: slot.released,
    inputs.CheckedOut: session.checked_out,
    inputs.CheckpointStatus: session.checkpoint_status,
    inputs.HomeCleared: memory.home_cleared,
    inputs.HomeRestored: memory.home_restored,
    inputs.Remember: memory.remember,
    inputs.AgentReady: agent.ready,
    inputs.AgentFailed: agent.failed,
    inputs.AgentExited: agent.exited,
    inputs.RanUnasked: agent.ran_unasked,
    inputs.Audited: agent.audited,
    inputs.Asked: requests.asked,
    inputs.Judged: requests.judged,
    inputs.Withdrawn: session.withdrawn,
    inputs.ToolCalled: agent.tool_called,
    inputs.ToolEnded: agent.tool_ended,
    inputs.UsageReported: budget.usage_reported,
    inputs.ProjectSpent: budget.project_spent,
    inputs.Finished: prompting.finished,
    inputs.CallWanted: model_calls.wanted,
    inputs.CallDelayed: model_calls.delayed,
    inputs.ReplyBegan: model_calls.reply_began,
    inputs.CallEnded: model_calls.ended,
    inputs.Delegate: delegation.called,
    inputs.ChildCreated: delegation.child_created,
    inputs.ChildRequest: delegation.child_request,
    inputs.ChildRequestLost: delegation.child_request_lost,
    inputs.ChildUsage: delegation.child_usage,
    inputs.ChildDelegated: delegation.child_delegated,
    inputs.TaskAsleep: delegation.task_asleep,
    inputs.ChildAwoke: delegation.child_awoke,
    inputs.Linked: delegation.linked,
    inputs.ParentWoken: session.parent_woken,
    inputs.TaskEnded: delegation.task_ended,
}
