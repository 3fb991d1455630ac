"""What an UpdateSession request asks a session's settings to become."""

from collections.abc import Sequence
from typing import Any

from google.api import field_behavior_pb2 as behavior
from google.protobuf.message import Message

from sandlot import v1 as pb
from sandlot_server.config.merging import laid_over
from sandlot_server.errors import InvalidArgument, suggest
from sandlot_server.settings import choices
from sandlot_server.settings.validation import drop_output_fields, fields_with

_OUTPUT_ONLY = set(fields_with(pb.Session, behavior.OUTPUT_ONLY))
_FIXED = {"id", *fields_with(pb.Session, behavior.IMMUTABLE)}
UPDATABLE = set(pb.Session.DESCRIPTOR.fields_by_name) - _FIXED - _OUTPUT_ONLY


def named_fields(values: pb.Session, paths: Sequence[str]) -> set[str]:
    """The top-level fields that it is about."""
    names = {path.partition(".")[0] for path in paths} or {field.name for field, _ in values.ListFields()}
    return names - _OUTPUT_ONLY


def applied(current: pb.Session, values: pb.Session, paths: Sequence[str], profile: pb.Session) -> pb.Session:
    """A copy in which `paths` are replaced or, if there are none, `values` is merged in."""
    names = named_fields(values, paths)
    drop_output_fields(values)
    # A change to who works applies to the session's own settings, and ends any route or fallback.
    base = choices.own(current) if names & set(choices.FIELDS) else current
    swapping = "agent" in names and values.agent != base.agent
    updated = laid_over(base, pb.Session(), choices.TIED_TO_AGENT if swapping else ())
    if paths:
        for path in paths:
            if path.partition(".")[0] in names:
                replace(updated, values, path)
    else:
        _drop_superseded_rules(updated.permission_policy, values.permission_policy, profile.permission_policy)
        updated = laid_over(updated, values)
    for name in sorted(names & _FIXED):
        if getattr(updated, name) != getattr(current, name):
            raise InvalidArgument(
                "BAD_UPDATE_MASK", f"{name} is fixed when a session is made. Make or fork another."
            )
    return updated


def replace(target: Message, source: Message, path: str) -> None:
    """Gives one field, at any depth, the value that it has in `source`, or unsets it as it is there."""
    name, dot, rest = path.partition(".")
    fields = target.DESCRIPTOR.fields_by_name
    field: Any = fields.get(name)
    if field is None:
        known = UPDATABLE if isinstance(target, pb.Session) else fields
        raise InvalidArgument(
            "BAD_UPDATE_MASK",
            f"A {target.DESCRIPTOR.name} has no field {name[:100]!r}. {suggest(name, known)}",
        )
    if not dot:
        target.ClearField(name)
        if field in dict(source.ListFields()):
            target.MergeFrom(type(target)(**{name: getattr(source, name)}))
    elif field.message_type and not field.is_repeated:
        if target.HasField(name) or source.HasField(name):
            replace(getattr(target, name), getattr(source, name), rest)
        else:  # the path is only checked, since clearing a field would set the message around it
            replace(type(getattr(target, name))(), getattr(source, name), rest)
    else:
        raise InvalidArgument("BAD_UPDATE_MASK", f"{name} can only be replaced whole. Name it alone.")


def _drop_superseded_rules(
    policy: pb.PermissionPolicy, given: pb.PermissionPolicy, profile: pb.PermissionPolicy
) -> None:
    """New rules stand in for the caller's earlier ones of the same action, so an ALLOW lifts no DENY."""
    actions = {rule.action for rule in given.rules}
    for at, rule in reversed(list(enumerate(policy.rules))):
        if rule.action in actions and rule not in profile.rules:
            del policy.rules[at]
