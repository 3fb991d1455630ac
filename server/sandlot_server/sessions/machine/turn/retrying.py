"""After a failure: another attempt after a pause, or with another agent or model."""

from sandlot import v1 as pb
from sandlot_server.sessions.machine import agent, effects, inputs, memory, prompts
from sandlot_server.sessions.machine.state import Outcome, Phase, Turn
from sandlot_server.sessions.machine.transition import Transition
from sandlot_server.settings import choices


def backoff_seconds(policy: pb.RetryPolicy, retries_so_far: int, random: int) -> float:
    doubled = policy.initial_backoff.ToNanoseconds() << retries_so_far
    return min(doubled, policy.max_backoff.ToNanoseconds()) / 1e9 * (0.5 + random / 2**65)


def after_failure(t: Transition, turn: Turn, outcome: Outcome) -> None:
    policy, error = t.state.session.retry_policy, outcome.error
    if outcome.stop_reason != pb.Turn.FAILED or not error:
        turn.enter(Phase.DIAGNOSING)
        return
    turn.attempt += 1
    asked_ns = error.retry_after.ToNanoseconds()
    if (
        error.retryable
        and asked_ns <= policy.max_backoff.ToNanoseconds()
        and turn.retries < policy.max_retries
    ):
        seconds = max(backoff_seconds(policy, turn.retries, t.now.random), asked_ns / 1e9)
        turn.retries += 1
        delay = dict(zip(("seconds", "nanos"), divmod(round(seconds * 1e9), 10**9), strict=True))
        _announce(t, turn, pb.Notice.BACKOFF, f"The next starts in {seconds:.1f} s.", delay=delay)
        turn.enter(Phase.BACKING_OFF, t.now.monotonic + seconds)
    else:
        turn.enter(Phase.FALLING_BACK)


def backing_off(t: Transition, turn: Turn) -> None:
    if turn.stop or t.now.monotonic >= turn.deadline:
        try_again(turn)


def falling_back(t: Transition, turn: Turn) -> None:
    if turn.fallbacks and not turn.stop:
        t.run(turn, effects.Vet(turn.fallbacks.pop(0)))
    else:
        turn.enter(Phase.DIAGNOSING)


def fall_back(t: Transition, turn: Turn, choice: pb.AgentChoice | None) -> None:
    if choice and choice != choices.of(t.state.session):  # a route may have chosen it already
        _announce(t, turn, pb.Notice.FALLBACK, f"Falling back to {choices.describe(choice)}.", choice=choice)
        switch(t, turn, choice)
        turn.retries = 0
        try_again(turn)


def switch(t: Transition, turn: Turn, choice: pb.AgentChoice) -> None:
    session, previous_agent = t.state.session, t.state.session.agent
    if choice != choices.of(session):
        agent.stop(t)
        choices.put_in_effect(session, choice)
        turn.outcome, t.settings_changed = None, True
        memory.hand_over(t, previous_agent)


def try_again(turn: Turn) -> None:
    turn.repeats_task, turn.outcome = True, None
    turn.enter(Phase.STARTING)


def prompt_again(t: Transition, turn: Turn, parts: inputs.Gathered) -> str:
    steered = any(entry.startswith("User:") for entry in parts.record[1:])
    if not (turn.follow_up or steered or t.state.meter.turn.tool_calls):
        return f"{prompts.repetition(turn.attempt)}\n\n{parts.task}"
    text = prompts.continuation(turn.attempt, parts.task, parts.record[1:])
    t.add_item(user_message=pb.UserMessage(text=text, generated=True))
    return f"{text}\n\n{turn.follow_up}".rstrip()


def _announce(t: Transition, turn: Turn, kind: pb.Notice.Kind.ValueType, what: str, **detail: object) -> None:
    assert turn.outcome and turn.outcome.error
    error = turn.outcome.error
    message = f"Attempt {turn.attempt - 1} failed as {pb.TurnError.Kind.Name(error.kind)}. {what}"
    t.notice(kind, message, attempt=turn.attempt, error=error, **detail)
