"""The options that become a session's settings."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import click
from click import BadParameter

from sandlot import v1 as pb
from sandlot_server.cli import extensions
from sandlot_server.cli.options import duration, not_empty, pairs
from sandlot_server.cli.parsing import Option
from sandlot_server.errors import suggest

_CATEGORIES = {name.lower(): value for name, value in pb.ToolCall.Category.items() if value}
_PATTERN_FIELDS = {"command": "command", "path": "path", "edit": "path", "read": "path"}  # else "tool"
_MAX_COUNT = 2**63 - 1


def _text(metavar: str, help: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=help)


Attachments = Annotated[list[Path] | None, _text("FILE", "An image or a file for the prompt.")]
SecretNames = Annotated[list[str] | None, _text("NAME", "Pass on this variable of yours, as a secret.")]


@dataclass(frozen=True)
class SessionOptions:
    agent: Annotated[str | None, _text("NAME", "An id from `sandlot agents list`.", "--agent", "-a")] = None
    endpoint: Annotated[str | None, _text("NAME", "Where model calls go; `scripted` needs no key.")] = None
    model: Annotated[str | None, _text("NAME", "The model.", "--model", "-m")] = None
    mode: Annotated[
        Literal["default", "plan"] | None,
        Option(help="In plan mode the agent proposes a plan before it edits."),
    ] = None
    effort: Annotated[str | None, _text("LEVEL", "How hard the model thinks, such as low or high.")] = None
    system_prompt: Annotated[str | None, _text("TEXT", "Instructions added to the agent's own.")] = None
    allow: Annotated[
        list[str] | None,
        _text("RULE", "Allow without asking: 'command:git status*', 'edit:src/**', 'tool:NAME', read, ..."),
    ] = None
    deny: Annotated[list[str] | None, _text("RULE", "Refuse without asking. It wins over --allow.")] = None
    otherwise: Annotated[
        Literal["ask", "allow", "deny"] | None,
        Option(help="What to do when no rule matches. [default: ask]"),
    ] = None
    answer_within: Annotated[str | None, _text("DURATION", "Deny what nobody answers in this time.")] = None
    mcp: Annotated[list[str] | None, _text("NAME=COMMAND|URL", "An MCP server.")] = None
    mcp_config: Annotated[Path | None, _text("FILE", "A JSON file with `mcpServers`.")] = None
    skill: Annotated[list[Path] | None, _text("DIR", "A folder with a SKILL.md.")] = None
    trust_workspace: Annotated[
        bool | None, Option(help="Load the repository's MCP servers, skills, hooks, commands and sub-agents.")
    ] = None
    tools: Annotated[Path | None, _text("FILE", "A JSON list of tools that you answer yourself.")] = None
    delegate: Annotated[list[str] | None, _text("PROFILE", "Let the agent hand tasks to this profile.")] = (
        None
    )
    env: Annotated[list[str] | None, _text("NAME=VALUE", "A variable for the agent.")] = None
    secret: SecretNames = None
    label: Annotated[list[str] | None, _text("KEY=VALUE", "A label for the session.")] = None
    retries: Annotated[
        int | None, Option(metavar="N", type=click.IntRange(0, 20), help="Try a failed turn again.")
    ] = None
    fallback: Annotated[list[str] | None, _text("AGENT[:MODEL]|:MODEL", "Who takes over after that.")] = None

    def settings(self) -> dict[str, Any]:
        """Those that were given, but for the agent. The server lays them over a profile's or a session's."""
        servers = [extensions.mcp_server(*pair) for pair in pairs(self.mcp, "--mcp").items()]
        servers += extensions.read_mcp_servers(self.mcp_config) if self.mcp_config else []
        given = {
            "endpoint": self.endpoint,
            "model": self.model,
            "mode": self.mode and self.mode.upper(),
            "effort": self.effort,
            "system_prompt": self.system_prompt,
            "permission_policy": self._policy(),
            "retry_policy": self._retry_policy(),
            "mcp_servers": servers if servers or self.mcp_config else None,
            "skills": [extensions.read_skill(folder) for folder in self.skill or ()] or None,
            "trust_workspace": self.trust_workspace,
            "tools": extensions.read_tools(self.tools) if self.tools else None,
            "delegation": pb.Delegation(profiles=self.delegate) if self.delegate else None,
            "env": pairs(self.env, "--env") or None,
            "secrets": read_secrets(self.secret) or None,
            "labels": pairs(self.label, "--label") or None,
        }
        return {name: value for name, value in given.items() if value is not None}

    def turned_off(self, session: pb.Session) -> dict[str, Any]:
        """What the options ask to be empty and the session still has, since a merge skips empty values."""
        off: dict[str, Any] = {}
        if self.retries == 0 and session.retry_policy.max_retries:
            off["retry_policy"] = {"max_retries": 0}
        if self.trust_workspace is False and session.trust_workspace:
            off["trust_workspace"] = False
        if self.mcp_config and session.mcp_servers and not self.settings()["mcp_servers"]:
            off["mcp_servers"] = []
        return off

    def _retry_policy(self) -> pb.RetryPolicy | None:
        if self.retries is None and not self.fallback:
            return None
        policy = pb.RetryPolicy()
        if self.retries is not None:
            policy.max_retries = self.retries
        for agent, _, model in (text.partition(":") for text in self.fallback or ()):
            policy.fallbacks.add(agent=agent, model=model)
        return policy

    def _policy(self) -> pb.PermissionPolicy | None:
        if not (self.allow or self.deny or self.otherwise or self.answer_within):
            return None
        policy = pb.PermissionPolicy()
        policy.rules.extend([*rules(self.deny, "deny"), *rules(self.allow, "allow")])
        if self.otherwise:
            policy.default_action = pb.PermissionPolicy.Action.Value(self.otherwise.upper())
        if self.answer_within:
            policy.timeout.FromTimedelta(duration(self.answer_within, "--answer-within"))
        return policy


@dataclass(frozen=True)
class BudgetOptions:
    max_cost: Annotated[float | None, Option(metavar="USD", help="Stop past this cost.")] = None
    max_tokens: Annotated[int | None, Option(metavar="N", help="Stop past this many tokens.")] = None
    max_tool_calls: Annotated[int | None, Option(metavar="N", help="Stop past this many tool calls.")] = None
    max_time: Annotated[str | None, _text("DURATION", "Stop past this working time, such as 10m.")] = None

    def budget(self) -> pb.Budget | None:
        if max(abs(self.max_tokens or 0), abs(self.max_tool_calls or 0)) > _MAX_COUNT:
            raise BadParameter("the budget is too large. Leave it out for no bound.")
        given = pb.Budget(
            max_cost_usd=self.max_cost, max_tokens=self.max_tokens, max_tool_calls=self.max_tool_calls
        )
        if self.max_time:
            given.max_working_time.FromTimedelta(duration(self.max_time, "--max-time"))
        return given if given.ListFields() else None


@dataclass(frozen=True)
class TurnOptions:
    budget: BudgetOptions
    var: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="For the profile's prompt template.")
    ] = None
    check: Annotated[
        str | None,
        Option(
            metavar="COMMAND",
            callback=not_empty,
            help="Must succeed; its failure goes back to the agent.",
        ),
    ] = None
    allow_empty_workspace: Annotated[
        bool, Option("--allow-empty-workspace", help="Go on in an empty folder if the session's is gone.")
    ] = False

    def fields(self) -> dict[str, Any]:
        return {
            "variables": pairs(self.var, "--var"),
            "check": self.check,
            "allow_empty_workspace": self.allow_empty_workspace,
            "budget": self.budget.budget(),
        }


def rules(texts: list[str] | None, action: str) -> list[pb.PermissionRule]:
    return [_rule(text, action) for text in texts or ()]


def _rule(text: str, action: str) -> pb.PermissionRule:
    """KIND or KIND:PATTERN, where the kind is a category, `tool` or `path`."""
    kind, colon, pattern = text.partition(":")
    kind, kinds = kind.strip().lower(), [*_CATEGORIES, "path", "tool"]
    if kind not in kinds:
        hint = f"{text!r} is not KIND or KIND:PATTERN, such as 'command:git status*'. {suggest(kind, kinds)}"
        raise BadParameter(hint, param_hint=f"--{action}")
    if not pattern.strip() and (colon or kind not in _CATEGORIES):
        raise BadParameter(f"{text!r} has no pattern. Write {kind}:PATTERN.", param_hint=f"--{action}")
    fields: dict[str, Any] = {_PATTERN_FIELDS.get(kind, "tool"): pattern.strip(), "action": action.upper()}
    return pb.PermissionRule(category=_CATEGORIES.get(kind, pb.ToolCall.CATEGORY_UNSPECIFIED), **fields)


def read_secrets(names: list[str] | None) -> dict[str, str]:
    return {name: _secret(name) for name in names or ()}


def _secret(name: str) -> str:
    if "=" in name:
        raise BadParameter(
            "give a variable's name only: other users can read a command line.", param_hint="--secret"
        )
    if name not in os.environ:
        raise BadParameter(f"the variable {name} is not set. Export it first.", param_hint="--secret")
    return os.environ[name]
