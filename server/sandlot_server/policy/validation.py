"""Refuses a permission policy that is malformed, or has a rule that could never apply."""

import re
from typing import TypeAlias

from sandlot import v1 as pb
from sandlot_server.agents.contract import Adapter
from sandlot_server.errors import InvalidArgument

ALLOW = pb.PermissionPolicy.ALLOW
_ACTIONS = (ALLOW, pb.PermissionPolicy.ASK, pb.PermissionPolicy.DENY)
MAX_RULES = 256
MAX_PATTERN_LENGTH = 1024

_Category: TypeAlias = pb.ToolCall.Category.ValueType
_ALL_CATEGORIES = frozenset(filter(None, pb.ToolCall.Category.values()))
_FILE_CATEGORIES = frozenset({pb.ToolCall.EDIT, pb.ToolCall.READ})


def validate_policy(policy: pb.PermissionPolicy, adapter: Adapter | None) -> None:
    if policy.default_action and policy.default_action not in _ACTIONS:
        raise _malformed("default_action must be ASK, ALLOW or DENY.")
    if policy.HasField("timeout") and policy.timeout.ToNanoseconds() <= 0:
        raise _malformed("timeout must be positive. Leave it unset to wait for ever.")
    if len(policy.rules) > MAX_RULES:
        raise _malformed(f"rules has {len(policy.rules)} entries, and the most is {MAX_RULES}. Merge some.")
    for at, rule in enumerate(policy.rules):
        if mistake := _mistake_in(rule):
            raise _malformed(f"rules[{at}] {mistake}")
        about = _categories(rule)
        if adapter and rule.action != ALLOW and not about & adapter.asks_about:
            asked = _listed(adapter.asks_about)
            by_path = about <= _FILE_CATEGORIES and pb.ToolCall.COMMAND in adapter.asks_about
            raise InvalidArgument(
                "NOT_ENFORCEABLE",
                f"permission_policy.rules[{at}] would never apply: {adapter.title} does not ask about "
                f"{_listed(about)} calls (it asks about: {asked or 'nothing'}). Remove the rule, choose "
                "another agent, or confine this one in an isolating sandbox."
                + (" With a path, it would apply to the files that commands name." if by_path else ""),
            )


def _mistake_in(rule: pb.PermissionRule) -> str:
    if rule.action not in _ACTIONS:
        return "needs an action: ASK, ALLOW or DENY."
    if rule.category not in pb.ToolCall.Category.values():
        return f"has an unknown category. Use one of {_listed(_ALL_CATEGORIES)}."
    if not (rule.tool or rule.category or rule.command or rule.path):
        return "sets none of tool, category, command and path. For all calls, use default_action."
    for name, pattern in ("tool", rule.tool), ("command", rule.command), ("path", rule.path):
        if len(pattern) > MAX_PATTERN_LENGTH:
            return f"has a {name} of over {MAX_PATTERN_LENGTH} characters. Shorten it with `*`."
        if pattern and not pattern.strip():
            return f"has a blank {name}. Give a pattern, or remove it."
    if re.search(r"\||^\w+\(.*\)$", rule.tool):
        return "has a tool that is more than a name. Give each tool a rule; arguments go in command or path."
    if re.search(r"\{[^{}]*,[^{}]*\}", rule.path):
        return "has a path with choices in braces, and only `*` is special. Give each choice a rule."
    if rule.command and rule.path:
        return "sets both command and path, which are decided apart. Make it two rules."
    if rule.command and rule.category not in (0, pb.ToolCall.COMMAND):
        return "has a command, which only the category COMMAND has. Remove one of them."
    if rule.path and rule.action == ALLOW and rule.category == pb.ToolCall.COMMAND:
        return "allows commands by path, which is not known for a command. Use a command pattern."
    if rule.path and rule.category in (pb.ToolCall.WEB, pb.ToolCall.SUBAGENT):
        return "has a path, which calls of that category lack, so it would never match. Remove one of them."
    if rule.tool.lower().startswith("mcp__") and (rule.command or rule.category not in (0, pb.ToolCall.MCP)):
        return "names an MCP tool, whose category is MCP and which has no command. Keep only the tool."
    if rule.path.startswith("~"):
        return "has a path that starts with `~`. Write it absolute, or relative to cwd."
    if any("**" in name and name != "**" for name in rule.path.split("/")):
        return "has `**` inside a name. Write it between slashes, as in `src/**/*.py`."
    return _mistake_in_command(rule.command) if rule.command else ""


def _mistake_in_command(pattern: str) -> str:
    unquoted = re.sub(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*+\"""", "", pattern, flags=re.DOTALL)
    if re.search(r"""['"\\]""", unquoted):
        return "has a command with an open quote or a last backslash. Close or remove it."
    if re.search(r"[;&|<>\n]", unquoted) or re.match(r"\s*\w+=", unquoted):
        return (
            "has a command with an operator, a redirection or an assignment, so it would never match: lines "
            "are split first. Give each simple command a rule of its own."
        )
    return ""


def _categories(rule: pb.PermissionRule) -> frozenset[_Category]:
    """The calls that it can apply to. A path rule also judges the files that a command names."""
    if rule.path and rule.category in _FILE_CATEGORIES:
        return frozenset({rule.category, pb.ToolCall.COMMAND})
    if rule.category or rule.command:
        return frozenset({rule.category or pb.ToolCall.COMMAND})
    if rule.tool.lower().startswith("mcp__"):
        return frozenset({pb.ToolCall.MCP})
    return _FILE_CATEGORIES | {pb.ToolCall.COMMAND} if rule.path else _ALL_CATEGORIES


def _listed(categories: frozenset[_Category]) -> str:
    return ", ".join(map(pb.ToolCall.Category.Name, sorted(categories)))


def _malformed(cause: str) -> InvalidArgument:
    return InvalidArgument("BAD_PERMISSION_POLICY", f"permission_policy.{cause}")
