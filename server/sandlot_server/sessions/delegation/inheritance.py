"""Keeps a child under the policies that its ancestors have now, during its task and after it."""

from contextlib import suppress

from sandlot import v1 as pb
from sandlot_server.errors import NotFound, SandlotError
from sandlot_server.policy.validation import validate_policy
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.permissions.requests import Requests
from sandlot_server.sessions.state import SessionState, failure
from sandlot_server.settings.delegation import inherit_policy


def follow(parent: pb.Session, state: SessionState, requests: Requests) -> None:
    if list(state.session.inherited_policies) != [parent.permission_policy, *parent.inherited_policies]:
        inherit_policy(parent, state.session, state.services.profiles)
        state.publish()
        _stop_if_not_enforceable(state)
        requests.reconsider()


async def catch_up(state: SessionState, requests: Requests) -> None:
    """For a child that no parent waits for, and so tells."""
    if state.session.parent_session_id and state.parent is None:
        with suppress(NotFound):  # it is being deleted with its parent
            follow(await as_of_now(state.services, state.session.parent_session_id), state, requests)
        _stop_if_not_enforceable(state)  # the change may have come before this turn


async def as_of_now(services: Services, session_id: str) -> pb.Session:
    """The session, under the present policies of its ancestors."""
    session = await services.store.get_session(session_id)
    if session.parent_session_id:
        inherit_policy(await as_of_now(services, session.parent_session_id), session, services.profiles)
    return session


def _stop_if_not_enforceable(state: SessionState) -> None:
    try:
        for each in state.session.inherited_policies:
            validate_policy(each, state.adapter)
    except SandlotError as error:
        state.stop_turn(failure(pb.TurnError.LIMIT, f"The parent's policy changed. {error.message}"))
