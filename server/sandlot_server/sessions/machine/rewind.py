"""Takes back files and the agent's memory together. The plan is stored first, so a restart finishes it."""

from msgspec.structs import replace

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition
from sandlot_server.sessions.machine import agent, effects, inputs, memory, notes
from sandlot_server.sessions.machine.state import Rewind, State
from sandlot_server.sessions.machine.transition import Transition
from sandlot_server.settings import choices


def require_idle(state: State) -> None:
    if state.is_busy or state.rewind:
        raise FailedPrecondition("SESSION_BUSY", "A turn is running. Wait for it to end, or cancel it.")


def begin(t: Transition, command: inputs.BeginRewind) -> None:
    require_idle(t.state)
    t.state.rewind = rewind = command.rewind
    t.state.agent_wanted = False
    t.writes.append(effects.Note(notes.rewind_note(rewind.event.id), notes.encode(rewind.note)))
    agent.stop(t)


def advance(t: Transition, rewind: Rewind) -> None:
    if t.state.agent or rewind.busy:
        return
    if rewind.note.restored:
        rewind.busy = True
        t.effects.append(effects.RestoreFiles())
    else:  # it keeps the files
        files_restored(t, inputs.FilesRestored())


def files_restored(t: Transition, result: inputs.FilesRestored) -> None:
    state, rewind = t.state, t.state.rewind
    assert rewind
    state.rewind, state.agent_wanted = None, False
    t.effects.append(effects.Reply(notes.rewind_note(rewind.event.id), result.error))
    if result.error:
        t.notice(pb.Notice.WARNING, f"The rewind {rewind.event.id} was not finished. {result.error.message}")
        return
    target = rewind.target
    conversation = replace(target.conversation, forgotten_turns=tuple(rewind.event.forgotten_turn_ids))
    t.settings_changed |= choices.restore(state.session, target.settings, target.own_settings)
    if not conversation.begun:
        conversation.resume_token = ""
    elif not (target.latest_snapshot and t.abilities.forks):
        conversation = conversation.anew(needs_handover=True)
        message = "The agent's own memory cannot be rewound. It gets the conversation up to then as text."
        t.notice(pb.Notice.CONTEXT_LOST, message)
    memory.use(t, conversation, target.latest_snapshot)
    t.writes.append(effects.EmitRewind(rewind.event, replace(rewind.note, done=True)))
