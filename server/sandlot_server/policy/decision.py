"""Judges a tool call for a session: by its policies, its mode and its grants. It is pure, as `policy` is."""

from collections.abc import Set
from dataclasses import dataclass, field

from sandlot import v1 as pb
from sandlot_server.agents.contract import Adapter
from sandlot_server.agents.mapping import workspace_path
from sandlot_server.policy import policy
from sandlot_server.policy.command_files import changes_nothing
from sandlot_server.policy.own_tools import is_own_tool

Request = pb.PermissionRequest
_NAMED_FILES = 3


@dataclass(frozen=True)
class Judgement:
    answer: Request = field(
        default_factory=Request
    )  # the fields of a decision; none if a person must make it
    grant_keys: frozenset[str] = frozenset()  # what ALLOW_FOR_SESSION would cover
    restriction: str = ""  # the rule, or plan mode, that forbids it to run unasked; not a default action
    warning: str = ""  # for the person who decides


def judge(session: pb.Session, grants: Set[str], call: pb.ToolCall, facts: policy.Facts) -> Judgement:
    policies = policy.policies_of(session)
    verdicts = {owner: policy.decide(each, call, session.cwd, facts) for owner, each in policies.items()}
    reaches = sorted({path for verdict in verdicts.values() for path in verdict.reaches})
    keys = policy.grant_keys(call, session.cwd, facts, reaches)
    if is_own_tool(session, call):
        verdicts = {owner: each for owner, each in verdicts.items() if each.rule is not None}
        if not verdicts:
            return Judgement(Request(decision=Request.ALLOW_ONCE, decider=Request.OWN_TOOL), keys)
    owner, verdict = max(verdicts.items(), key=lambda pair: policy.strictness(pair[1]))
    decider = Request.DEFAULT_ACTION if verdict.rule is None else Request.RULE
    rule = "" if verdict.rule is None else f"{owner}rules[{verdict.rule}]"
    restriction = rule if verdict.action != policy.ALLOW else ""
    planning = session.mode == pb.Session.PLAN
    # A command can edit too, so in plan mode it takes a rule or a person.
    may_edit = planning and call.category == pb.ToolCall.COMMAND and not rule
    if (planning and call.category == pb.ToolCall.EDIT) or (
        may_edit and not changes_nothing(call.command.line)
    ):
        restriction = restriction or "plan mode"

    if verdict.action == policy.DENY:
        message = "The session's permission policy does not allow this."
        answer = Request(decision=Request.DENY, decider=decider, decided_by=rule, message=message)
    elif planning and call.category == pb.ToolCall.EDIT:
        message = "Nothing may be edited in plan mode. Propose a plan instead."
        answer = Request(decision=Request.DENY, decider=Request.PLAN_MODE, message=message)
    elif may_edit:
        answer = Request()
    elif verdict.action == policy.ALLOW:
        answer = Request(decision=Request.ALLOW_ONCE, decider=decider, decided_by=rule)
    elif keys <= grants:
        answer, restriction = Request(decision=Request.ALLOW_ONCE, decider=Request.GRANT), ""
    else:
        answer = Request()
    return Judgement(answer, keys, restriction, _warning(reaches, session.cwd, rule))


def must_be_audited(session: pb.Session, adapter: Adapter, item: pb.Item) -> bool:
    """For an item that ended with no request for permission: whether it ran, and a rule might cover it."""
    call, policies = item.tool_call, policy.policies_of(session).values()
    restricted = any(rule.action != policy.ALLOW for each in policies for rule in each.rules)
    if not (item.HasField("tool_call") and (restricted or session.mode == pb.Session.PLAN)):
        return False
    # The server decides its own tools when they arrive. OTHER is a question, or a wait for a sub-agent.
    if is_own_tool(session, call) or (adapter.verified and call.category == pb.ToolCall.OTHER):
        return False
    if item.status == pb.Item.FAILED:
        # A call with bad arguments fails before it asks. But not every agent gives a command's exit code.
        return call.command.HasField("exit_code") or (bool(call.command.line) and not adapter.verified)
    return item.status in (pb.Item.STATUS_UNSPECIFIED, pb.Item.COMPLETED)


def _warning(reaches: list[str], cwd: str, rule: str) -> str:
    """It names only files of the workspace, since a sandbox may not be meant to know of others."""
    if not reaches:
        return ""
    inside = [name for path in reaches if path and not (name := workspace_path(path, cwd)).startswith("/")]
    named = ", ".join(inside[:_NAMED_FILES]).encode(errors="replace").decode() or "a file"
    more = " and more" if len(inside) > _NAMED_FILES else ""
    return f"could reach {named}{more}, which {rule} restricts"
