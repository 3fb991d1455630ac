"""The directive language, and script files, which give directives to natural prompts."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from sandlot_server.config.loader import read_text
from sandlot_server.errors import InvalidArgument, suggest

MAX_FLOOD = 1_000_000
_SECONDS = r"[0-9]{1,6}(?:\.[0-9]{1,3})?"
_LENGTH = rf"[0-9]{{1,6}}|{_SECONDS}s"

# Each verb's usage, and the pattern that splits its arguments.
SYNTAX = {
    "SAY": ("text", r"(.+)"),
    "THINK": ("text", r"(.+)"),
    "RUN": ("command", r"(.+)"),
    "WRITE": ("path text", r"(\S+) ?(.*)"),
    "EDIT": ("path old new", r"(\S+) +(\S+) ?(.*)"),
    "READ": ("path", r"(.+)"),
    "ASK": ("[multi|text]", r"(|multi|text)"),
    "TODO": ("", r""),
    "PLAN": ("text", r"(.+)"),
    "AGENT": ("directive ;; directive", r"(.+)"),
    "TOOL": ("name [json]", r"(\S+) *(.*)"),
    "RESULT": ("", r""),
    "RECALL": ("", r""),
    "SYSTEM": ("", r""),
    "CONTEXT": ("", r""),
    "TOOLS": ("", r""),
    "MODEL": ("", r""),
    "IMAGES": ("", r""),
    "FLOOD": ("count", r"([0-9]{1,18})"),
    "HANG": ("", r""),
    "FAIL": ("status [message]", r"([45][0-9][0-9])(?: +|$)(.*)"),
    "FLAKY": ("attempts status", r"([0-9]{1,3}) +([45][0-9][0-9])"),
    "OUTAGE": (
        "calls|seconds status|drop [wait]",
        rf"({_LENGTH}) +([45][0-9][0-9]|drop)(?: +|$)([0-9]{{0,9}})",
    ),
    "RATE_LIMIT": ("seconds", r"([0-9]{1,9})s?"),
    "QUOTA": ("", r""),
    "BREAK": ("[calls|seconds]", rf"({_LENGTH}|)"),
    "CUT": ("[calls|seconds]", rf"({_LENGTH}|)"),
    "ERROR": ("[calls|seconds]", rf"({_LENGTH}|)"),
    "MAX_TOKENS": ("", r""),
    "SLOW": ("seconds", rf"({_SECONDS})s?"),
    "CALLS": ("", r""),
    "USAGE": ("none|input read written output", rf"none|{' +'.join(['([0-9]{1,9})'] * 4)}"),
    "REFUSE": ("images|word", r"(\S+)"),
    "WINDOW": ("tokens", r"([0-9]{1,9})"),
    "WAVER": ("", r""),
    "NEXT": ("", r""),
}
_DIRECTIVE_LINE = re.compile(rf"^[ \t]*+({'|'.join(SYNTAX)})(?:[ \t]++(.*)|\r?$)", re.MULTILINE)
# Logs that are quoted in a prompt have lines that start with these, so a malformed one is no directive.
_COMMON_WORDS = ("ERROR", "USAGE")


class BadDirective(ValueError):
    pass


@dataclass(frozen=True)
class Directive:
    verb: str
    arguments: tuple[str, ...] = ()


def usage(verb: str) -> str:
    return f"{verb} {SYNTAX[verb][0]}".strip()


def parse(verb: str, rest: str) -> Directive:
    found = re.fullmatch(SYNTAX[verb][1], rest.strip())
    if not found:
        raise BadDirective(f"write {verb} as `{usage(verb)}`.")
    if verb == "FLOOD" and int(found[1]) > MAX_FLOOD:
        raise BadDirective(f"FLOOD sends at most {MAX_FLOOD} deltas.")
    if verb == "TOOL":
        try:
            is_object = isinstance(json.loads(found[2] or "{}"), dict)
        except (ValueError, RecursionError):
            is_object = False
        if not is_object:
            raise BadDirective('the arguments of TOOL must be a JSON object, such as {"a": 1}.')
    return Directive(verb, found.groups(""))


@dataclass(frozen=True)
class Script:
    """Pairs of a pattern in lower case, and the directives for the prompts that match it."""

    cases: Sequence[tuple[str, Sequence[Directive]]] = ()

    def directives_for(self, prompt: str) -> Sequence[Directive]:
        for pattern, directives in self.cases:
            if fnmatchcase(prompt.lower(), pattern):
                return directives
        return [
            parse(verb, rest)
            for verb, rest in _DIRECTIVE_LINE.findall(prompt)
            if verb not in _COMMON_WORDS or re.fullmatch(SYNTAX[verb][1], rest.strip())
        ]


def load_script(path: Path) -> Script:
    def mistake(line: int, cause: str) -> InvalidArgument:
        return InvalidArgument("BAD_CONFIG", f"{path}: line {line}: {cause}")

    cases: dict[int, tuple[str, list[Directive]]] = {}
    current: list[Directive] | None = None
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        word, *others = line.split(maxsplit=1)
        verb, rest = word.upper(), "".join(others).strip()
        if verb == "WHEN":
            if not rest:
                raise mistake(number, "WHEN needs a pattern, such as `WHEN *fix the tests*`.")
            current = []
            # Only `*` is special, as in permission rules.
            cases[number] = re.sub(r"[?\[]", r"[\g<0>]", rest.lower()), current
        elif verb not in SYNTAX:
            choices = [known.lower() for known in ("WHEN", *SYNTAX)]
            raise mistake(number, f"unknown directive {word[:40]}. {suggest(word, choices)}")
        elif current is None:
            raise mistake(number, f"{verb} belongs to no prompt. Put a line `WHEN pattern` before it.")
        else:
            try:
                current.append(parse(verb, rest))
            except BadDirective as error:
                raise mistake(number, str(error)) from None
    for number, (_, directives) in cases.items():
        if not directives:
            raise mistake(number, "this WHEN has no directives. Add one, such as `SAY hello`.")
    if not cases:
        raise mistake(1, "the script is empty. Start it with a line `WHEN pattern`.")
    return Script(list(cases.values()))
