"""What each agent can do: its own features, and those the core emulates on top of them."""

from sandlot import v1 as pb
from sandlot_server.agents.contract import Adapter, Feature
from sandlot_server.errors import InvalidArgument


def support(adapter: Adapter) -> dict[Feature, pb.Agent.Support.ValueType]:
    emulated = {
        Feature.FILES,  # saved under HOME, and named in the prompt
        Feature.STRUCTURED_OUTPUT,  # asked for in the prompt, checked, and asked for again
        Feature.STEERING,  # delivered when the agent pauses, within the same turn
        Feature.INTERRUPT,  # the process is stopped
    }
    if pb.ToolCall.EDIT in adapter.asks_about:
        emulated.add(Feature.PLAN_MODE)  # edits are denied, and the last message is the plan
    if {Feature.USAGE, Feature.MODEL} <= adapter.native:
        emulated.add(Feature.COST)  # from a price list, which needs the model's name
    if Feature.RESUME in adapter.native and adapter.state_paths:
        emulated.add(Feature.FORK)  # from a copy of the agent's own state
    return {
        feature: pb.Agent.NATIVE
        if feature in adapter.native
        else pb.Agent.EMULATED
        if feature in emulated
        else pb.Agent.UNSUPPORTED
        for feature in Feature
    }


def require(adapter: Adapter, feature: Feature, needed_for: str) -> None:
    if support(adapter)[feature] == pb.Agent.UNSUPPORTED:
        raise InvalidArgument(
            "UNSUPPORTED_FEATURE",
            f"The agent {adapter.id!r} lacks the feature {feature.value!r}, which {needed_for} needs. "
            "Leave that out, or use an agent that has it: the list of agents shows which do.",
        )
