"""What a turn leaves in the agent's memory, when that is not simply all that happened.

An agent sends its whole history with every call, so one input that the model refuses would fail all later
turns. Its memory therefore goes back to before that turn, and the next prompt tells it the rest as text.
A compaction leaves only its summary. Neither needs anything of an adapter.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from sandlot import v1 as pb
from sandlot_server.models.relay.calls import Call
from sandlot_server.sessions.machine import agent, effects, inputs, memory, notes
from sandlot_server.sessions.machine.state import COMPLETED, Outcome, Turn
from sandlot_server.sessions.machine.transition import Transition
from sandlot_server.sessions.machine.turn import retrying


def after_prompt(t: Transition, turn: Turn, outcome: Outcome) -> None:
    turn.refusal = outcome if _refuses_input(outcome, t.state.calls.latest) else None
    conversation = t.state.note.conversation
    if outcome == COMPLETED and (conversation.needs_handover or conversation.untold_turns):
        conversation.needs_handover, conversation.untold_turns = False, ()
        t.save_note()


def diagnosing(t: Transition, turn: Turn) -> None:
    """What the model refused may be older than this turn."""
    assert turn.outcome and turn.earlier
    earlier, refusal = turn.earlier.conversation, turn.refusal
    if refusal and earlier.begun and not (turn.as_text or turn.stop):
        has_images = any(each.media_type.startswith("image/") for each in turn.resource.attachments)
        overflow = refusal.error and refusal.error.kind == pb.TurnError.CONTEXT_OVERFLOW
        if overflow or earlier.untold_turns or (_blames_an_image(refusal) and not has_images):
            t.run(turn, effects.ReadItems())
            return
    turn.close(turn.outcome)


def try_as_text(t: Transition, turn: Turn, items: inputs.ItemsRead) -> None:
    assert turn.outcome and turn.earlier
    if turn.stop or any(map(_is_the_models, items.of_turn)):
        turn.close(turn.outcome)
        return
    message = "The model refused the request. It is sent again with the earlier turns as shortened text."
    t.notice(pb.Notice.INFO, message)
    agent.stop(t)
    # A turn that was cut short can have left an input that no model has accepted yet.
    earlier = turn.earlier.conversation
    suspects = _unanswered([it for it in items.recent if it.turn_id not in (turn.id, *earlier.untold_turns)])
    turn.as_text = replace(earlier.anew(needs_handover=True), left_out=(*earlier.left_out, *suspects))
    memory.use(t, replace(turn.as_text), "")
    retrying.try_again(turn)


def after_compaction(t: Transition, turn: Turn) -> None:
    assert turn.earlier
    if turn.outcome == COMPLETED:
        t.add_item(compaction=pb.Compaction())
        shorter = t.state.note.conversation.anew(needs_handover=True)
        _replace(t, turn, replace(shorter, summary_item=turn.summary_item), "")
    else:
        earlier = turn.earlier.conversation
        _go_back(t, turn, replace(earlier, left_out=(*earlier.left_out, turn.id)))


def after_refusal(t: Transition, turn: Turn, items: Sequence[pb.Item]) -> None:
    assert turn.earlier
    earlier, answered = turn.earlier.conversation, any(map(_is_the_models, items))
    if turn.as_text and answered:
        message = "The model refuses the agent's own memory, so it goes on with the conversation as text."
        t.notice(pb.Notice.CONTEXT_LOST, message)
        if not turn.refusal:
            return
        earlier = turn.as_text
    left_out = earlier.left_out
    if turn.refusal:
        message = "The model refused an input of this turn. The agent forgets it, and remembers the rest."
        t.notice(pb.Notice.INPUT_DROPPED, message)
        if not _blames_an_image(turn.refusal):  # a record has no images anyway
            # A first call also had the record of earlier refused turns, which may be the cause.
            left_out += (*_unanswered(items), *(() if answered else earlier.untold_turns))
    _go_back(t, turn, replace(earlier, left_out=left_out, untold_turns=(*earlier.untold_turns, turn.id)))


def _go_back(t: Transition, turn: Turn, earlier: notes.Conversation) -> None:
    assert turn.earlier
    same_agent = turn.earlier.settings["agent"] == t.state.session.agent
    if not earlier.begun:
        _replace(t, turn, replace(earlier, resume_token=""), "")
    elif same_agent and not t.abilities.forks:
        # It has no snapshots. If its memory is refused, the next turn goes on without it.
        if turn.as_text:
            agent.stop(t)
        t.state.note.conversation = earlier
        t.save_note()
    elif same_agent and turn.earlier.latest_snapshot:
        _replace(t, turn, earlier, turn.earlier.latest_snapshot)
    else:
        message = "The agent's own memory cannot be taken back. It gets the conversation as text."
        t.notice(pb.Notice.CONTEXT_LOST, message)
        _replace(t, turn, earlier.anew(needs_handover=True), "")


def _replace(t: Transition, turn: Turn, conversation: notes.Conversation, snapshot_turn: str) -> None:
    agent.stop(t)
    memory.use(t, conversation, snapshot_turn)
    turn.memory_replaced = True


def _refuses_input(outcome: Outcome, latest: Call | None) -> bool:
    error = outcome.error or pb.TurnError()
    if error.kind == pb.TurnError.PROVIDER and not error.retryable:
        return latest is None or latest.status in (200, 400, 415, 422)  # a stream can turn into an error
    return error.kind == pb.TurnError.CONTEXT_OVERFLOW or outcome.stop_reason == pb.Turn.REFUSED


def _blames_an_image(outcome: Outcome) -> bool:
    return bool(outcome.error and "image" in outcome.error.message.lower())


def _is_the_models(item: pb.Item) -> bool:
    said = item.HasField("agent_message") or item.HasField("reasoning")
    return item.HasField("tool_call") or (said and item.status != pb.Item.FAILED)


def _unanswered(items: Sequence[pb.Item]) -> list[str]:
    """The prompts and tool calls that the refused call may have been the first to send."""
    found: list[str] = []
    called = False
    for item in reversed(items):
        if item.HasField("tool_call") or (item.HasField("user_message") and not called):
            found.append(item.id)
            called |= item.HasField("tool_call")
        elif _is_the_models(item):
            break
    return found
