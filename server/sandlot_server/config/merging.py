"""Lays settings over others, such as a caller's over a profile's, or an update over a session."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

from google.protobuf.message import Message

from sandlot import v1 as pb

M = TypeVar("M", bound=Message)
Rules = Sequence[pb.PermissionRule]


def laid_over(base: M, over: M, dropped: Collection[str] = ()) -> M:
    """A copy of `base`, less its `dropped` fields, with each field that `over` sets, at any depth.

    Maps and permission rules are joined. Any other list is one value.
    """
    result = type(base)()
    result.CopyFrom(base)
    for name in dropped:
        result.ClearField(name)
    _merge(result, over)
    return result


def _merge(target: Any, over: Any) -> None:
    if isinstance(over, pb.Sandbox) and over.network not in (pb.Sandbox.NETWORK_UNSPECIFIED, target.network):
        target.ClearField("allowed_hosts")  # they belong to the rule that is replaced
    for field, value in over.ListFields():
        own = getattr(target, field.name)
        if isinstance(value, Mapping):
            own.update(value)
        elif field.is_repeated:
            items = _joined(own, value) if field.message_type is pb.PermissionRule.DESCRIPTOR else value
            target.ClearField(field.name)
            getattr(target, field.name).extend(items)
        elif not field.message_type:
            setattr(target, field.name, value)
        elif field.message_type.file.package == "google.protobuf":  # a duration is one value too
            own.CopyFrom(value)
        else:
            own.SetInParent()
            _merge(own, value)


def _joined(base: Rules, over: Rules) -> list[pb.PermissionRule]:
    """The first rule that matches decides, so restrictions go early. Each list keeps its own order.

    The DENY rules that open either list come first, and the ALLOW rules that close `over` come last.
    """
    base, over = list(base), list(over)
    over_start, base_start = _opening_denials(over), _opening_denials(base)
    over_end = len(over)
    while over_end and over[over_end - 1].action == pb.PermissionPolicy.ALLOW:
        over_end -= 1
    rules = [
        *over[:over_start],
        *base[:base_start],
        *over[over_start:over_end],
        *base[base_start:],
        *over[over_end:],
    ]
    return list({rule.SerializeToString(): rule for rule in rules}.values())  # each where it first stands


def _opening_denials(rules: Rules) -> int:
    return next((at for at, rule in enumerate(rules) if rule.action != pb.PermissionPolicy.DENY), len(rules))
