"""The turn survives, not the process. One way serves a long wait, a deploy, a crash and a move.

The agent is stopped and its memory saved. The turn and its requests stay open. When there is work again, the
agent starts with its own resume, and is told where things stand.
"""

import math

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition
from sandlot_server.sessions.machine import agent, effects, inputs, notes, requests, slot
from sandlot_server.sessions.machine.state import Link, Phase, Request, State, Tool, Turn, failure
from sandlot_server.sessions.machine.transition import Transition

NEVER = 1 << 62
_MAX_CUTS = 3
_WORKSPACE_RETRY_SECONDS = 2
_OUT_OF_REACH = ("WORKSPACE_GONE", "WORKSPACE_OUT_OF_REACH")
_BEFORE_THE_AGENT = (Phase.PREPARING, Phase.REPAIRING, Phase.ROUTING, Phase.CHECKPOINTING)
_NEEDING_A_PROMPT = (Phase.STARTING, Phase.COMPOSING, Phase.WORKING, Phase.BACKING_OFF)
_SERVER_STOPS = "The server is stopping. The turn goes on with the next."


def can_resume(t: Transition) -> bool:
    """An agent that keeps its memory in files may have been cut off before it named its conversation."""
    return bool(t.state.note.conversation.resume_token or t.abilities.saves_memory)


def pause_if_unloading(t: Transition, turn: Turn) -> None:
    """At the next safe point. A turn that needs neither a prompt nor a check runs to its end."""
    process = t.state.agent
    if turn.is_prompting:
        if process and process.draining and not process.runs_a_tool and t.now.monotonic >= process.quiet_time:
            _pause(t, turn, _SERVER_STOPS)
    elif turn.phase is Phase.ANSWERED and t.state.is_waiting:  # for work in the background, which ends here
        agent.stop(t)
    elif turn.phase in (Phase.PREPARING, Phase.STARTING, Phase.BACKING_OFF, Phase.PLANNING) or (
        turn.phase is Phase.CHECKING and turn.resource.HasField("check")
    ):
        _pause(t, turn, _SERVER_STOPS)


def cut(t: Transition, turn: Turn) -> None:
    """The server has stopped, or stops now, at no safe point."""
    if turn.stop or turn.is_ending or turn.is_paused:
        return
    turn.cuts += 1
    if turn.is_prompting and not can_resume(t):
        why = "The server stopped while the turn ran, and its agent cannot resume a conversation."
    elif turn.cuts >= _MAX_CUTS:
        why = f"The server stopped {_MAX_CUTS} times while the turn ran, with no progress in between."
    else:
        if turn.phase is Phase.CHECKING and turn.busy:
            t.effects.append(effects.AbortCheck())
        elif not turn.busy:  # else it pauses once the job is done
            _pause(t, turn, "The server stopped. The turn goes on as soon as one can take it up.")
        return
    t.stop_turn(failure(pb.TurnError.SERVER_RESTART, why, retryable=True))


def restarted(t: Transition, turn: Turn, last_seen_ns: int) -> None:
    if turn.phase is Phase.CHECKING and turn.busy and not turn.stop:
        check_was_cut(t, turn)
    turn.busy = False
    cut(t, turn)
    if turn.is_paused and is_ready(t.state, turn):
        turn.resume_by_ns = turn.resume_by_ns or last_seen_ns + _patience_ns(t)
        if t.now.wall_ns > turn.resume_by_ns:
            seconds = f"{t.limits.resume_within_seconds:g} s (limits.resume_within_seconds)"
            t.stop_turn(
                failure(
                    pb.TurnError.SERVER_RESTART,
                    f"No server could go on with the turn within {seconds}.",
                    retryable=True,
                )
            )


def check_was_cut(t: Transition, turn: Turn) -> None:
    message = "The check was cut off, so its result is unknown. It will run again."
    t.notice(pb.Notice.CHECK, message, attempt=turn.checks)
    turn.busy = False


def prepare_correction(t: Transition, request: Request) -> None:
    """An agent that cannot run a call with other arguments is paused, and then asked for the new call."""
    turn, process, resource = t.state.turn, t.state.agent, request.resource
    if request.child_id:
        obstacle = f"It is a child's. Correct it in the session {resource.child_session_id}."
    elif not (isinstance(resource, pb.PermissionRequest) and resource.tool_call.input_json):
        obstacle = "It shows no input_json. Allow it, or deny it."
    elif t.abilities.corrects or not (
        request.waiter and request.item_id
    ):  # or the server itself runs the tool
        return
    elif (
        turn
        and turn.is_prompting
        and process
        and can_resume(t)
        and not (process.runs_a_tool or process.background)
    ):
        _pause(t, turn, "The agent is started again, to make the corrected call.")
        return
    else:
        obstacle = (
            "Its agent would have to be restarted, and has work running or cannot resume. Wait, or deny it."
        )
    raise FailedPrecondition("NOT_CORRECTABLE", f"The call cannot be corrected. {obstacle}")


def park_deadline(state: State) -> float:
    turn, process = state.turn, state.agent
    if not (turn and state.is_waiting and turn.phase in (Phase.WORKING, Phase.PLANNING)):
        return math.inf
    is_occupied = process and (
        process.stopping or process.background or process.runs_a_tool or state.calls.open
    )
    return math.inf if is_occupied or turn.stop else turn.park_time


def tick(t: Transition, tick: inputs.Tick) -> None:
    turn = t.state.turn
    if turn and t.now.monotonic >= park_deadline(t.state):
        turn.park_time = t.now.monotonic + t.limits.park_seconds
        if can_resume(t) and not tick.has_strays:
            _pause(t, turn, "The agent is stopped while the turn waits. An answer starts it again.")


def pausing(t: Transition, turn: Turn) -> None:
    t.run(turn, effects.SaveMemory())


def memory_saved(t: Transition, turn: Turn, saved: inputs.MemorySaved) -> None:
    if saved.snapshot:
        t.writes.append(effects.Note(notes.MID_TURN_SNAPSHOT, notes.encode(saved.snapshot)))
        t.state.note.has_mid_turn_snapshot = turn.memory_saved = True
        t.save_note()
    turn.enter(Phase.PAUSED)


def paused(t: Transition, turn: Turn) -> None:
    if turn.stop:
        turn.close(turn.stop)
        return
    if ready := is_ready(t.state, turn):
        turn.resume_by_ns = turn.resume_by_ns or t.now.wall_ns + _patience_ns(t)
    if not ready or t.state.unloading or t.now.wall_ns < turn.retry_ns:
        slot.release(t)
    elif slot.take(t):
        turn.enter(Phase.PREPARING)


def waits_for_workspace(t: Transition, turn: Turn, result: inputs.Failed) -> bool:
    """Whether the turn was under way on a replica that may yet come back with its files."""
    is_elsewhere = result.error.reason in _OUT_OF_REACH and t.state.note.replica not in ("", t.replica)
    if not (is_elsewhere and turn.phase is Phase.PREPARING and t.now.wall_ns < turn.resume_by_ns):
        return False
    if not turn.retry_ns:
        t.notice(pb.Notice.PAUSED, "The turn waits for the replica that has its workspace.")
    turn.retry_ns = t.now.wall_ns + _WORKSPACE_RETRY_SECONDS * 10**9
    turn.enter(Phase.PAUSED)
    return True


def resume(t: Transition, turn: Turn) -> None:
    """The agent will make the calls that waited again, as new items."""
    denied = [held.item_id for held in t.state.held if held.denied]
    t.writes.append(effects.CloseAllItems(pb.Turn.CANCELLED, denied=denied))
    turn.waiting_items, turn.resume_by_ns, turn.retry_ns = [], 0, 0
    t.notice(pb.Notice.RESUMED, "The turn goes on.")


def is_ready(state: State, turn: Turn) -> bool:
    """Whether a paused turn has something to do."""
    return turn.has_news or not (state.requests or any(task.is_running for task in turn.tasks))


def wake_ns(state: State, turn: Turn) -> int:
    if any(task.is_running and task.link is not Link.ASLEEP for task in turn.tasks):
        return 0
    if is_ready(state, turn):
        return turn.retry_ns
    return min(
        (each.resource.expire_time.ToNanoseconds() or NEVER for each in state.requests.values()),
        default=NEVER,
    )


def _pause(t: Transition, turn: Turn, why: str) -> None:
    if (process := t.state.agent) and turn.is_prompting:
        requests.detach(t, turn.id)
        for call in turn.delegate_calls.values():
            call.waiter = ""
        turn.waiting_items = [item for item, tool in process.tools.items() if tool is Tool.NOT_RUN]
        turn.repeated_calls += len(turn.waiting_items)
        turn.interrupted = True
    if turn.phase in _NEEDING_A_PROMPT:
        turn.resume_phase = Phase.STARTING
        turn.repeats_task |= turn.interrupted or turn.phase is Phase.BACKING_OFF
        turn.outcome = None
    elif turn.phase not in _BEFORE_THE_AGENT:
        turn.resume_phase = turn.phase
    t.notice(pb.Notice.PAUSED, why)
    agent.stop(t)
    turn.enter(Phase.PAUSING)


def _patience_ns(t: Transition) -> int:
    return round(t.limits.resume_within_seconds * 1e9)
