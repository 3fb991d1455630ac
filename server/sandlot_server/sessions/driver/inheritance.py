"""Keeps a child under the policies that its ancestors have now, during its task and after it."""

from contextlib import suppress

from sandlot import v1 as pb
from sandlot_server.errors import NotFound, SandlotError
from sandlot_server.policy.validation import validate_policy
from sandlot_server.sessions.driver.live_session import LiveSession
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.machine import inputs
from sandlot_server.settings.delegation import inherit_policy


async def reload_policies(live: LiveSession) -> None:
    """Before each of its turns, and when an ancestor's policy has changed."""
    if not (parent_id := live.state.session.parent_session_id):
        return
    services = live.services
    async with services.inheritance_lock:  # or an older reading could be applied after a newer one
        with suppress(NotFound):  # it is being deleted with its parent
            parent, session, unenforceable = (
                await with_inherited_policies(services, parent_id),
                pb.Session(),
                "",
            )
            session.CopyFrom(live.state.session)
            inherit_policy(parent, session, services.profiles)
            try:
                for each in session.inherited_policies:
                    validate_policy(each, live.adapter)
            except SandlotError as error:
                unenforceable = error.message
            live.submit(inputs.Inherit(session, unenforceable))


async def with_inherited_policies(services: Services, session_id: str) -> pb.Session:
    """The stored session, under the present policies of its ancestors."""
    session = await services.store.get_session(session_id)
    if session.parent_session_id:
        parent = await with_inherited_policies(services, session.parent_session_id)
        inherit_policy(parent, session, services.profiles)
    return session
