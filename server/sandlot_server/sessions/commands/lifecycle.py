"""Commands on a session as a whole: create, update, suspend and delete."""

import copy
from collections.abc import Sequence
from contextlib import suppress

import anyio
import msgspec

from sandlot import v1 as pb
from sandlot_server.errors import (
    AlreadyExists,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    SandlotError,
)
from sandlot_server.projects import limits
from sandlot_server.scoping import scope_session
from sandlot_server.sessions.driver.agent.launching import require_runnable
from sandlot_server.sessions.driver.driver import Driver
from sandlot_server.sessions.driver.inheritance import reload_policies
from sandlot_server.sessions.driver.registry import Registry
from sandlot_server.sessions.driver.secrets import kept_masked
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.log.ids import chosen_scoped_id
from sandlot_server.sessions.machine import inputs, notes
from sandlot_server.sessions.machine.state import State
from sandlot_server.sessions.reading.content import session_note
from sandlot_server.settings import updates, validation
from sandlot_server.settings.profiles import examples
from sandlot_server.store.contract import Store

_MAX_MASKED_CHARS = 1 << 20


async def create_session(registry: Registry, project: str, session: pb.Session) -> pb.Session:
    session.id = chosen_scoped_id(project, session.id, "ses")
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
        note.sealed_masked = (await session_note(services.store, session.parent_session_id)).sealed_masked
    else:
        await fill_in(services, session)
    asked, secrets = copy.copy(session), dict(session.secrets)
    session.ClearField("secrets")
    await validation.check_session(services, session, secrets)
    await registry.slots.require_free(session.id)
    await services.store.check_room()
    if warm := None if as_child else await registry.warm.take(asked):
        session.sandbox_id = warm.state.session.sandbox_id
    try:
        if warm:
            await registry.adopt(warm, session, note.fingerprint)
        else:
            await start_cold(registry, session, secrets, note)
    except SandlotError as error:
        if warm:
            await _forget_unless_stored(services, session)
        # Another replica may have been serving a retry of this request.
        if isinstance(error, AlreadyExists) and (
            twin := await same_session(services, session.id, note.fingerprint)
        ):
            return twin
        raise
    return await services.store.get_session(session.id)


async def fill_in(services: Services, session: pb.Session) -> None:
    """From its profile and its environment."""
    limits.check_profile(project := services.directory.of(session.id), session.profile)
    services.profiles.apply(session)
    scope_session(session, project.id)
    await services.environments.apply(session)


async def start_cold(
    registry: Registry, session: pb.Session, secrets: dict[str, str], note: notes.SessionNote
) -> Driver:
    services = registry.services
    await place(services, session)
    try:
        validation.check_reach(session)
        await require_runnable(services, session)
        note.sealed_secrets, session.secret_names[:] = services.vault.seal_secrets(secrets), sorted(secrets)
        return await registry.create(State(session, note))
    except SandlotError:
        await _forget_unless_stored(services, session)
        raise


async def _forget_unless_stored(services: Services, session: pb.Session) -> None:
    with suppress(SandlotError):
        if not await _is_stored(services, session):  # the answer to a commit can be lost
            await services.workspaces.forget(session.sandbox_id, session.id)


async def _is_stored(services: Services, session: pb.Session) -> bool:
    with suppress(NotFound):
        return (await services.store.get_session(session.id)).sandbox_id == session.sandbox_id
    return False


async def same_session(services: Services, session_id: str, fingerprint: bytes) -> pb.Session | None:
    """The session that this very request made before, if it is a retry."""
    try:
        note = await session_note(services.store, session_id)
    except NotFound:
        return None
    if note.fingerprint != fingerprint:
        raise AlreadyExists(
            "SESSION_EXISTS", f"There is already another session {session_id!r}. Use another id."
        )
    return await services.store.get_session(session_id)


async def place(services: Services, session: pb.Session) -> None:
    """Gives a new session its sandbox and its workspace."""
    project = services.directory.of(session.id)
    if not session.sandbox_id:
        await limits.prepare_sandbox(services.workspaces, project, session.sandbox)
        sandbox = await services.workspaces.create(
            session.sandbox,
            cwd=session.cwd,
            owner=session.id,
            built=bool(session.environment),
            roots=limits.workspace_roots(project),
        )
    elif session.HasField("sandbox"):
        raise InvalidArgument("BAD_SETTING", "Give either `sandbox` or `sandbox_id`, not both.")
    else:
        sandbox = await services.workspaces.get(session.sandbox_id)
        await limits.check_sandbox(services.workspaces, project, sandbox)
        if sandbox.owner_session_id and not session.parent_session_id:
            raise FailedPrecondition(
                "SANDBOX_OWNED",
                f"The sandbox ends with the session {sandbox.owner_session_id!r}. "
                "To share one, create a sandbox of its own first.",
            )
        if session.cwd not in ("", sandbox.workspace, sandbox.mount_path):
            raise InvalidArgument(
                "BAD_CWD", f"The sandbox's workspace is {sandbox.workspace}. Leave `cwd` out."
            )
    session.sandbox_id, session.cwd = sandbox.id, sandbox.mount_path or sandbox.workspace
    session.sandbox.CopyFrom(sandbox)
    # These change without an event; GetSandbox has them.
    for name in ("state", "create_time", "external_id", "memory_kills"):
        session.sandbox.ClearField(name)


async def update_session(
    registry: Registry, driver: Driver, values: pb.Session, paths: Sequence[str]
) -> None:
    services, state = driver.services, driver.state
    names = updates.named_fields(values, paths)
    profile = services.profiles.find(state.session.profile) or pb.Profile()
    current = copy.copy(state.session)  # a turn may change the session itself while this is checked
    updated = await anyio.to_thread.run_sync(updates.applied, current, values, paths, profile.session)
    secrets = dict(updated.secrets) if "secrets" in names else driver.secrets()
    if "secrets" in names and not paths:
        with suppress(FailedPrecondition):  # their key is lost, and these are given in their place
            secrets = driver.secrets() | secrets
    updated.ClearField("secrets")
    updated.secret_names[:] = sorted(secrets)
    await validation.check_session(services, updated, secrets)
    former = kept_masked(services, state.note)
    with suppress(FailedPrecondition):
        former.update(driver.secrets().values())
    if "secrets" in names and sum(map(len, former | set(secrets.values()))) > _MAX_MASKED_CHARS:
        raise FailedPrecondition(
            "TOO_MANY_SECRETS",
            "Former secrets stay masked, and with these they take over 1 MiB. Use a new session.",
        )
    await anyio.to_thread.run_sync(validation.check_no_secret, updated, former, "a former secret")
    changed = {name for name in updates.UPDATABLE if getattr(updated, name) != getattr(current, name)}
    changed |= {"secret_names"} if "secrets" in names else set()
    changed |= {"own_choice"} if updated.own_choice != current.own_choice else set()
    if changed & {"agent", "retry_policy"}:
        await require_runnable(services, updated)
    new_values = pb.Session(**{field.name: it for field, it in updated.ListFields() if field.name in changed})
    driver.submit(inputs.Update(changed, new_values))
    if "secrets" in names:
        driver.keep_masking((), secrets)
    await driver.agent_stopped()
    if "permission_policy" in changed and state.note.children:
        await driver.log.committed()
        await _tell_descendants(registry, state.session)


async def _tell_descendants(registry: Registry, session: pb.Session) -> None:
    """Those that are awake; the others look at their next turn. All of them share its sandbox."""
    for its in [driver.state.session for driver in registry.drivers()]:
        if its.sandbox_id == session.sandbox_id and len(its.inherited_policies) > len(
            session.inherited_policies
        ):
            with suppress(SandlotError):  # it was deleted, or the server is stopping it
                await registry.command(its.id, reload_policies)


async def delete_session(registry: Registry, session_id: str, *, only_at: int | None = None) -> None:
    """With `only_at`, a session that has had events since is spared."""
    services = registry.services

    async def delete() -> None:
        session = await services.store.get_session(session_id)
        if only_at in (None, session.last_sequence):
            await registry.unload(session_id, cancel=True)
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
        for child_id in (await session_note(store, session_id)).children:
            with suppress(NotFound):
                children.append(await store.get_session(child_id))
    return [child for child in children if child.parent_session_id == session_id]  # an id can be used again
