"""Commands on a session as a whole: create, update, suspend and delete."""

from collections.abc import Sequence
from contextlib import suppress

import msgspec

from sandlot import v1 as pb
from sandlot_server.errors import (
    AlreadyExists,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    SandlotError,
)
from sandlot_server.sessions.delegation import inheritance
from sandlot_server.sessions.driver.agent.launching import require_runnable
from sandlot_server.sessions.driver.registry import Registry
from sandlot_server.sessions.driver.secrets import kept_masked
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.live_session import LiveSession
from sandlot_server.sessions.log.ids import chosen_id
from sandlot_server.sessions.machine import notes
from sandlot_server.sessions.state import CANCELLED, SessionState, end_turn
from sandlot_server.settings import updates, validation
from sandlot_server.settings.profiles import examples
from sandlot_server.store.contract import Store

_UPDATABLE_WHILE_RUNNING = {"labels", "permission_policy", "budget", "include_raw"}


async def create_session(registry: Registry, session: pb.Session) -> pb.Session:
    session.id = chosen_id(session.id, "ses")
    return await registry.exclusively(session.id, lambda: start_session(registry, session))


async def start_session(registry: Registry, session: pb.Session, *, as_child: bool = False) -> pb.Session:
    """A child comes with its profile applied, and with its ties to its parent."""
    services = registry.services
    if not as_child:
        validation.drop_output_fields(session)
    note = notes.SessionNote(services.vault.fingerprint(session))
    if existing := await same_session(services, session.id, note.fingerprint):
        return existing
    if as_child:  # it works among its parent's files
        note.sealed_masked = (await notes.of_session(services.store, session.parent_session_id)).sealed_masked
    else:
        services.profiles.apply(session)
    secrets = dict(session.secrets)
    session.ClearField("secrets")
    validation.settle_session(services, session, secrets)
    registry.check_capacity()
    await services.store.check_room()
    await place(services, session)
    try:
        validation.check_reach(session)
        await require_runnable(services, session)
        registry.check_capacity()  # others may have started meanwhile
        session.create_time.GetCurrentTime()
        state = SessionState(services, session, note)
        state.set_secrets(secrets)
        async with registry.using(registry.start(state)) as live:
            live.agent.wanted = True
            live.agent.refresh()
    except SandlotError as error:
        with suppress(SandlotError):
            if not await _is_stored(services, session):  # the answer to a commit can be lost
                await services.workspaces.forget(session.sandbox_id, session.id)
        # Another replica may have been serving a retry of this request.
        if isinstance(error, AlreadyExists) and (
            twin := await same_session(services, session.id, note.fingerprint)
        ):
            return twin
        raise
    return await services.store.get_session(session.id)


async def _is_stored(services: Services, session: pb.Session) -> bool:
    with suppress(NotFound):
        return (await services.store.get_session(session.id)).sandbox_id == session.sandbox_id
    return False


async def same_session(services: Services, session_id: str, fingerprint: bytes) -> pb.Session | None:
    """The session that this very request made before, if it is a retry."""
    try:
        note = await notes.of_session(services.store, session_id)
    except NotFound:
        return None
    if note.fingerprint != fingerprint:
        raise AlreadyExists(
            "SESSION_EXISTS", f"There is already another session {session_id!r}. Use another id."
        )
    return await services.store.get_session(session_id)


async def place(services: Services, session: pb.Session) -> None:
    """Gives a new session its sandbox and its workspace."""
    if not session.sandbox_id:
        sandbox = await services.workspaces.create(session.sandbox, cwd=session.cwd, owner=session.id)
    elif session.HasField("sandbox"):
        raise InvalidArgument("BAD_SETTING", "Give either `sandbox` or `sandbox_id`, not both.")
    else:
        sandbox = await services.workspaces.get(session.sandbox_id)
        if sandbox.owner_session_id and not session.parent_session_id:
            raise FailedPrecondition(
                "SANDBOX_OWNED",
                f"The sandbox ends with the session {sandbox.owner_session_id!r}. "
                "To share one, use CreateSandbox.",
            )
        if session.cwd not in ("", sandbox.workspace):
            raise InvalidArgument(
                "BAD_CWD", f"The sandbox's workspace is {sandbox.workspace}. Leave `cwd` out."
            )
    session.sandbox_id, session.cwd = sandbox.id, sandbox.workspace
    session.sandbox.CopyFrom(sandbox)
    # These change without an event; GetSandbox has them.
    for name in ("state", "create_time", "external_id", "memory_kills"):
        session.sandbox.ClearField(name)


async def update_session(
    registry: Registry, live: LiveSession, values: pb.Session, paths: Sequence[str]
) -> None:
    state = live.state
    names = updates.named_fields(values, paths)
    profile = state.services.profiles.find(state.session.profile) or pb.Profile()
    updated = updates.applied(state.session, values, paths, profile.session)
    secrets = dict(updated.secrets) if "secrets" in names else state.secrets()
    if "secrets" in names and not paths:
        with suppress(FailedPrecondition):  # their key is lost, and these are given in their place
            secrets = state.secrets() | secrets
    updated.ClearField("secrets")
    validation.settle_session(state.services, updated, secrets)
    former = kept_masked(state.services, state.note)
    with suppress(FailedPrecondition):
        former.update(state.secrets().values())
    validation.check_no_secret(updated, former, "a former secret")

    changed = {name for name in updates.UPDATABLE if getattr(updated, name) != getattr(state.session, name)}
    if changed & {"agent", "retry_policy"}:
        await require_runnable(state.services, updated)
    needs_restart = bool((changed | (names & {"secrets"})) - _UPDATABLE_WHILE_RUNNING)
    if needs_restart:
        if state.running or state.queue:
            raise FailedPrecondition(
                "SESSION_BUSY", "That can change only between turns. Wait for the turn to end, or cancel it."
            )
        was_live = live.agent.process is not None
        await live.dismiss_agent()
        live.agent.wanted = was_live
    previous_agent = state.session.agent
    for name in changed | {"own_choice"}:
        updates.replace(state.session, updated, name)
    if "secrets" in names:
        state.set_secrets(secrets)
    state.publish()
    if state.session.agent != previous_agent:
        live.agent.hand_over(previous_agent)
    live.agent.requests.reconsider()
    state.check_budgets()
    if "permission_policy" in changed and state.note.children:
        await state.log.committed()
        await _tell_descendants(registry, state.session)


async def _tell_descendants(registry: Registry, session: pb.Session) -> None:
    """Those that are awake; the others look at their next turn. All of them share its sandbox."""

    async def catch_up(child: LiveSession) -> None:
        await inheritance.catch_up(child.state, child.agent.requests)

    for other in registry.live_sessions():
        its = other.state.session
        if its.sandbox_id == session.sandbox_id and len(its.inherited_policies) > len(
            session.inherited_policies
        ):
            with suppress(SandlotError):  # it was deleted, or the server is stopping it
                await registry.command(its.id, catch_up)


async def suspend_session(live: LiveSession) -> None:
    state = live.state
    while state.queue:
        end_turn(state, state.queue.popleft(), CANCELLED)
    state.stop_turn(CANCELLED)
    await state.changed.until(lambda: state.running is None or live.closed)
    await live.dismiss_agent()
    await state.changed.until(lambda: not live.is_active or live.closed)


async def delete_session(registry: Registry, session_id: str, *, only_at: int | None = None) -> None:
    """With `only_at`, a session that has had events since is spared."""
    services = registry.services

    async def delete() -> None:
        session = await services.store.get_session(session_id)
        if only_at in (None, session.last_sequence):
            await registry.unload(session_id, CANCELLED)
            for child in await children_of(services.store, session_id):
                with suppress(NotFound):
                    await delete_session(registry, child.id)
            await services.workspaces.forget(session.sandbox_id, session_id)
            await examples.forget(services.store, session)
            await services.store.delete_session(session_id)

    await registry.exclusively(session_id, delete)


async def children_of(store: Store, session_id: str) -> list[pb.Session]:
    children = []
    with suppress(msgspec.DecodeError):  # deleting is the way out for a damaged session
        for child_id in (await notes.of_session(store, session_id)).children:
            with suppress(NotFound):
                children.append(await store.get_session(child_id))
    return [child for child in children if child.parent_session_id == session_id]  # an id can be used again
