"""Decides a tool call by a session's permission policy."""

import hashlib
import posixpath
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import TypeAlias

from sandlot import v1 as pb
from sandlot_server.agents.contract import Adapter
from sandlot_server.errors import InvalidArgument
from sandlot_server.sessions.permissions import patterns, shell
from sandlot_server.sessions.permissions.shell_wrappers import without_options, wrapped_by

MAX_RULES = 256
MAX_PATTERN_LENGTH = 1024
_MAX_PATH_LENGTH = 4096
_MAX_PATH_DEPTH = 64

ALLOW, ASK, DENY = pb.PermissionPolicy.ALLOW, pb.PermissionPolicy.ASK, pb.PermissionPolicy.DENY
STRICTNESS = {ALLOW: 0, ASK: 1, DENY: 2}
_Category: TypeAlias = pb.ToolCall.Category.ValueType
_ALL_CATEGORIES = frozenset(filter(None, pb.ToolCall.Category.values()))


@dataclass(frozen=True)
class Verdict:
    action: pb.PermissionPolicy.Action.ValueType  # ALLOW, ASK or DENY
    rule: int | None  # None: the default action


@dataclass(frozen=True)
class _Part:
    """One thing that a call does. With no command and no path, it matches only rules that name neither."""

    command: str = ""
    aliases: tuple[str, ...] = ()  # further spellings, which only restricting rules match
    known_starts: tuple[str, ...] = ()  # if the shell expands some of it: its spellings up to there
    path: str = ""
    unknown_path: bool = False
    needs_allowing: bool = True  # False: it counts only if a rule for its command or path restricts it


def decide(policy: pb.PermissionPolicy, call: pb.ToolCall, cwd: str) -> Verdict:
    rules = [(at, rule) for at, rule in enumerate(policy.rules) if _is_about(rule, call)]
    default = Verdict(policy.default_action or ASK, None)
    has_patterns = any(rule.command or rule.path for _, rule in rules)
    verdicts: list[Verdict] = []
    doubts: list[Verdict] = []
    for part in _within_time(_parts(call, cwd)) if has_patterns else [_Part()]:
        for at, rule in rules:
            if _matches(rule, part, cwd):
                if part.needs_allowing or rule.command or rule.path:
                    verdicts.append(Verdict(rule.action, at))
                break
            if rule.action != ALLOW and _may_match(rule, part):
                doubts.append(Verdict(rule.action, at))
        else:
            verdicts += [default] if part.needs_allowing else []
    verdict = _strictest(verdicts)
    # What a restricting rule might match is never let through unseen.
    return _strictest(doubts) if doubts and verdict.action == ALLOW else verdict


def grant_keys(call: pb.ToolCall, cwd: str) -> frozenset[str]:
    """What ALLOW_FOR_SESSION covers. Digests, as a command line may be long and may hold a secret."""
    if call.command.line:
        covered = [f"command {call.command.line}"]
    else:
        use = str(call.category) if call.category in (pb.ToolCall.EDIT, pb.ToolCall.READ) else call.name
        covered = [f"path {use} {patterns.absolute(path, cwd)}" for path in _paths(call)]
    return frozenset(hashlib.sha256(it.encode()).hexdigest() for it in covered or [f"tool {call.name}"])


def _strictest(verdicts: list[Verdict]) -> Verdict:
    return max(verdicts, key=lambda verdict: STRICTNESS[verdict.action])


def _is_about(rule: pb.PermissionRule, call: pb.ToolCall) -> bool:
    return (
        (not rule.category or rule.category == call.category)
        and (not rule.tool or patterns.matches(rule.tool.lower(), call.name.lower()))
        and (not rule.command or _is_command(call))
    )


def _is_command(call: pb.ToolCall) -> bool:
    return call.category == pb.ToolCall.COMMAND or bool(call.command.line)


def _matches(rule: pb.PermissionRule, part: _Part, cwd: str) -> bool:
    if rule.path:
        return bool(part.path) and patterns.matches_path(rule.path, part.path, cwd)
    if not rule.command or rule.command == "*":
        return True
    spellings = (part.command,) if rule.action == ALLOW else (part.command, *part.aliases)
    return any(text and patterns.matches_command(rule.command, text) for text in spellings)


def _may_match(rule: pb.PermissionRule, part: _Part) -> bool:
    if rule.path:
        return part.unknown_path
    return any(patterns.may_match_command(rule.command, start) for start in part.known_starts)


def _within_time(parts: Iterator[_Part]) -> Iterator[_Part]:
    """Many parts times many rules could hold up the server. What is left by then counts as unknown."""
    deadline = time.thread_time() + shell.MAX_SECONDS
    for part in parts:
        if time.thread_time() > deadline:
            yield _Part(known_starts=("",), unknown_path=True)
            return
        yield part


def _parts(call: pb.ToolCall, cwd: str) -> Iterator[_Part]:
    paths = _paths(call)
    if _is_command(call):
        line = shell.split(call.command.line) if call.command.line else shell.Line([shell.UNKNOWN])
        wrapped = wrapped_by(line.commands)
        yield from (_command_part(words, needs_allowing=True) for words in line.commands)
        yield from (_command_part(words, needs_allowing=False) for words in wrapped.commands)
        if line.does_more or not line.commands:
            yield _Part()
        folder = patterns.absolute(call.command.cwd, cwd)
        for path in (*paths, *line.files, *wrapped.files):
            yield _path_part(path, folder, needs_allowing=False)
        return
    yield from (_path_part(path, cwd, needs_allowing=True) for path in paths)
    if not paths:
        yield _Part(unknown_path=call.category == pb.ToolCall.EDIT)


def _command_part(words: shell.Words, needs_allowing: bool) -> _Part:
    program = words[0]
    names = (program.text, posixpath.basename(program.text))
    known = [word.text for word in takewhile(lambda word: word.known, words)]
    # However `build/*` is expanded, it starts with `build/`.
    stem = "".join(re.findall(r"^[\w./-]+", words[len(known)].text)) if len(known) < len(words) else ""
    starts = tuple(" ".join([name, *known[1:], stem]) if known else "" for name in names)
    readings = (words[1:], *without_options(words[1:]))
    spellings = tuple(" ".join([name, *(word.text for word in rest)]) for rest in readings for name in names)
    # A program named "git status" is not git.
    is_plain = program.known and program.text.split() == [program.text]
    return _Part(
        command=spellings[0] if is_plain else "",
        aliases=spellings,
        known_starts=starts if len(known) < len(words) else (),
        needs_allowing=needs_allowing,
    )


def _path_part(path: str, cwd: str, needs_allowing: bool) -> _Part:
    # Agents expand `~` to a home that is not known here.
    if path.startswith("~") or len(path) > _MAX_PATH_LENGTH or path.count("/") > _MAX_PATH_DEPTH:
        return _Part(unknown_path=needs_allowing, needs_allowing=needs_allowing)
    return _Part(path=patterns.absolute(path, cwd), needs_allowing=needs_allowing)


def _paths(call: pb.ToolCall) -> list[str]:
    changed = (path for change in call.file_changes for path in (change.path, change.old_path))
    return [path for path in dict.fromkeys((*call.paths, *changed)) if path]


def validate(policy: pb.PermissionPolicy, adapter: Adapter) -> None:
    if policy.default_action and policy.default_action not in STRICTNESS:
        raise _malformed("default_action must be ASK, ALLOW or DENY.")
    if policy.HasField("timeout") and policy.timeout.ToNanoseconds() <= 0:
        raise _malformed("timeout must be positive. Leave it unset to wait for ever.")
    if len(policy.rules) > MAX_RULES:
        raise _malformed(f"rules has {len(policy.rules)} entries, and the most is {MAX_RULES}. Merge some.")
    for at, rule in enumerate(policy.rules):
        if mistake := _mistake_in(rule):
            raise _malformed(f"rules[{at}] {mistake}")
        about = _categories(rule)
        if rule.action != ALLOW and not about & adapter.asks_about:
            asked = _listed(adapter.asks_about)
            raise InvalidArgument(
                "NOT_ENFORCEABLE",
                f"permission_policy.rules[{at}] would never apply: {adapter.title} does not ask about "
                f"{_listed(about)} calls (it asks about: {asked or 'nothing'}). Remove the rule, choose "
                "another agent, or confine this one in an isolating sandbox.",
            )


def _mistake_in(rule: pb.PermissionRule) -> str:
    if rule.action not in STRICTNESS:
        return "needs an action: ASK, ALLOW or DENY."
    if rule.category not in pb.ToolCall.Category.values():
        return f"has an unknown category. Use one of {_listed(_ALL_CATEGORIES)}."
    # Also what a misspelt key looks like after the HTTP front has dropped it.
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
    if rule.category or rule.command:
        return frozenset({rule.category or pb.ToolCall.COMMAND})
    if rule.tool.lower().startswith("mcp__"):
        return frozenset({pb.ToolCall.MCP})
    return frozenset({pb.ToolCall.EDIT, pb.ToolCall.READ}) if rule.path else _ALL_CATEGORIES


def _listed(categories: frozenset[_Category]) -> str:
    return ", ".join(map(pb.ToolCall.Category.Name, sorted(categories)))


def _malformed(cause: str) -> InvalidArgument:
    return InvalidArgument("BAD_PERMISSION_POLICY", f"permission_policy.{cause}")
