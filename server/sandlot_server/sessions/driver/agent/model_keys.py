"""Keeps models' keys out of variables. A key goes only by way of its endpoint, which a relay can replace."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from sandlot import v1 as pb
from sandlot_server.errors import InvalidArgument
from sandlot_server.sessions.driver.live_session import LiveSession
from sandlot_server.sessions.driver.services import Services
from sandlot_server.settings import choices


async def without_keys(live: LiveSession, variables: Mapping[str, str]) -> dict[str, str]:
    """An agent with no endpoint finds its model by itself, and may need any of them."""
    session, endpoints, secrets = live.state.session, live.services.endpoints, live.secrets()
    if not session.endpoint:
        return dict(variables)
    # A child has its ancestors' secrets, and does not know which of them are their keys.
    names = None if session.inherited_policies else set(_endpoints_in_reach(live.services, session))
    keys = endpoints.keys_among(secrets, names)
    keys.add((await endpoints.resolve(session.endpoint, live.adapter.apis, secrets)).api_key)
    return {name: value for name, value in variables.items() if value.strip() not in keys}


def _endpoints_in_reach(services: Services, session: pb.Session) -> Iterator[str]:
    """Its own and its children's, with those of their routes and fallbacks."""
    find = services.profiles.find
    own = pb.Profile(session=session, routes=(find(session.profile) or pb.Profile()).routes)
    for profile in (own, *filter(None, map(find, session.delegation.profiles))):
        routed = filter(None, (find(route.profile) for route in profile.routes))
        others = [*profile.session.retry_policy.fallbacks, *(choices.of(each.session) for each in routed)]
        for choice in (pb.AgentChoice(), *others):
            chosen = choices.applied(profile.session, choice)
            with suppress(InvalidArgument):  # its agent may have left the config
                yield chosen.endpoint or services.catalog.get(chosen.agent).default_endpoint
