"""What follows an agent's answer within a turn: a plan's review, a correction, a check, or steering."""

from sandlot import v1 as pb
from sandlot_server.sessions.machine import effects, inputs, prompts, requests, steering
from sandlot_server.sessions.machine.state import COMPLETED, Outcome, Phase, Request, Sent, Turn, failure
from sandlot_server.sessions.machine.transition import Transition
from sandlot_server.sessions.machine.turn import pausing


def emulates_plan_mode(t: Transition, turn: Turn) -> bool:
    return t.state.session.mode == pb.Session.PLAN and not (turn.resource.compact or t.abilities.plans)


def reviewing(t: Transition, turn: Turn) -> None:
    if turn.unsent_steering:
        _go_on(t, turn, COMPLETED)
    elif turn.resource.compact or emulates_plan_mode(t, turn):
        t.run(turn, effects.ReadAnswer(""))
    elif schema_json := turn.resource.output_schema_json:
        t.run(turn, effects.ReadAnswer(schema_json))
    else:
        turn.enter(Phase.CHECKING)


def answer_read(t: Transition, turn: Turn, answer: inputs.AnswerRead) -> None:
    if turn.resource.compact:
        turn.summary_item = answer.item_id
        empty = failure(pb.TurnError.AGENT_ERROR, "The agent gave no summary.", retryable=True)
        _go_on(t, turn, COMPLETED if answer.text.strip() else empty)
    elif emulates_plan_mode(t, turn) and answer.item_id:
        plan = pb.PermissionRequest(title="Carry out this plan?", plan=answer.text, item_id=answer.item_id)
        plan.id, plan.turn_id, turn.plan_verdict = t.new_id("perm"), turn.id, ""
        turn.enter(Phase.PLANNING)
        requests.open_request(t, Request(plan, from_agent=False))
    elif not answer.mistake:
        turn.output_json = answer.output_json
        turn.enter(Phase.CHECKING)
    elif turn.corrections < turn.resource.max_output_retries:
        turn.corrections += 1
        _go_on(t, turn, prompts.output_correction(turn.resource, answer.mistake))
    else:
        message = f"The agent's answer does not meet output_schema_json: {answer.mistake}"
        _go_on(t, turn, failure(pb.TurnError.INVALID_OUTPUT, message, retryable=True))


def planning(t: Transition, turn: Turn) -> None:
    if turn.stop or all(each.resource.turn_id != turn.id for each in t.state.requests.values()):
        _go_on(t, turn, turn.plan_verdict or COMPLETED)


def checking(t: Transition, turn: Turn) -> None:
    is_a_plan = t.state.session.mode == pb.Session.PLAN  # nothing has been carried out yet
    if turn.resource.HasField("check") and not (is_a_plan or turn.unsent_steering or turn.stop):
        turn.checks, t.must_store = turn.checks + 1, True
        t.run(turn, effects.RunCheck())
    else:
        _go_on(t, turn, COMPLETED)


def checked(t: Transition, turn: Turn, checked: inputs.Checked) -> None:
    result, check = checked.result, turn.resource.check
    if result is None and not (checked.error or turn.stop):
        pausing.check_was_cut(t, turn)
        return
    if result is None:
        _go_on(t, turn, failure(pb.TurnError.CHECK_FAILED, f"The check could not be run. {checked.error}"))
        return
    turn.check_result, turn.cuts = result, 0
    turn.failed_checks += not result.passed
    verdict = "passed" if result.passed else f"failed with exit code {result.exit_code}"
    verdict = "passed its timeout, and was killed" if result.timed_out else verdict
    t.notice(pb.Notice.CHECK, f"The check {verdict}.", attempt=turn.checks, check_result=result)
    if result.passed:
        _go_on(t, turn, COMPLETED)
    elif turn.failed_checks > check.max_retries:
        last_words = "".join(f": {line[:300]}" for line in result.output.strip().splitlines()[-1:])
        _go_on(t, turn, failure(pb.TurnError.CHECK_FAILED, f"The check {verdict}{last_words or '.'}"))
    else:
        feedback = prompts.check_feedback(verdict, check.command, result.output)
        _go_on(t, turn, f"{feedback}\n\n{prompts.output_request(turn.resource)}".rstrip())


def _go_on(t: Transition, turn: Turn, next_step: str | Outcome) -> None:
    """With what the core has to say, else with the caller's steering, else to the turn's end."""
    if turn.stop:
        turn.close(turn.stop)
        return
    if isinstance(next_step, str):
        t.add_item(user_message=pb.UserMessage(text=next_step, generated=True))
    elif turn.unsent_steering:
        next_step = "\n\n".join(steering.take(turn, Sent.AS_FOLLOW_UP))
    else:
        turn.close(next_step)
        return
    turn.follow_up, turn.repeats_task, turn.outcome = next_step, False, None
    turn.enter(Phase.STARTING)
