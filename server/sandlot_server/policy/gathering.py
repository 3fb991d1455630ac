"""Asks the sandbox for the facts that a verdict needs. All of the policy's I/O is here."""

import posixpath
from collections.abc import Iterable
from dataclasses import replace

from sandlot import v1 as pb
from sandlot_server.policy import patterns, policy
from sandlot_server.policy.policy import Facts
from sandlot_server.policy.uses import is_command, paths_of, uses_of
from sandlot_server.sandboxes.contract import Sandbox, Survey
from sandlot_server.scoping import folder_name

_MAX_PATHS = 2000


def needs_facts(session: pb.Session, call: pb.ToolCall) -> bool:
    if _path_rules(session):
        return True
    return not is_command(call) and bool(paths_of(call))  # a grant is for the real path


async def gather(session: pb.Session, sandbox: Sandbox, call: pb.ToolCall) -> Facts:
    cwd, rules = session.cwd, _path_rules(session)
    home = (await sandbox.home(folder_name(session))).path if is_command(call) else ""
    uses = [use for use in uses_of(call, cwd, home) if use.path and policy.is_plausible(use.path)]
    if len(uses) > _MAX_PATHS:
        return Facts(failed=True)
    anchors = [anchor for rule in rules for anchor, _ in patterns.anchorings(rule.path, cwd)]
    paths = [cwd, *anchors, *(use.path for use in uses if not use.is_glob)]
    found = await sandbox.survey(Survey(paths, globs=[use.path for use in uses if use.is_glob]))
    facts = Facts(found, home)

    deep = [path for use in uses if use.deep for path in facts.expanded(use) if path in found.folders]
    restricting = [rule for rule in rules if rule.action != policy.ALLOW]
    if not deep or not restricting:
        return facts
    wanted = [patterns.loosely(*place) for rule in restricting for place in policy.places(rule, cwd, facts)]
    below = await sandbox.survey(Survey(folders=list(dict.fromkeys(deep)), wanted=wanted))
    names, unsure = below.names | found.names, found.unsure + below.unsure
    return Facts(replace(found, names=names, inside=below.inside, unsure=unsure), home)


async def denied_paths(session: pb.Session, sandbox: Sandbox, paths: Iterable[str]) -> set[str]:
    """Those that a DENY or ASK rule for a path keeps an agent from reading unasked, by any of their names."""
    calls = {path: _read(posixpath.join(session.cwd, path)) for path in paths}
    if not calls or not _path_rules(session):
        return set()
    facts = await gather(session, sandbox, _read(*(call.paths[0] for call in calls.values())))
    denied = set()
    for each in policy.policies_of(session).values():
        rules = [rule for rule in each.rules if rule.path or rule.action == policy.ALLOW]
        by_path = pb.PermissionPolicy(default_action=policy.ALLOW, rules=rules)
        verdicts = {path: policy.decide(by_path, call, session.cwd, facts) for path, call in calls.items()}
        denied |= {path for path, verdict in verdicts.items() if verdict.action != policy.ALLOW}
    return denied


def _read(*paths: str) -> pb.ToolCall:
    return pb.ToolCall(name="read_file", category=pb.ToolCall.READ, paths=paths)


def _path_rules(session: pb.Session) -> list[pb.PermissionRule]:
    policies = policy.policies_of(session).values()
    return [rule for each in policies for rule in each.rules if rule.path]
