"""Takes a session's files and its agent's memory back to an earlier moment. The log only grows."""

import msgspec

from sandlot import v1 as pb
from sandlot_server.agents.contract import Feature
from sandlot_server.errors import AlreadyExists, FailedPrecondition, InvalidArgument, NotFound, SandlotError
from sandlot_server.sessions import notes
from sandlot_server.sessions.commands import settings
from sandlot_server.sessions.features import support
from sandlot_server.sessions.ids import chosen_id
from sandlot_server.sessions.live_session import LiveSession
from sandlot_server.sessions.reading.content import resources
from sandlot_server.sessions.reading.queries import not_found
from sandlot_server.sessions.registry import Registry
from sandlot_server.sessions.state import SessionState
from sandlot_server.sessions.strategy import choices
from sandlot_server.store.contract import Kind
from sandlot_server.workspaces.checkpoints.git import NoCheckpoint


async def rewind_session(
    registry: Registry, live: LiveSession, request: pb.RewindSessionRequest
) -> pb.Rewind:
    state, store = live.state, live.state.services.store
    request.id = chosen_id(request.id, "rewind")
    fingerprint, name = state.services.vault.fingerprint(request), notes.rewind_note(request.id)
    note = await notes.load(store, state.session.id, name, notes.RewindNote)
    if note and note.fingerprint != fingerprint:
        raise AlreadyExists(
            "REWIND_EXISTS", f"There is already another rewind {request.id!r}. Use another id."
        )
    if note and note.done:
        [stored] = await store.read(state.session.id, note.sequence - 1, 1, 1)
        return pb.Event.FromString(stored.data).session_rewound

    _check_possible(state, request)
    target, since = await _find_target(state, request)
    _check_settings(state, target)
    # A rewind that kept the files replaced none, so its undoing brings back none.
    keep_files = request.keep_files or bool(request.undo_id and not target.checkpoint)
    if not keep_files:
        _check_files(registry, state, target)
    await store.check_room()
    await live.dismiss_agent()
    rewind = pb.Rewind(id=request.id, turn_id=request.turn_id, undo_id=request.undo_id)
    repository = None if keep_files else await live.agent.checkpoints.repository()
    now = await repository.take(also=target.checkpoint) if repository else ""
    if note is None:  # else a crash came in the middle, and the first attempt has what was there
        note = notes.RewindNote(fingerprint, live.agent.checkpoints.moment(now), state.log.last_sequence)
        state.log.note(name, notes.encode(note))
        await state.log.committed()
    if repository:
        # First, so that nothing can fail between the files' going back and the memory's.
        changes = await repository.changes(note.replaced.checkpoint, target.checkpoint)
        spared = await repository.restore(target.checkpoint)
        rewind.file_changes.extend(change for change in changes if change.path not in spared)

    later = [
        turn.latest.turn_id
        async for turn in resources(store, state.session.id, Kind.TURN)
        if turn.latest.sequence > since and turn.latest.turn_ended.HasField("start_time")
    ]
    rewind.forgotten_turn_ids.extend([*target.conversation.forgotten_turns, *later])
    _restore_memory(state, target, tuple(rewind.forgotten_turn_ids))
    event = state.log.emit(session_rewound=rewind)
    note.sequence, note.done = event.sequence, True
    state.log.note(name, notes.encode(note))
    return event.session_rewound


def _check_possible(state: SessionState, request: pb.RewindSessionRequest) -> None:
    if bool(request.turn_id) == bool(request.undo_id):
        raise InvalidArgument("BAD_REWIND", "Give either `turn_id` or `undo_id`.")
    if state.session.sandbox.owner_session_id != state.session.id:
        raise FailedPrecondition(
            "SANDBOX_SHARED", "The sandbox is shared, so a rewind could undo others' work. Fork the session."
        )
    if state.running or state.queue:
        raise FailedPrecondition("SESSION_BUSY", "A turn is running. Wait for it to end, or cancel it.")


async def _find_target(state: SessionState, request: pb.RewindSessionRequest) -> tuple[notes.Moment, int]:
    """The moment, and a sequence such that the turns that ended after it came after that moment."""
    store, session_id = state.services.store, state.session.id
    if request.undo_id:
        undone = await notes.load(store, session_id, notes.rewind_note(request.undo_id), notes.RewindNote)
        if undone is None:
            raise NotFound(
                "REWIND_NOT_FOUND", f"The session has no rewind {request.undo_id[:200]!r}. Check the id."
            )
        moment, since = undone.replaced, undone.sequence
    else:
        if (turn := await store.get_resource(session_id, Kind.TURN, request.turn_id)) is None:
            raise not_found(Kind.TURN, request.turn_id)
        found = await notes.load(store, session_id, notes.before_note(request.turn_id), notes.Moment)
        if found is None:
            raise NoCheckpoint("That turn never ran in this session. Rewind to one that did.")
        moment, since = found, turn.latest.sequence - 1
    return moment, since


def _check_settings(state: SessionState, moment: notes.Moment) -> None:
    """The agent of that moment must be able to keep what has been set since, such as a permission rule."""
    session = pb.Session()
    session.CopyFrom(state.session)
    if not choices.restore(session, moment.settings, moment.own_settings):
        return
    try:
        settings.settle_session(state.services, session, state.secrets())
    except SandlotError as error:
        back_to = choices.describe(choices.of(session))
        raise type(error)(error.reason, f"The rewind would go back to {back_to}. {error.message}") from None


def _check_files(registry: Registry, state: SessionState, moment: notes.Moment) -> None:
    if not moment.checkpoint:
        raise NoCheckpoint(
            "The workspace was not checkpointed at that moment. Set keep_files to rewind only the agent's "
            f"memory. {state.session.checkpoints_off}".strip()
        )
    for other in (live.state for live in registry.live_sessions()):  # a child or a fork, say
        if other.session.cwd == state.session.cwd and (other.running or other.queue):
            raise FailedPrecondition(
                "SESSION_BUSY",
                f"The session {other.session.id!r} has a turn in the same workspace. Wait for it to end, or "
                "set keep_files.",
            )


def _restore_memory(state: SessionState, moment: notes.Moment, forgotten: tuple[str, ...]) -> None:
    conversation = msgspec.structs.replace(moment.conversation, forgotten_turns=forgotten)
    if choices.restore(state.session, moment.settings, moment.own_settings):
        state.publish()
    if not conversation.begun:
        conversation.resume_token = ""
    elif not moment.latest_snapshot or support(state.adapter)[Feature.FORK] == pb.Agent.UNSUPPORTED:
        conversation = conversation.anew(needs_handover=True)
        message = "The agent's own memory cannot be rewound. It gets the conversation up to then as text."
        state.log.notice("", pb.Notice.CONTEXT_LOST, message)
    state.note.conversation, state.note.latest_snapshot = conversation, moment.latest_snapshot
    state.note.stale_home, state.note.ahead_of_snapshot = True, False
    state.save_note()
