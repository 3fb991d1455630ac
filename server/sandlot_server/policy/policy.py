"""Decides a tool call by a permission policy. It is pure: all that it knows of files is in `Facts`."""

import fnmatch
import hashlib
import posixpath
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from sandlot import v1 as pb
from sandlot_server.policy import patterns, shell
from sandlot_server.policy.command_files import Kinds, Use
from sandlot_server.policy.shell_wrappers import without_options, wrapped_by
from sandlot_server.policy.uses import is_command, paths_of, uses_of
from sandlot_server.sandboxes.contract import Findings

_MAX_PATH_LENGTH = 4096
_MAX_PATH_DEPTH = 64

ALLOW, ASK, DENY = pb.PermissionPolicy.ALLOW, pb.PermissionPolicy.ASK, pb.PermissionPolicy.DENY
STRICTNESS = {ALLOW: 0, ASK: 1, DENY: 2}


@dataclass(frozen=True)
class Facts:
    """What the sandbox said of the paths of a call and of the rules. Any other is taken as it is written."""

    found: Findings = field(default_factory=Findings)
    home: str = ""
    failed: bool = False  # the sandbox could not tell, so no path is known

    def names(self, path: str) -> list[str]:
        """The last is the real one."""
        return self.found.names.get(path) or [patterns.absolute(path, "/")]

    def is_unsure(self, path: str) -> bool:
        return self.failed or path in self.found.unsure

    def expanded(self, use: Use) -> list[str]:
        return self.found.matches.get(use.path, []) if use.is_glob else [use.path]


NO_FACTS = Facts()


@dataclass(frozen=True)
class Verdict:
    action: pb.PermissionPolicy.Action.ValueType  # ALLOW, ASK or DENY
    rule: int | None  # None: the default action
    # Restricted files that the call does not name but could reach, as a search does. "" is an unknown one.
    reaches: frozenset[str] = frozenset()


@dataclass(frozen=True)
class _Part:
    """One thing that a call does. With no command and no path, it matches only rules that name neither."""

    command: str = ""
    aliases: tuple[str, ...] = ()  # further spellings, which only restricting rules match
    known_starts: tuple[str, ...] = ()  # if the shell expands some of it: its spellings up to there
    path: str = ""
    unknown_path: bool = False  # with a `path`: some file below that folder
    kinds: Kinds = frozenset()  # the categories of path rules that it is under, besides the call's own
    needs_allowing: bool = True  # False: it counts only if a rule for its command or path restricts it
    only_reached: bool = False  # the call may or may not touch it, so a restricting rule asks


def decide(policy: pb.PermissionPolicy, call: pb.ToolCall, cwd: str, facts: Facts = NO_FACTS) -> Verdict:
    rules = [(at, rule) for at, rule in enumerate(policy.rules) if _is_about(rule, call)]
    where = {at: places(rule, cwd, facts) for at, rule in rules if rule.path}
    default = Verdict(policy.default_action or ASK, None)
    has_patterns = any(rule.command or rule.path for _, rule in rules)
    verdicts: list[Verdict] = []
    doubts: list[Verdict] = []
    reached: dict[str, int] = {}
    for part in _within_time(_parts(call, cwd, facts, bool(where))) if has_patterns else [_Part()]:
        for at, rule in rules:
            if rule.category not in (0, call.category, *part.kinds):
                continue
            matches = _matches_path(where[at], part) if rule.path else _matches_command(rule, part)
            restricts = rule.action != ALLOW and (matches or _may_match(rule, part))
            if part.only_reached:
                if restricts and rule.path:
                    reached.setdefault("" if part.unknown_path else part.path, at)
            elif matches and (part.needs_allowing or (restricts and (rule.command or rule.path))):
                verdicts.append(Verdict(rule.action, at))
            elif restricts and not matches:
                doubts.append(Verdict(rule.action, at))
            if matches:
                break
        else:
            verdicts += [default] if part.needs_allowing else []
    verdict = max(verdicts, key=strictness)
    # What a restricting rule might match is never let through unseen.
    if doubts and verdict.action == ALLOW:
        verdict = max(doubts, key=strictness)
    if reached and verdict.action != DENY:
        return Verdict(ASK, min(reached.values()), frozenset(reached))
    return verdict


def places(rule: pb.PermissionRule, cwd: str, facts: Facts) -> list[tuple[str, str]]:
    """Each path under which the rule applies, with its pattern from there."""
    anchorings = patterns.anchorings(rule.path, cwd)
    if rule.action != ALLOW:
        return list(dict.fromkeys((name, rest) for start, rest in anchorings for name in facts.names(start)))
    # It follows links only into the workspace. One inside it, which the agent can make, must not widen it.
    start, rest = anchorings[0]
    workspace = facts.names(cwd)[-1].rstrip("/")
    inside = [name for name in facts.names(start) if f"{name}/".startswith(f"{workspace}/")]
    return [(name, rest) for name in (start, *inside[:1])]


def grant_keys(
    call: pb.ToolCall, cwd: str, facts: Facts = NO_FACTS, reaches: Iterable[str] = ()
) -> frozenset[str]:
    """What ALLOW_FOR_SESSION covers. Digests, as a command line may be long and may hold a secret."""
    if call.command.line:
        covered = [f"command {call.command.line}"]
    else:
        use = str(call.category) if call.category in (pb.ToolCall.EDIT, pb.ToolCall.READ) else call.name
        covered = [f"path {use} {facts.names(posixpath.join(cwd, path))[-1]}" for path in paths_of(call)]
    covered = covered or [f"tool {call.name}"]
    covered += [f"{covered[0]} reaches {path}" for path in reaches]
    return frozenset(hashlib.sha256(it.encode(errors="replace")).hexdigest() for it in covered)


def is_plausible(path: str) -> bool:
    return len(path) <= _MAX_PATH_LENGTH and path.count("/") <= _MAX_PATH_DEPTH


def strictness(verdict: Verdict) -> tuple[int, bool]:
    """Of equals, a rule that restricts is named before the default action."""
    return STRICTNESS[verdict.action], verdict.action != ALLOW and verdict.rule is not None


def _is_about(rule: pb.PermissionRule, call: pb.ToolCall) -> bool:
    return (
        (rule.category in (0, call.category) or bool(rule.path))
        and (not rule.tool or patterns.matches(rule.tool.lower(), call.name.lower()))
        and (not rule.command or is_command(call))
    )


def _matches_path(where: list[tuple[str, str]], part: _Part) -> bool:
    return bool(part.path) and any(
        patterns.matches_path(rest, part.path, start)
        for start, rest in where
        if not part.unknown_path or rest.endswith("**")
    )


def _matches_command(rule: pb.PermissionRule, part: _Part) -> bool:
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
            kinds = frozenset({pb.ToolCall.READ, pb.ToolCall.EDIT})
            yield _Part(known_starts=("",), unknown_path=True, kinds=kinds)
            return
        yield part


def _parts(call: pb.ToolCall, cwd: str, facts: Facts, with_files: bool) -> Iterator[_Part]:
    if is_command(call):
        line = shell.split(call.command.line) if call.command.line else shell.Line([shell.UNKNOWN])
        yield from (_command_part(words, needs_allowing=True) for words in line.commands)
        yield from (
            _command_part(words, needs_allowing=False) for words in wrapped_by(line.commands).commands
        )
        if line.does_more or not line.commands:
            yield _Part()
    elif paths := paths_of(call):
        for path in paths:
            whole = posixpath.join(cwd, path)
            is_lost = facts.is_unsure(whole) and whole not in facts.found.inside
            # Agents expand `~` to a home that is not known here.
            if path.startswith("~") or not is_plausible(whole) or is_lost:
                yield _Part(unknown_path=True)
            else:
                yield _Part(path=facts.names(whole)[-1])
    else:
        yield _Part(unknown_path=call.category == pb.ToolCall.EDIT)
    if with_files:
        for use in uses_of(call, cwd, facts.home):
            yield from _file_parts(use, facts)


def _file_parts(use: Use, facts: Facts) -> Iterator[_Part]:
    """A file is restricted under any of its names. Only the real one allows, which `_parts` sees to."""

    def part(path: str, *, reached: bool = False, unknown: bool = False) -> _Part:
        return _Part(
            path=path, unknown_path=unknown, kinds=use.kinds, needs_allowing=False, only_reached=reached
        )

    if not use.path or (use.is_glob and facts.is_unsure(use.path)):
        yield part("", reached=True, unknown=True)
    for path in facts.expanded(use):
        if not path or not is_plausible(path) or (use.if_exists and path in facts.found.missing):
            continue
        yield from map(part, facts.names(path))
        if facts.is_unsure(path) and (use.deep or path not in facts.found.inside):
            folder = facts.names(path)[-1] if path in facts.found.inside else ""
            yield part(folder, reached=True, unknown=True)
        for file in facts.found.inside.get(path, ()) if use.deep else ():
            if _passes_filters(use, file[len(path) :]):
                yield from (part(name, reached=True) for name in facts.names(file))


def _passes_filters(use: Use, below: str) -> bool:
    """Searches differ in their globs. One that is more than a plain name leaves nothing out here."""

    def plain(glob: str) -> str:
        name = glob.removeprefix("**/")
        return "" if re.search(r"[/{\[\\,\s!]", name) else name

    name = posixpath.basename(below)
    if use.only and all(plain(glob) and not fnmatch.fnmatchcase(name, plain(glob)) for glob in use.only):
        return False
    if any(fnmatch.fnmatchcase(name, plain(glob)) for glob in use.skip):
        return False
    folders = below.split("/")[:-1]
    return not any(fnmatch.fnmatchcase(it, plain(glob)) for glob in use.skip_folders for it in folders if it)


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


def policies_of(session: pb.Session) -> dict[str, pb.PermissionPolicy]:
    """All that bind it, each by the prefix with which its rules are named."""
    inherited = {f"inherited_policies[{at}].": each for at, each in enumerate(session.inherited_policies)}
    project = {"project_policy.": session.project_policy} if session.HasField("project_policy") else {}
    return {"": session.permission_policy, **inherited, **project}
