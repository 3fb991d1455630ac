"""Suspending and deleting a sandbox that sessions use."""

from contextlib import suppress

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition, NotFound
from sandlot_server.sessions.commands import lifecycle
from sandlot_server.sessions.driver.registry import Registry
from sandlot_server.sessions.live_session import LiveSession
from sandlot_server.store.contract import Store


async def suspend_sandbox(registry: Registry, sandbox: pb.Sandbox, *, force: bool) -> None:
    async def require_idle(live: LiveSession) -> None:
        if not force and (live.state.running or live.state.queue):
            raise FailedPrecondition(
                "SANDBOX_BUSY",
                f"The session {live.state.session.id!r} has a turn in the sandbox. Wait, or use force.",
            )

    async def suspend(live: LiveSession) -> None:
        await require_idle(live)
        await lifecycle.suspend_session(live)

    awake = [s for s in await _tenants(registry.services.store, sandbox) if s.state != pb.Session.SUSPENDED]
    for step in (require_idle, suspend):  # none is suspended for a call that is then refused
        for session in awake:
            with suppress(NotFound):
                await registry.command(session.id, step)
    await registry.services.workspaces.suspend(sandbox.id)


async def delete_sandbox(registry: Registry, sandbox: pb.Sandbox, *, force: bool) -> None:
    tenants = await _tenants(registry.services.store, sandbox)
    if tenants and not force:
        names = ", ".join(session.id for session in tenants[:5])
        raise FailedPrecondition(
            "SANDBOX_IN_USE",
            f"Sessions use the sandbox ({names}). Delete them first, or use force, which deletes them too.",
        )
    for session in tenants:
        with suppress(NotFound):
            await lifecycle.delete_session(registry, session.id)
    await registry.services.workspaces.destroy(sandbox.id)


async def _tenants(store: Store, sandbox: pb.Sandbox) -> list[pb.Session]:
    tenants = []
    if sandbox.owner_session_id:
        with suppress(NotFound):
            tenants.append(await store.get_session(sandbox.owner_session_id))
            for tenant in tenants:  # which grows by each generation
                tenants += await lifecycle.children_of(store, tenant.id)
        return tenants
    before = None
    while page := await store.list_sessions(before, 500):
        before = page[-1].position
        tenants += [stored.session for stored in page if stored.session.sandbox_id == sandbox.id]
    return tenants
