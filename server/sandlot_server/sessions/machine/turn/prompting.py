"""One prompt: what goes into it, and the wait until the agent has finished, died or been stopped."""

import hashlib
import operator
from functools import partial

from sandlot import v1 as pb
from sandlot_server.sessions.machine import (
    agent,
    budget,
    delegation,
    effects,
    inputs,
    model_calls,
    prompts,
    requests,
    steering,
)
from sandlot_server.sessions.machine.state import COMPLETED, ModelCalls, Phase, Sent, Turn
from sandlot_server.sessions.machine.transition import Transition
from sandlot_server.sessions.machine.turn import refusals, retrying, reviewing

_HANG_UP_SECONDS = 0.5


def composing(t: Transition, turn: Turn) -> None:
    t.run(turn, effects.Gather())


def outdated(t: Transition, turn: Turn, _: inputs.Outdated) -> None:
    agent.stop(t)
    turn.enter(Phase.STARTING)


def gathered(t: Transition, turn: Turn, parts: inputs.Gathered) -> None:
    state, process = t.state, t.state.agent
    if turn.stop or state.unloading or process is None or process.stopping:
        turn.enter(Phase.STARTING)
        return
    text = _compose(t, turn, parts)
    state.note.conversation.begun = state.note.ahead_of_snapshot = True
    t.save_note()
    process.prompted_in = process.checked_in = turn.id
    if not turn.resource.HasField("prompt_time"):
        turn.resource.prompt_time.FromNanoseconds(t.now.wall_ns)
    process.heard, state.calls = t.now.monotonic, ModelCalls(open=state.calls.open)
    turn.prompted, turn.interrupted, turn.has_news, turn.memory_saved = True, False, False, False
    turn.park_time = t.now.monotonic + t.limits.park_seconds
    steering.take_back(turn)
    turn.enter(Phase.WORKING)
    t.effects.append(effects.SendPrompt(text, parts.images))


def working(t: Transition, turn: Turn) -> None:
    if turn.outcome:
        _leave(t, turn)
    elif turn.stop and t.abilities.interrupts:
        requests.cancel(t, lambda request: request.resource.turn_id == turn.id, reply=False)
        t.effects.append(effects.Interrupt())
        turn.enter(Phase.INTERRUPTING, t.now.monotonic + t.limits.cancel_seconds)
    elif turn.stop:
        agent.stop(t)
    elif t.abilities.steers and not t.state.unloading:
        steering.send(t, turn)


def interrupting(t: Transition, turn: Turn) -> None:
    is_late = t.now.monotonic >= turn.deadline
    if turn.outcome and (is_late or not t.state.calls.open):  # the call that it cut counts in this turn
        _leave(t, turn)
    elif is_late:
        agent.stop(t)


def finished(t: Transition, said: inputs.Finished) -> None:
    state, turn, meter = t.state, t.state.turn, t.state.meter
    if turn is None or not turn.is_prompting:
        return
    turn.outcome, t.must_store = model_calls.true_outcome(t, said.outcome), True
    turn.deadline, turn.cuts, turn.repeated_calls, state.held = t.now.monotonic + _HANG_UP_SECONDS, 0, 0, []
    if turn.outcome == COMPLETED and not turn.stop:
        steering.close(t, turn, pb.Item.COMPLETED, lambda each: each.sent is not Sent.NO)
    if process := state.agent:
        process.background |= {item for item in process.tools if item in said.going_on}
        process.tools, process.draining = {}, False
    reported = meter.turn.HasField("input_tokens") or meter.turn.HasField("cost_usd")
    if turn.outcome == COMPLETED and not (reported or state.session.endpoint):
        meter.unreported_by = f"the agent {state.session.agent}"
    budget.check(t)
    # At once, since the very next message may be the agent's own work outside the turn.
    for request in [each for each in state.requests.values() if each.resource.turn_id == turn.id]:
        if request.item_id not in said.going_on:
            requests.cancel(t, partial(operator.is_, request), reply=True)
        elif not request.logged:
            request.resource.turn_id = ""
    t.writes.append(effects.CloseItems(turn.id, (turn.stop or turn.outcome).stop_reason, said.going_on))


def answered(t: Transition, turn: Turn) -> None:
    """A turn does not end over an open request, such as that of a sub-agent that goes on working."""
    assert turn.outcome
    if turn.stop:
        turn.close(turn.stop)
    elif t.state.audits or any(each.resource.turn_id == turn.id for each in t.state.requests.values()):
        pass
    elif turn.outcome == COMPLETED:
        turn.enter(Phase.REVIEWING)
    else:
        retrying.after_failure(t, turn, turn.outcome)


def _leave(t: Transition, turn: Turn) -> None:
    assert turn.outcome
    if t.abilities.one_turn_per_process:
        agent.stop(t)
    refusals.after_prompt(t, turn, turn.stop or turn.outcome)
    turn.enter(Phase.ANSWERED)


def _task(t: Transition, turn: Turn, parts: inputs.Gathered) -> str:
    if not turn.interrupted:
        return retrying.prompt_again(t, turn, parts) if turn.prompted else parts.task
    still_open = [each.description for each in t.state.requests.values() if each.from_agent]
    still_open += map(delegation.describe, turn.delegate_calls.values())
    waiting = [*(held.statement for held in t.state.held), *map(prompts.unanswered, still_open)]
    text = prompts.resumption(parts.task, parts.record[1:], turn.follow_up, waiting)
    t.add_item(user_message=pb.UserMessage(text=text, generated=True))
    return text


def _compose(t: Transition, turn: Turn, parts: inputs.Gathered) -> str:
    resource, conversation = turn.resource, t.state.note.conversation
    blocks = [parts.history]
    digest = parts.instructions and hashlib.sha256(parts.instructions.encode()).hexdigest()
    if not t.abilities.takes_system_prompt and digest != conversation.instructions_digest:
        conversation.instructions_digest = digest
        blocks.append(prompts.instructions(parts.instructions))
    if turn.repeats_task:  # with its attachments and all, since the agent may be another by now
        if parts.examples and not turn.prompted:
            t.notice(pb.Notice.INFO, f"The agent is shown these examples: {', '.join(parts.examples)}.")
        blocks += [
            prompts.examples(list(parts.examples.values())),
            _task(t, turn, parts),
            prompts.attached_files(parts.files),
            prompts.COMPACT if resource.compact else "",
            prompts.PLAN_MODE if reviewing.emulates_plan_mode(t, turn) else "",
            prompts.output_request(resource),
        ]
    else:
        blocks.append(turn.follow_up)
    return "\n\n".join(filter(None, blocks))
