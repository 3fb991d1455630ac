"""Takes back what turns did to the files, and the agent's memory of them. The log only grows."""

from collections.abc import Sequence
from contextlib import AsyncExitStack

import msgspec

from sandlot import v1 as pb
from sandlot_server.agents.contract import Feature
from sandlot_server.agents.features import support
from sandlot_server.errors import AlreadyExists, FailedPrecondition, InvalidArgument, NotFound, SandlotError
from sandlot_server.sessions.commands.diff import page_of
from sandlot_server.sessions.driver.registry import Registry
from sandlot_server.sessions.driver.rewind_locks import Folder
from sandlot_server.sessions.live_session import LiveSession
from sandlot_server.sessions.log.ids import chosen_id
from sandlot_server.sessions.machine import notes
from sandlot_server.sessions.reading.content import resources
from sandlot_server.sessions.reading.queries import not_found
from sandlot_server.sessions.reading.timeline import Timeline
from sandlot_server.sessions.state import SessionState
from sandlot_server.settings import choices, validation
from sandlot_server.store.contract import Kind
from sandlot_server.workspaces.checkpoints import Move, NoCheckpoint

Request = pb.RewindSessionRequest | pb.PreviewRewindRequest

_MAX_CONFLICTS = 1000
_NAMED_CONFLICTS = 10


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

    target, since = await _settle_target(state, request)
    await store.check_room()
    rewind = pb.Rewind(id=request.id, turn_id=request.turn_id, undo_id=request.undo_id)
    # If there is a note, a crash came in the middle, and the first attempt has what was there.
    note = note or notes.RewindNote(fingerprint, live.agent.checkpoints.moment(), state.log.last_sequence)
    async with AsyncExitStack() as locks:
        if _keeps_files(request, target):
            await live.dismiss_agent()
            note.replaced = live.agent.checkpoints.moment()
        else:
            _check_checkpoint(state, target)
            folder = await _folder_of(state)
            await locks.enter_async_context(state.services.rewind_locks.hold(state.session, folder))
            _check_alone(registry, folder)
            rewind.file_changes.extend(await _restore_files(live, request, note))
            rewind.conflicts.extend(note.conflicts)
        rewind.forgotten_turn_ids.extend(await _forgotten(state, target, since))
        _restore_memory(state, target, tuple(rewind.forgotten_turn_ids))
        event = state.log.emit(session_rewound=rewind)
        note.sequence, note.done = event.sequence, True
        state.log.note(name, notes.encode(note))
    return event.session_rewound


async def preview_rewind(live: LiveSession, request: pb.PreviewRewindRequest) -> pb.RewindPreview:
    state = live.state
    target, since = await _settle_target(state, request)
    session, swaps = _session_at(state, target)
    preview = pb.RewindPreview(
        forgotten_turn_ids=await _forgotten(state, target, since),
        swaps_agent=swaps,
        agent_choice=choices.of(session),
    )
    if not _keeps_files(request, target):
        _check_checkpoint(state, target)
        repository = await live.agent.checkpoints.repository()
        plan = await repository.plan(await _moves(state, request))
        page = await page_of(repository, plan.move, request, state.log.masker, permissions=True)
        preview.file_changes.extend(page.file_changes)
        preview.conflicts.extend(map(state.log.masker.text, plan.conflicts[:_MAX_CONFLICTS]))
        preview.next_page_token = page.next_page_token
    return preview


async def _restore_files(
    live: LiveSession, request: pb.RewindSessionRequest, note: notes.RewindNote
) -> list[pb.FileChange]:
    """The plan is stored before any file is touched, so that a retry finishes it and an undo reverses it."""
    state, repository = live.state, await live.agent.checkpoints.repository()
    if request.force:  # else not yet, since a rewind that is refused must leave the agent's work running
        await live.dismiss_agent()
    if not note.restored:
        plan = await repository.plan(await _moves(state, request))
        if not request.force:
            _refuse(state, plan.conflicts)
        await live.dismiss_agent()
        note.replaced = live.agent.checkpoints.moment(plan.move[0])
        note.restored, note.conflicts = plan.move[1], plan.conflicts[:_MAX_CONFLICTS]
        state.log.note(notes.rewind_note(request.id), notes.encode(note))
        await state.log.committed()
    await live.dismiss_agent()
    move = note.replaced.checkpoint, note.restored
    # First, so that nothing can fail between the files' going back and the memory's.
    changes = await repository.changes(move, permissions=True)
    _refuse(state, await repository.apply(move))
    return changes


def _refuse(state: SessionState, conflicts: Sequence[str]) -> None:
    if conflicts:
        named = ", ".join(f"{state.log.masker.text(path)!r:.120}" for path in conflicts[:_NAMED_CONFLICTS])
        more = len(conflicts) - _NAMED_CONFLICTS
        raise FailedPrecondition(
            "REWIND_CONFLICT",
            f"Nothing was rewound, because later work conflicts in {named}"
            f"{f' and {more:,} more files' if more > 0 else ''}. Set force to put the earlier files back all "
            "the same, which can be undone, or keep_files to rewind only the agent's memory.",
        )


async def _moves(state: SessionState, request: Request) -> list[Move]:
    store = state.services.store
    await state.log.committed()
    timeline = await Timeline.read(store, await store.get_session(state.session.id))
    if request.turn_id:
        return await timeline.moves_back_to(request.turn_id)
    undone = await notes.load(store, state.session.id, notes.rewind_note(request.undo_id), notes.RewindNote)
    assert undone
    return await timeline.moves_to_undo(request.undo_id, undone)


async def _forgotten(state: SessionState, target: notes.Moment, since: int) -> list[str]:
    later = [
        turn.latest.turn_id
        async for turn in resources(state.services.store, state.session.id, Kind.TURN)
        if turn.latest.sequence > since and turn.latest.turn_ended.HasField("start_time")
    ]
    return [*target.conversation.forgotten_turns, *later]


def _keeps_files(request: Request, target: notes.Moment) -> bool:
    """A rewind that kept the files replaced none, so its undoing brings back none."""
    return request.keep_files or bool(request.undo_id and not target.checkpoint)


async def _settle_target(state: SessionState, request: Request) -> tuple[notes.Moment, int]:
    _check_possible(state, request)
    target, since = await _find_target(state, request)
    _check_settings(state, target)
    return target, since


def _check_possible(state: SessionState, request: Request) -> None:
    if bool(request.turn_id) == bool(request.undo_id):
        raise InvalidArgument("BAD_REWIND", "Give either `turn_id` or `undo_id`.")
    if state.session.sandbox.owner_session_id != state.session.id:
        raise FailedPrecondition(
            "SANDBOX_SHARED", "The sandbox is shared, so a rewind could undo others' work. Fork the session."
        )
    if state.running or state.queue:
        raise FailedPrecondition("SESSION_BUSY", "A turn is running. Wait for it to end, or cancel it.")


async def _find_target(state: SessionState, request: Request) -> tuple[notes.Moment, int]:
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


def _session_at(state: SessionState, moment: notes.Moment) -> tuple[pb.Session, bool]:
    """A copy with the agent of that moment, and whether that is another."""
    session = pb.Session()
    session.CopyFrom(state.session)
    return session, choices.restore(session, moment.settings, moment.own_settings)


def _check_settings(state: SessionState, moment: notes.Moment) -> None:
    """The agent of that moment must be able to keep what has been set since, such as a permission rule."""
    session, swaps = _session_at(state, moment)
    if not swaps:
        return
    try:
        validation.settle_session(state.services, session, state.secrets())
    except SandlotError as error:
        back_to = choices.describe(choices.of(session))
        raise type(error)(error.reason, f"The rewind would go back to {back_to}. {error.message}") from None


def _check_checkpoint(state: SessionState, moment: notes.Moment) -> None:
    if not moment.checkpoint:
        raise NoCheckpoint(
            "The workspace was not checkpointed at that moment. Set keep_files to rewind only the agent's "
            f"memory. {state.session.checkpoints_off}".strip()
        )


async def _folder_of(state: SessionState) -> Folder:
    sandbox = state.session.sandbox
    return Folder(sandbox, (await state.services.workspaces.provider(sandbox.provider)).local_workspace)


def _check_alone(registry: Registry, folder: Folder) -> None:
    for other in (live.state for live in registry.live_sessions()):  # a child or a fork, say
        if folder.is_used_by(other.session) and (other.running or other.queue):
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
