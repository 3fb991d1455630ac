"""Suspending and deleting a sandbox that sessions use."""

from contextlib import suppress

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition, NotFound
from sandlot_server.scoping import project_of
from sandlot_server.sessions.commands import lifecycle
from sandlot_server.sessions.driver.driver import Driver
from sandlot_server.sessions.driver.registry import Registry
from sandlot_server.store.contract import Store


async def suspend_sandbox(registry: Registry, sandbox: pb.Sandbox, *, force: bool) -> None:
    async def require_idle(driver: Driver) -> None:
        if not force and driver.state.is_busy:
            raise FailedPrecondition(
                "SANDBOX_BUSY",
                f"The session {driver.state.session.id!r} has a turn in the sandbox. Wait, or use force.",
            )

    async def suspend(driver: Driver) -> None:
        await require_idle(driver)
        await driver.suspend()

    awake = [
        s for s in await _sessions_in(registry.services.store, sandbox) if s.state != pb.Session.SUSPENDED
    ]
    for step in (require_idle, suspend):  # none is suspended for a call that is then refused
        for session in awake:
            with suppress(NotFound):
                await registry.command(session.id, step)
    await registry.services.workspaces.suspend(sandbox.id)


async def delete_sandbox(registry: Registry, sandbox: pb.Sandbox, *, force: bool) -> None:
    sessions = await _sessions_in(registry.services.store, sandbox)
    if sessions and not force:
        names = ", ".join(session.id for session in sessions[:5])
        raise FailedPrecondition(
            "SANDBOX_IN_USE",
            f"Sessions use the sandbox ({names}). Delete them first, or use force, which deletes them too.",
        )
    for session in sessions:
        with suppress(NotFound):
            await lifecycle.delete_session(registry, session.id)
    await registry.services.workspaces.destroy(sandbox.id)


async def _sessions_in(store: Store, sandbox: pb.Sandbox) -> list[pb.Session]:
    sessions = []
    if sandbox.owner_session_id:
        with suppress(NotFound):
            sessions.append(await store.get_session(sandbox.owner_session_id))
            for session in sessions:  # which grows by each generation
                sessions += await lifecycle.children_of(store, session.id)
        return sessions
    before = None
    while page := await store.list_sessions(project_of(sandbox.id), before, 500):
        before = page[-1].position
        sessions += [stored.session for stored in page if stored.session.sandbox_id == sandbox.id]
    return sessions
