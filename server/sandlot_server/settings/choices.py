"""An AgentChoice laid over a session's own settings."""

from collections.abc import Mapping

from sandlot import v1 as pb

FIELDS = tuple(pb.AgentChoice.DESCRIPTOR.fields_by_name)
TIED_TO_AGENT = ("endpoint", "model", "effort")


def of(session: pb.Session) -> pb.AgentChoice:
    return pb.AgentChoice(**{name: getattr(session, name) for name in FIELDS})


def own(session: pb.Session) -> pb.Session:
    """A copy as its caller set it up, without the route or fallback that is in effect."""
    copy = pb.Session()
    copy.CopyFrom(session)
    if session.HasField("own_choice"):
        for name in FIELDS:
            setattr(copy, name, getattr(session.own_choice, name))
        copy.ClearField("own_choice")
    return copy


def applied(session: pb.Session, choice: pb.AgentChoice) -> pb.Session:
    result = own(session)
    if choice.agent and choice.agent != result.agent:
        for name in TIED_TO_AGENT:
            setattr(result, name, "")
    for field, value in choice.ListFields():
        setattr(result, field.name, value)
    return result


def put_in_effect(session: pb.Session, choice: pb.AgentChoice) -> None:
    session.own_choice.CopyFrom(of(own(session)))
    for name in FIELDS:
        setattr(session, name, getattr(choice, name))
    if session.own_choice == choice:
        session.ClearField("own_choice")


def use_endpoint(session: pb.Session, endpoint: str) -> None:
    """Both now and once a route or a fallback has ended."""
    session.endpoint = endpoint
    if session.HasField("own_choice"):
        session.own_choice.endpoint = endpoint
        put_in_effect(session, of(session))


def restore(session: pb.Session, in_effect: Mapping[str, str], its_own: Mapping[str, str]) -> bool:
    """Goes back to the values of an earlier moment. Returns whether that changed anything."""
    before = of(session), of(own(session))
    kept = {name: getattr(before[1], name) for name in FIELDS}
    session.own_choice.CopyFrom(pb.AgentChoice(**{**kept, **its_own}))
    put_in_effect(session, pb.AgentChoice(**{**kept, **in_effect}))
    return before != (of(session), of(own(session)))


def describe(choice: pb.AgentChoice) -> str:
    model = f" with {choice.model}" if choice.model else ""
    return f"{choice.agent}{model}" + (f" on {choice.endpoint}" if choice.endpoint else "")
