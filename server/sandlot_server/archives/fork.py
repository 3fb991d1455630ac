"""A fork is the log up to a turn's end, with the agent's memory of that moment and the present settings."""

from sandlot import v1 as pb
from sandlot_server.agents.contract import Feature
from sandlot_server.agents.features import require
from sandlot_server.archives import workspace
from sandlot_server.archives.draft import Draft, build, sandbox_like
from sandlot_server.errors import FailedPrecondition, SandlotError
from sandlot_server.scoping import bare, project_of
from sandlot_server.sessions.commands.lifecycle import same_session
from sandlot_server.sessions.driver.inheritance import with_inherited_policies
from sandlot_server.sessions.driver.registry import Registry
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.log.ids import chosen_scoped_id
from sandlot_server.sessions.machine import notes
from sandlot_server.sessions.machine.memory import handover_notice
from sandlot_server.sessions.reading.content import content_ids, load_note, read_whole, scan, session_note
from sandlot_server.sessions.reading.queries import not_found
from sandlot_server.settings import choices
from sandlot_server.settings.validation import apply_project, validate_session
from sandlot_server.store.contract import Kind, Resource, Store


async def fork_session(registry: Registry, request: pb.ForkSessionRequest) -> pb.Session:
    request.id = chosen_scoped_id(project_of(request.session_id), request.id, "ses")
    await registry.exclusively(request.id, lambda: _fork(registry.services, request))
    await registry.recover(request.id)  # work that had outlived its turn does not go on in the fork
    return await registry.services.store.get_session(request.id)


async def _fork(services: Services, request: pb.ForkSessionRequest) -> None:
    store, source_id = services.store, request.session_id
    fingerprint = services.vault.fingerprint(request)
    if await same_session(services, request.id, fingerprint):
        return
    current, source_note = (
        await with_inherited_policies(services, source_id),
        await session_note(store, source_id),
    )
    turn, snapshot = await _fork_point(services, current, source_note, request.turn_id)
    note = notes.SessionNote(
        fingerprint=fingerprint,
        sealed_secrets=source_note.sealed_secrets,
        sealed_masked=source_note.sealed_masked,
        conversation=snapshot.conversation,
        latest_snapshot=turn.latest.turn_id,
    )
    session = pb.Session()
    session.CopyFrom(current)
    for name in ("cwd", "sandbox", "sandbox_id", "parent_session_id", "left_out"):
        session.ClearField(name)
    session.id, session.forked_from = request.id, bare(source_id)
    apply_project(services, session)
    is_local = (await services.workspaces.provider(current.sandbox.provider)).local_workspace
    if current.sandbox.owner_session_id or request.copy_workspace:
        session.sandbox.CopyFrom(sandbox_like(current))
        session.cwd = "" if request.copy_workspace and is_local else current.sandbox.workspace
    else:
        session.sandbox_id = current.sandbox_id

    async with build(services, session, note) as draft:
        with_checkpoints = await workspace.inherit_checkpoints(services, current, session)
        if request.copy_workspace or not (is_local or session.sandbox_id == current.sandbox_id):
            await workspace.copy_files(services, current, session, request.turn_id if is_local else "")
        then = await _copy_history(store, source_id, turn.latest.sequence, draft, with_checkpoints)
        session.usage.CopyFrom(then.usage)
        if request.turn_id:
            _take_agent_of(services, then, session, note)
        elif not source_note.ahead_of_snapshot:
            note.conversation = source_note.conversation
        elif session.agent != snapshot.agent:
            note.conversation = snapshot.conversation.anew(needs_handover=True)
        if session.agent != snapshot.agent:
            notice = handover_notice(session.agent, snapshot.agent)
            (event := pb.Event(notice=notice)).time.GetCurrentTime()
            await draft.add_event(event)


def _take_agent_of(
    services: Services, then: pb.Session, session: pb.Session, note: notes.SessionNote
) -> None:
    """As in a rewind, the agent of that moment must be able to keep the present settings."""
    in_effect, own = (
        {name: getattr(each, name) for name in choices.FIELDS} for each in (then, choices.own(then))
    )
    if choices.restore(session, in_effect, own):
        try:
            validate_session(
                services, session, services.vault.unseal_secrets(note.sealed_secrets), need_keys=False
            )
        except SandlotError as error:
            back_to = choices.describe(choices.of(session))
            raise type(error)(error.reason, f"That turn ran on {back_to}. {error.message}") from None


async def _fork_point(
    services: Services, session: pb.Session, note: notes.SessionNote, turn_id: str
) -> tuple[Resource, notes.Snapshot]:
    store = services.store
    if not turn_id:
        if note.ahead_of_snapshot:  # perhaps by many turns, of an agent whose memory is never saved
            require(services.catalog.get(session.agent), Feature.FORK, "a fork")
        turn_id = note.latest_snapshot
    turn = await store.get_resource(session.id, Kind.TURN, turn_id) if turn_id else None
    if turn_id and turn is None:
        raise not_found(Kind.TURN, turn_id)
    snapshot = await load_note(store, session.id, notes.snapshot_note(turn_id), notes.Snapshot)
    if turn and snapshot and turn.latest.HasField("turn_ended"):
        return turn, snapshot
    require(services.catalog.get(session.agent), Feature.FORK, "a fork")
    if not turn_id:
        raise FailedPrecondition(
            "NO_SNAPSHOT",
            "The agent has no saved memory to fork. Let it finish a turn first, or name an earlier turn.",
        )
    raise FailedPrecondition(
        "NO_SNAPSHOT",
        "The agent's memory was not saved at that point. Fork at a turn that reached the agent and has "
        "ended, other than by a crash of the server.",
    )


async def _copy_history(
    store: Store, source_id: str, until: int, draft: Draft, with_checkpoints: bool
) -> pb.Session:
    """Returns the session as it was at `until`."""
    session, later_turns, contents = pb.Session(), set[str](), set[str]()
    async for stored in scan(store, source_id, 0, until):
        event = pb.Event.FromString(stored.data)
        if event.HasField("turn_queued"):
            turn = await store.get_resource(source_id, Kind.TURN, event.turn_id)
            if not (turn and turn.latest.HasField("turn_ended") and turn.latest.sequence <= until):
                later_turns.add(event.turn_id)
        if event.turn_id in later_turns:
            continue
        if event.HasField("session_updated"):
            session.CopyFrom(event.session_updated)
        elif event.HasField("usage_updated"):
            session.usage.CopyFrom(event.usage_updated.session)
        needed = set(content_ids(event))
        await draft.add_event(event)
        if with_checkpoints and event.HasField("session_rewound"):
            name = notes.rewind_note(event.session_rewound.id)
            if rewind := await load_note(store, source_id, name, notes.RewindNote):
                rewind.sequence = draft.sequence
                await draft.add_note(name, notes.encode(rewind))
        if event.HasField("turn_ended"):
            await _copy_restore_points(store, source_id, event.turn_id, draft, with_checkpoints)
            name = notes.snapshot_note(event.turn_id)
            if snapshot := await load_note(store, source_id, name, notes.Snapshot):
                await draft.add_note(name, notes.encode(snapshot))
                needed.update(*snapshot.files.values())
        for content_id in needed - contents:
            await draft.add_content(content_id, await read_whole(store, source_id, content_id))
        contents |= needed
    return session


async def _copy_restore_points(
    store: Store, source_id: str, turn_id: str, draft: Draft, with_checkpoints: bool
) -> None:
    """What a rewind to that turn, or a copy of its files, needs."""
    before, after = notes.before_note(turn_id), notes.after_note(turn_id)
    if point := await load_note(store, source_id, before, notes.RestorePoint):
        point.checkpoint = point.checkpoint if with_checkpoints else ""
        await draft.add_note(before, notes.encode(point))
    if with_checkpoints and (checkpoint := await store.get_note(source_id, after)):
        await draft.add_note(after, checkpoint)
