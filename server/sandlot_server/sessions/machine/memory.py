"""What the agent remembers: which conversation it resumes, and which snapshot stands behind that."""

from msgspec.structs import replace

from sandlot import v1 as pb
from sandlot_server.sessions.machine import inputs, notes
from sandlot_server.sessions.machine.state import State
from sandlot_server.sessions.machine.transition import Transition
from sandlot_server.settings import choices


def restore_point(state: State, checkpoint: str = "") -> notes.RestorePoint:
    session, note = state.session, state.note
    in_effect = {name: getattr(session, name) for name in notes.AGENT_SETTINGS}
    own = session.own_choice if session.HasField("own_choice") else choices.of(session)
    own_settings = {name: getattr(own, name) for name in notes.AGENT_SETTINGS}
    snapshot = "" if note.ahead_of_snapshot else note.latest_snapshot
    return notes.RestorePoint(checkpoint, in_effect, replace(note.conversation), snapshot, own_settings)


def use(t: Transition, conversation: notes.Conversation, snapshot_turn: str) -> None:
    """From the agent's next start, its memory is that turn's snapshot, or empty."""
    note = t.state.note
    note.conversation, note.latest_snapshot = conversation, snapshot_turn
    note.stale_home, note.ahead_of_snapshot, note.has_mid_turn_snapshot = True, False, False
    t.save_note()


def lose(t: Transition, reason: str) -> None:
    message = f"The agent's own memory could not be restored ({reason}). It gets the conversation as text."
    t.notice(pb.Notice.CONTEXT_LOST, message)
    t.state.note.conversation = t.state.note.conversation.anew(needs_handover=True)
    t.save_note()


def hand_over(t: Transition, previous_agent: str) -> None:
    """After a change that may have swapped the session's agent."""
    state, conversation = t.state, t.state.note.conversation
    if state.session.agent == previous_agent:
        return
    has_history = conversation.begun or conversation.needs_handover
    state.note.conversation = conversation.anew(needs_handover=has_history)
    t.save_note()
    if has_history:
        t.emit(state.turn_id, notice=handover_notice(state.session.agent, previous_agent))


def handover_notice(agent: str, previous_agent: str) -> pb.Notice:
    message = (
        f"{agent} takes over from {previous_agent}. It gets a hand-over of the latest "
        "part of the conversation as text, which is not native memory."
    )
    return pb.Notice(kind=pb.Notice.HANDOVER, message=message)


def remember(t: Transition, given: inputs.Remember) -> None:
    if t.state.note.conversation.resume_token != given.resume_token:
        t.state.note.conversation.resume_token = given.resume_token
        t.save_note()


def home_cleared(t: Transition, _: inputs.HomeCleared) -> None:
    if t.state.agent and not t.state.agent.stopping:  # else it may have gone stale again since
        t.state.note.stale_home = False
        t.save_note()


def home_restored(t: Transition, _: inputs.HomeRestored) -> None:
    note = t.state.note
    is_resuming = t.state.turn and t.state.turn.prompted  # and so is told what it has missed
    if note.ahead_of_snapshot and note.conversation.begun and not is_resuming:
        message = (
            f"The agent's memory was last saved at the end of the turn {note.latest_snapshot}, and "
            "it does not remember what came after. Tell it what it needs to know of that."
        )
        t.notice(pb.Notice.WARNING, message)
        note.ahead_of_snapshot = False
        t.save_note()
