"""What a session makes of the relay's reports: spend, and how a prompt really ended."""

from sandlot import v1 as pb
from sandlot_server.models.relay.calls import Ending
from sandlot_server.sessions.machine import budget, inputs, steering
from sandlot_server.sessions.machine.state import COMPLETED, Outcome, State
from sandlot_server.sessions.machine.transition import Transition

_MAX_BROKEN_REPLIES = 4  # each is paid for, and some agents would try for ever


def wanted(t: Transition, wanted: inputs.CallWanted) -> None:
    state = t.state
    budget.check(t, or_reached=True)
    if state.agent:
        state.agent.quiet_time = 0
    if state.turn and may_call(state) and not (state.agent and state.agent.draining):
        steering.close(t, state.turn, pb.Item.COMPLETED, lambda each: each.item_id in wanted.steering)


def may_call(state: State) -> bool:
    """Straight after CallWanted."""
    is_stopped = state.turn.stop if state.turn else state.background_stop
    return state.calls.broken < _MAX_BROKEN_REPLIES and not is_stopped


def delayed(t: Transition, delay: inputs.CallDelayed) -> None:
    if agent := t.state.agent:  # the relay's pause is no stall
        agent.heard = max(agent.heard, t.now.monotonic + delay.seconds)


def reply_began(t: Transition, _: inputs.ReplyBegan) -> None:
    t.state.calls.open += 1


def ended(t: Transition, ended: inputs.CallEnded) -> None:
    call, calls = ended.call, t.state.calls
    if call.ending is not Ending.REFUSED:
        calls.open -= 1
        budget.charge_call(t, ended)
    elif call.error and (call.aside or t.state.turn is None):  # no turn may come to tell of it
        t.notice(pb.Notice.WARNING, call.error.message)
    if call.ending is not Ending.ABANDONED:
        calls.broken = calls.broken + 1 if call.ending is Ending.BROKEN else 0
        calls.step, calls.latest = calls.step if call.aside else call, call


def true_outcome(t: Transition, said: Outcome) -> Outcome:
    """Agents pass off a failed or unfinished reply as an answer, or blur its cause. The relay saw it."""
    calls = t.state.calls
    telling = {pb.Turn.COMPLETED: [calls.step], pb.Turn.FAILED: [calls.latest, calls.step]}
    for call in filter(None, telling.get(said.stop_reason, [])):
        if call.ending is Ending.FILTERED:
            return Outcome(pb.Turn.REFUSED)
        is_handled = t.abilities.handles_refusals and call.ending is Ending.REFUSED and said == COMPLETED
        if call.error and not is_handled:
            truncated = call.ending is Ending.TRUNCATED
            return Outcome(pb.Turn.LIMIT_REACHED if truncated else pb.Turn.FAILED, call.error)
    if said.error is None and said.stop_reason == pb.Turn.FAILED:
        error = pb.TurnError(kind=pb.TurnError.AGENT_ERROR, message="The agent failed, and did not say why.")
    elif said.error is None and said.stop_reason == pb.Turn.LIMIT_REACHED:
        error = pb.TurnError(kind=pb.TurnError.LIMIT, message="The agent or its model reached a limit.")
    else:
        return said
    return Outcome(said.stop_reason, error)
