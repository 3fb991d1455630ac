"""The agent's process across its restarts. The process is disposable; the conversation is not."""

import math

from sandlot import v1 as pb
from sandlot_server.config.schema import Limits
from sandlot_server.sessions.machine import budget, effects, inputs, memory, requests
from sandlot_server.sessions.machine.state import Agent, ModelCalls, Outcome, Phase, State, failure
from sandlot_server.sessions.machine.transition import Transition

_SAVING_SECONDS = 1


def start(t: Transition) -> None:
    state, conversation = t.state, t.state.note.conversation
    if conversation.begun and not conversation.resume_token:
        memory.lose(t, "the agent cannot resume a conversation")
    state.agent = Agent(t.now.monotonic, started_in=state.turn_id, checked_in=state.turn_id)
    state.agent_wanted, state.calls = False, ModelCalls()
    if state.session.HasField("error"):
        state.session.ClearField("error")
        t.settings_changed = True
    t.effects.append(effects.RunAgent())


def stop(t: Transition, error: pb.TurnError | None = None) -> None:
    """Ends the process and all its work. No turn moves on until it has exited."""
    if (agent := t.state.agent) and not agent.stopping:
        agent.stopping, agent.error = True, error
        t.effects.append(effects.StopAgent())
        requests.cancel(t, lambda request: bool(request.waiter), reply=False)


def ready(t: Transition, _: inputs.AgentReady) -> None:
    assert t.state.agent
    t.state.agent.ready, t.state.agent.heard = True, t.now.monotonic


def failed(t: Transition, failed: inputs.AgentFailed) -> None:
    if (agent := t.state.agent) and not agent.stopping:
        agent.cannot_resume = failed.cannot_resume
        stop(t, failed.error)


def exited(t: Transition, _: inputs.AgentExited) -> None:
    state, agent, turn = t.state, t.state.agent, t.state.turn
    assert agent
    state.agent, state.meter.provisional, state.calls.open = None, pb.Usage(), 0
    requests.cancel(t, lambda request: bool(request.waiter), reply=False)
    cut_by = pb.Turn.FAILED if agent.error else pb.Turn.CANCELLED
    closing = effects.CloseAllItems(turn.stop.stop_reason if turn and turn.stop else cut_by)
    t.writes.append(closing)
    if turn and turn.is_paused:
        closing.keep = turn.waiting_items
        closing.unknown = [item for item in agent.tools if item not in turn.waiting_items]
        return
    if turn and turn.is_prompting:
        turn.outcome = Outcome(cut_by, agent.error)
    elif turn and turn.outcome and agent.prompted_in == turn.id and t.abilities.one_turn_per_process:
        return
    if agent.error and agent.cannot_resume and state.note.conversation.begun:
        memory.lose(t, agent.error.message)
        state.agent_wanted = not turn
    elif agent.error:
        state.session.error.CopyFrom(agent.error)
        t.settings_changed = True
        # One that had been working has merely died between prompts, and gets a fresh start.
        never_worked = not agent.ready or (agent.started_in == state.turn_id and not agent.prompted_in)
        if turn and never_worked and not turn.outcome:
            turn.outcome = Outcome(pb.Turn.FAILED, agent.error)


def tool_called(t: Transition, called: inputs.ToolCalled) -> None:
    if agent := t.state.agent:
        if t.state.turn and t.state.turn.is_prompting and called.origin == t.state.turn_id:
            agent.tools[called.item_id] = called.tool
        else:
            agent.background.add(called.item_id)
    budget.tool_called(t, called)


def tool_ended(t: Transition, ended: inputs.ToolEnded) -> None:
    if agent := t.state.agent:
        agent.background.discard(ended.item_id)
        if agent.tools.pop(ended.item_id, None) and t.state.turn:
            t.state.turn.cuts = 0
            if t.state.session.endpoint:  # its next model call shows sooner that it has saved the result
                agent.quiet_time = t.now.monotonic + _SAVING_SECONDS


def ran_unasked(t: Transition, ran: inputs.RanUnasked) -> None:
    t.state.audits += 1
    t.effects.append(effects.Audit(ran.call))


def audited(t: Transition, audit: inputs.Audited) -> None:
    t.state.audits -= 1
    if not audit.restriction:
        return
    message = (
        f"The agent ran {(audit.call.title or audit.call.name)[:200]!r} without asking, although "
        f"{audit.restriction} covers it, so it was stopped. What the call did is not undone. Use an agent, "
        "or an ACP `mode`, that asks."
    )
    if not t.stop_turn(failure(pb.TurnError.AGENT_ERROR, message)):
        t.notice(pb.Notice.WARNING, message)
        stop(t)


def tick(t: Transition, tick: inputs.Tick) -> None:
    if agent := t.state.agent:
        agent.heard = max(agent.heard, tick.heard)
    if t.now.monotonic < deadline(t.state, t.limits):
        return
    message = f"The agent was silent for {t.limits.stall_seconds:g} s while {tick.activity}"
    stalled = failure(pb.TurnError.STALLED, f"{message} (limits.stall_seconds).", retryable=True)
    stop(t, stalled.error if t.state.turn else None)


def deadline(state: State, limits: Limits) -> float:
    """When its silence ends it."""
    agent, turn = state.agent, state.turn
    if agent is None or agent.stopping or not agent.ready or state.is_waiting:
        return math.inf
    if turn is None:
        return agent.heard + limits.idle_seconds
    # Its children have stall limits of their own.
    return agent.heard + limits.stall_seconds if turn.phase is Phase.WORKING and not turn.tasks else math.inf
