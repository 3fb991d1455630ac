"""Tries every profile when the server starts, so that no caller is the first to meet a mistake in one."""

from sandlot import v1 as pb
from sandlot_server.config.messages import mistake
from sandlot_server.errors import InvalidArgument, PermissionDenied, suggest
from sandlot_server.settings import choices, validation
from sandlot_server.settings.structured_output import check_trusted_schema
from sandlot_server.settings.tools import SECRET_REFERENCE, schemas_of
from sandlot_server.settings.validation import Offerings

_KEY_OF_REASON = {
    "UNKNOWN_AGENT": "agent",
    "UNKNOWN_ENDPOINT": "endpoint",
    "INCOMPATIBLE_ENDPOINT": "endpoint",
    "UNKNOWN_PROVIDER": "sandbox.provider",
}
_CALLERS_SECRET = "a-secret-that-the-caller-will-give"


def check_profiles(server: Offerings) -> None:
    path = server.profiles.path
    for profile in server.profiles.all():
        _try(server, profile.session, f"profiles.{profile.id}")
    for profile in server.profiles.all():
        for at, route in enumerate(profile.routes):
            where = f"profiles.{profile.id}.routes[{at}]"
            target = server.profiles.find(route.profile)
            if target is None:
                remedy = suggest(route.profile, (each.id for each in server.profiles.all()))
                raise mistake(path, f"{where}.profile", f"there is no such profile. {remedy}")
            if extra := _beyond_a_route(profile, target):
                raise mistake(
                    path,
                    f"{where}.profile",
                    f"a route changes only {', '.join(choices.FIELDS)}, so profiles.{target.id}.{extra} "
                    f"would be dropped. Remove it, or give {profile.id} the same.",
                )
            for field, value in route.ListFields():
                if isinstance(value, int | float) and not value >= 0:
                    raise mistake(path, f"{where}.{field.name}", "it must be zero or more.")
            _try(server, choices.applied(profile.session, choices.of(target.session)), where)


def _try(server: Offerings, given: pb.Session, where: str) -> None:
    session = pb.Session()
    session.CopyFrom(given)
    session.ClearField("secrets")
    values = [
        value for server in given.mcp_servers for value in (*server.env.values(), *server.headers.values())
    ]
    secrets = {name: _CALLERS_SECRET for value in values for name in SECRET_REFERENCE.findall(value)}
    try:
        if session.sandbox.provider:
            server.workspaces.check_provider(session.sandbox.provider)
        if session.agent:  # without one, the rest can be judged only once the caller has named it
            validation.validate_session(server, session, {**secrets, **given.secrets}, need_keys=False)
            for field, schema_json in schemas_of(session).items():
                check_trusted_schema(schema_json, field)
    except (InvalidArgument, PermissionDenied) as error:
        if error.reason in _KEY_OF_REASON and not error.message.startswith("retry_policy"):
            where += "" if where.endswith("]") else f".{_KEY_OF_REASON[error.reason]}"
        raise mistake(server.profiles.path, where, error.message) from None


def _beyond_a_route(router: pb.Profile, target: pb.Profile) -> str:
    """The first setting of the target that a route could not apply."""
    for ours, theirs in ((router.session, target.session), (router, target)):
        for field, value in theirs.ListFields():
            free = field.name in (
                "id",
                "description",
                "session",
                "max_examples",
                "warm",
                "variables",
                *choices.FIELDS,
            )
            if not free and value != getattr(ours, field.name):
                return str(field.name)
    return ""
