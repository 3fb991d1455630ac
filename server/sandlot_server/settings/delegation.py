"""What a child session is: a profile's settings, within all that binds its parent."""

from collections.abc import Iterable
from typing import Any

from sandlot import v1 as pb
from sandlot_server.errors import InvalidArgument
from sandlot_server.policy import policy
from sandlot_server.settings.profiles.library import Profiles

_BOUNDS = {"max_depth": (1, 5), "max_children": (8, 100)}  # the default, and the most
_FROM_THE_PARENT = ("sandbox", "sandbox_id", "cwd", "environment", "ref", "secrets")


def validate_delegation(delegation: pb.Delegation) -> None:
    """Fills in the defaults too."""
    if not delegation.profiles or len(set(delegation.profiles)) < len(delegation.profiles):
        raise InvalidArgument("BAD_SETTING", "delegation.profiles must name profiles, each of them once.")
    for name, (default, most) in _BOUNDS.items():
        setattr(delegation, name, getattr(delegation, name) or default)
        if not 0 < getattr(delegation, name) <= most:
            raise InvalidArgument("BAD_SETTING", f"delegation.{name} must be from 1 to {most}.")


def child_of(parent: pb.Session, name: str, profiles: Profiles) -> pb.Session:
    """All but its id and its secrets."""
    child = pb.Session()
    child.CopyFrom(profiles.settings_of(name))
    if taken := [field.name for field, _ in child.ListFields() if field.name in _FROM_THE_PARENT]:
        raise InvalidArgument(
            "BAD_SETTING", f"It sets {taken[0]}, and a child has its parent's. Use a profile without it."
        )
    child.profile, child.parent_session_id, child.sandbox_id = name, parent.id, parent.sandbox_id
    child.env.update({**parent.env, **child.env})
    child.budget.CopyFrom(tightest([child.budget, parent.delegation.child_budget]))
    inherit_policy(parent, child, profiles)
    _narrow_delegation(parent.delegation, child)
    if child.check.command not in ("", parent.check.command):  # it runs unasked, on what the child wrote
        call = pb.ToolCall(category=pb.ToolCall.COMMAND, command=pb.Command(line=child.check.command))
        if any(
            policy.decide(each, call, parent.cwd).action != policy.ALLOW
            for each in policy.policies_of(parent).values()
        ):
            raise InvalidArgument(
                "BAD_SETTING",
                "Its check is a command that the parent may not run unasked. Allow it by a rule.",
            )
    return child


def inherit_policy(parent: pb.Session, child: pb.Session, profiles: Profiles) -> None:
    """A child with no policy from its profile or from a caller has a copy of its parent's."""
    profile = profiles.find(child.profile) or pb.Profile()
    is_a_copy = all(child.permission_policy == each for each in child.inherited_policies[:1])
    del child.inherited_policies[:]
    child.inherited_policies.extend([parent.permission_policy, *parent.inherited_policies])
    if is_a_copy and not profile.session.HasField("permission_policy"):
        child.permission_policy.CopyFrom(parent.permission_policy)


def remaining(budget: pb.Budget, used: pb.Usage) -> pb.Budget:
    """Time is left out: the parent's runs on while it waits, and its end reaches the child."""
    left = pb.Budget()
    for name, spent in (
        ("max_cost_usd", used.cost_usd),
        ("max_tokens", used.input_tokens + used.output_tokens),
        ("max_tool_calls", used.tool_calls),
    ):
        if budget.HasField(name):  # type: ignore[arg-type]
            setattr(left, name, max(0, getattr(budget, name) - spent))
    return left


def tightest(budgets: Iterable[pb.Budget]) -> pb.Budget:
    bounds: dict[str, list[Any]] = {}
    for budget in budgets:
        for field, value in budget.ListFields():
            bounds.setdefault(field.name, []).append(value)
    return pb.Budget(**{name: min(values, key=_size) for name, values in bounds.items()})


def _size(bound: Any) -> float:
    return float(bound if isinstance(bound, int | float) else bound.ToNanoseconds())


def _narrow_delegation(allowed: pb.Delegation, child: pb.Session) -> None:
    own = child.delegation
    profiles = [name for name in own.profiles if name in allowed.profiles]
    if not profiles or allowed.max_depth <= 1:
        child.ClearField("delegation")
        return
    own.profiles[:] = profiles
    own.max_depth = min(own.max_depth or allowed.max_depth, allowed.max_depth - 1)
    own.max_children = min(own.max_children or allowed.max_children, allowed.max_children)
    own.child_budget.CopyFrom(tightest([own.child_budget, allowed.child_budget]))
