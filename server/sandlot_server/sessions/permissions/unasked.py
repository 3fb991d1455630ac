"""Stops an agent that has run a call without asking, although a rule or plan mode covers that call."""

from collections.abc import Callable

from sandlot import v1 as pb
from sandlot_server.agents.contract import Adapter
from sandlot_server.policy import policy
from sandlot_server.policy.decision import judge
from sandlot_server.policy.gathering import needs_facts
from sandlot_server.sessions.permissions.examiner import Examiner
from sandlot_server.sessions.state import SessionState, failure
from sandlot_server.settings.tools import is_own_tool


def check_unasked(
    state: SessionState, examiner: Examiner, item: pb.Item, stop_agent: Callable[[], None]
) -> None:
    """For a tool call that has ended, and for which no permission was asked."""
    session, call = state.session, pb.ToolCall()
    policies = (session.permission_policy, *session.inherited_policies)
    restricted = any(rule.action != policy.ALLOW for each in policies for rule in each.rules)
    if not (restricted or session.mode == pb.Session.PLAN) or not _has_run(item, state.adapter):
        return
    if is_own_tool(session, item.tool_call):  # the server decides those when they arrive
        return
    call.CopyFrom(item.tool_call)

    def decide(facts: policy.Facts) -> None:
        if not (restriction := judge(session, state.note.grants, call, facts).restriction):
            return
        message = (
            f"The agent ran {(call.title or call.name)[:200]!r} without asking, although {restriction} "
            "covers it, so it was stopped. What the call did is not undone. Use an agent, or an ACP `mode`, "
            "that asks."
        )
        if state.running and not state.running.stop and not state.running.closing:
            state.stop_turn(failure(pb.TurnError.AGENT_ERROR, message))
        else:
            state.log.notice(state.turn_id, pb.Notice.WARNING, message)
            stop_agent()

    async def examine() -> None:
        decide(await examiner.facts(call))

    if needs_facts(session, call):
        examiner.add(examine)
    else:
        decide(policy.NO_FACTS)


def _has_run(item: pb.Item, adapter: Adapter) -> bool:
    call = item.tool_call
    if adapter.verified and call.category == pb.ToolCall.OTHER:  # a question, or a wait for a sub-agent
        return False
    if item.status == pb.Item.FAILED:
        # A call with bad arguments fails before it asks. But not every agent gives a command's exit code.
        return call.command.HasField("exit_code") or (bool(call.command.line) and not adapter.verified)
    return item.status in (pb.Item.STATUS_UNSPECIFIED, pb.Item.COMPLETED)
