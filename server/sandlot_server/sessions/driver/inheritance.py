"""Keeps a session under what its project and its ancestors say now, not only when it was made."""

import copy
from contextlib import suppress

from sandlot import v1 as pb
from sandlot_server.errors import NotFound, SandlotError
from sandlot_server.projects import limits, spend
from sandlot_server.scoping import DEFAULT, project_of
from sandlot_server.sessions.driver.live_session import LiveSession
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.machine import inputs
from sandlot_server.settings.delegation import inherit_policy
from sandlot_server.settings.validation import apply_project


async def reload_policies(live: LiveSession) -> None:
    """Before each of its turns, and when its project or an ancestor's policy has changed."""
    services, own, refusal = live.services, live.state.session, ""
    project = services.directory.projects.get(project_of(live.id))
    if project == pb.Project(id=DEFAULT) and not (own.parent_session_id or own.HasField("project_policy")):
        return
    async with services.inheritance_lock:  # or an older reading could be applied after a newer one
        parent = None
        with suppress(NotFound):  # it is being deleted with its parent
            parent = (
                await with_inherited_policies(services, own.parent_session_id)
                if own.parent_session_id
                else None
            )
        try:
            await limits.check_sandbox(services.workspaces, services.directory.of(live.id), own.sandbox)
        except SandlotError as error:
            refusal = error.message
        session = copy.copy(own)
        if parent:
            inherit_policy(parent, session, services.profiles)
        try:
            apply_project(services, session)
        except SandlotError as error:
            refusal = f"The parent's policy changed. {error.message}" if parent else error.message
        live.submit(inputs.Inherit(session, refusal))


async def reload_spend(live: LiveSession) -> None:
    """Before each turn and each model call, since other sessions spend the same budget."""
    project = live.services.directory.projects.get(project_of(live.id), pb.Project())
    if project.monthly_budget.ListFields() or live.state.meter.project:
        await live.log.committed()
        live.submit(
            inputs.ProjectSpent(
                project.monthly_budget, await spend.this_month(live.services.store, project.id)
            )
        )


async def with_inherited_policies(services: Services, session_id: str) -> pb.Session:
    """The stored session, under the present policies of its ancestors."""
    session = await services.store.get_session(session_id)
    if session.parent_session_id:
        parent = await with_inherited_policies(services, session.parent_session_id)
        inherit_policy(parent, session, services.profiles)
    return session
