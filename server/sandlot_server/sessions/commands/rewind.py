"""Plans a rewind of the files and of the agent's memory, which the machine then carries out."""

from contextlib import AsyncExitStack

from sandlot import v1 as pb
from sandlot_server.errors import AlreadyExists, FailedPrecondition, InvalidArgument, NotFound, SandlotError
from sandlot_server.sessions.commands.diff import page_of
from sandlot_server.sessions.driver.driver import Driver
from sandlot_server.sessions.driver.registry import Registry
from sandlot_server.sessions.driver.rewind_locks import Folder
from sandlot_server.sessions.log.ids import chosen_id
from sandlot_server.sessions.machine import inputs, notes
from sandlot_server.sessions.machine.memory import restore_point
from sandlot_server.sessions.machine.rewind import require_idle
from sandlot_server.sessions.machine.state import Rewind
from sandlot_server.sessions.reading.content import load_note, resources
from sandlot_server.sessions.reading.queries import not_found
from sandlot_server.sessions.reading.timeline import Timeline
from sandlot_server.settings import choices, validation
from sandlot_server.store.contract import Kind
from sandlot_server.workspaces.checkpoints import Move, NoCheckpoint

Request = pb.RewindSessionRequest | pb.PreviewRewindRequest

_MAX_CONFLICTS = 1000


async def rewind_session(registry: Registry, driver: Driver, request: pb.RewindSessionRequest) -> pb.Rewind:
    services, store = driver.services, driver.services.store
    request.id = chosen_id(request.id, "rewind")
    fingerprint, name = services.vault.fingerprint(request), notes.rewind_note(request.id)
    note = await load_note(store, driver.id, name, notes.RewindNote)
    if note and note.fingerprint != fingerprint:
        raise AlreadyExists(
            "REWIND_EXISTS", f"There is already another rewind {request.id!r}. Use another id."
        )
    if not (note and note.done):
        target, since = await _checked_target(driver, request)
        await store.check_room()
        event = pb.Rewind(id=request.id, turn_id=request.turn_id, undo_id=request.undo_id)
        event.forgotten_turn_ids.extend(await _forgotten(driver, target, since))
        # If there is a note, an earlier attempt failed in the middle, and that has what was there.
        note = note or notes.RewindNote(fingerprint, restore_point(driver.state), driver.log.last_sequence)
        async with AsyncExitStack() as locks:
            if not _keeps_files(request, target):
                _check_checkpoint(driver, target)
                hold = services.rewind_locks.hold(driver.state.session, services.workspaces)
                _check_alone(registry, await locks.enter_async_context(hold))
                event.file_changes.extend(await _plan_files(driver, request, note))
                event.conflicts.extend(note.conflicts)
            if error := await driver.ask(name, inputs.BeginRewind(Rewind(event, note, target))):
                raise error
        note = await load_note(store, driver.id, name, notes.RewindNote)
    assert note
    [stored] = await store.read(driver.id, note.sequence - 1, 1, 1)
    return pb.Event.FromString(stored.data).session_rewound


async def preview_rewind(driver: Driver, request: pb.PreviewRewindRequest) -> pb.RewindPreview:
    target, since = await _checked_target(driver, request)
    session, swaps = _session_at(driver, target)
    preview = pb.RewindPreview(
        forgotten_turn_ids=await _forgotten(driver, target, since),
        swaps_agent=swaps,
        agent_choice=choices.of(session),
    )
    if not _keeps_files(request, target):
        _check_checkpoint(driver, target)
        repository = await driver.checkpoints.repository()
        plan = await repository.plan(await _moves(driver, request))
        page = await page_of(repository, plan.move, request, driver.log.masker, permissions=True)
        preview.file_changes.extend(page.file_changes)
        preview.conflicts.extend(map(driver.log.masker.text, plan.conflicts[:_MAX_CONFLICTS]))
        preview.next_page_token = page.next_page_token
    return preview


async def _plan_files(
    driver: Driver, request: pb.RewindSessionRequest, note: notes.RewindNote
) -> list[pb.FileChange]:
    """Puts the plan into the note. It touches no file."""
    repository = await driver.checkpoints.repository()
    if request.force:  # else not yet, since a rewind that is refused must leave the agent's work running
        await driver.suspend()
    if not note.restored:
        plan = await repository.plan(await _moves(driver, request))
        if not request.force:
            driver.checkpoints.refuse_conflicts(plan.conflicts)
        note.replaced = restore_point(driver.state, plan.move[0])
        note.restored, note.conflicts = plan.move[1], plan.conflicts[:_MAX_CONFLICTS]
    return await repository.changes((note.replaced.checkpoint, note.restored), permissions=True)


async def _moves(driver: Driver, request: Request) -> list[Move]:
    store = driver.services.store
    await driver.log.committed()
    timeline = await Timeline.read(store, await store.get_session(driver.id))
    if request.turn_id:
        return await timeline.moves_back_to(request.turn_id)
    undone = await load_note(store, driver.id, notes.rewind_note(request.undo_id), notes.RewindNote)
    assert undone
    return await timeline.moves_to_undo(request.undo_id, undone)


async def _forgotten(driver: Driver, target: notes.RestorePoint, since: int) -> list[str]:
    later = [
        turn.latest.turn_id
        async for turn in resources(driver.services.store, driver.id, Kind.TURN)
        if turn.latest.sequence > since and turn.latest.turn_ended.HasField("start_time")
    ]
    return [*target.conversation.forgotten_turns, *later]


def _keeps_files(request: Request, target: notes.RestorePoint) -> bool:
    """A rewind that kept the files replaced none, so its undoing brings back none."""
    return request.keep_files or bool(request.undo_id and not target.checkpoint)


async def _checked_target(driver: Driver, request: Request) -> tuple[notes.RestorePoint, int]:
    _check_possible(driver, request)
    target, since = await _find_target(driver, request)
    _check_settings(driver, target)
    return target, since


def _check_possible(driver: Driver, request: Request) -> None:
    if bool(request.turn_id) == bool(request.undo_id):
        raise InvalidArgument("BAD_REWIND", "Give either `turn_id` or `undo_id`.")
    if driver.state.session.sandbox.owner_session_id != driver.id:
        raise FailedPrecondition(
            "SANDBOX_SHARED", "The sandbox is shared, so a rewind could undo others' work. Fork the session."
        )
    require_idle(driver.state)


async def _find_target(driver: Driver, request: Request) -> tuple[notes.RestorePoint, int]:
    """The moment, and a sequence such that the turns that ended after it came after that moment."""
    store, session_id = driver.services.store, driver.id
    if request.undo_id:
        undone = await load_note(store, session_id, notes.rewind_note(request.undo_id), notes.RewindNote)
        if undone is None:
            raise NotFound(
                "REWIND_NOT_FOUND", f"The session has no rewind {request.undo_id[:200]!r}. Check the id."
            )
        point, since = undone.replaced, undone.sequence
    else:
        if (turn := await store.get_resource(session_id, Kind.TURN, request.turn_id)) is None:
            raise not_found(Kind.TURN, request.turn_id)
        found = await load_note(store, session_id, notes.before_note(request.turn_id), notes.RestorePoint)
        if found is None:
            raise NoCheckpoint("That turn never ran in this session. Rewind to one that did.")
        point, since = found, turn.latest.sequence - 1
    return point, since


def _session_at(driver: Driver, point: notes.RestorePoint) -> tuple[pb.Session, bool]:
    """A copy with the agent of that moment, and whether that is another."""
    session = pb.Session()
    session.CopyFrom(driver.state.session)
    return session, choices.restore(session, point.settings, point.own_settings)


def _check_settings(driver: Driver, point: notes.RestorePoint) -> None:
    """The agent of that moment must be able to keep what has been set since, such as a permission rule."""
    session, swaps = _session_at(driver, point)
    if not swaps:
        return
    try:
        validation.validate_session(driver.services, session, driver.secrets())
    except SandlotError as error:
        back_to = choices.describe(choices.of(session))
        raise type(error)(error.reason, f"The rewind would go back to {back_to}. {error.message}") from None


def _check_checkpoint(driver: Driver, point: notes.RestorePoint) -> None:
    if not point.checkpoint:
        raise NoCheckpoint(
            "The workspace was not checkpointed at that moment. Set keep_files to rewind only the agent's "
            f"memory. {driver.state.session.checkpoints_off}".strip()
        )


def _check_alone(registry: Registry, folder: Folder) -> None:
    for other in (each.state for each in registry.drivers()):  # a child or a fork, say
        if other.is_busy and folder.is_shared_with(other.session):
            raise FailedPrecondition(
                "SESSION_BUSY",
                f"The session {other.session.id!r} has a turn in the same workspace. Wait for it to end, or "
                "set keep_files.",
            )
