"""Cuts OpenCode's catalogue of models down to the one provider that a session uses.

The executable holds every provider's models, and going through them is about half of its start-up time and
memory. It takes a file instead, but has no command that writes one, so the entry is read from its code.
"""

import functools
import json
import mmap
import re
from pathlib import Path

_MAX_ENTRY_BYTES = 1 << 20
# What minified JavaScript writes differently from JSON. Strings are matched so that their text is left alone.
_TOKEN = re.compile(
    r"""(?P<quoted>"(?:[^"\\]|\\.)*")|(?P<other>'(?:[^'\\]|\\.)*'|`(?:[^`\\]|\\.)*`)"""
    r"|(?P<key>(?<=[{,])[\w$]+(?=:))|!(?P<negated>[01])|(?P<brace>[{}])"
)


@functools.lru_cache(maxsize=16)
def catalogue_of(executable: str, provider: str) -> str | None:
    """None if it cannot be had, as when `executable` is a wrapper. OpenCode then uses its whole catalogue."""
    try:
        with Path(executable).open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code:
            start = code.find(f'{{id:"{provider}",env:['.encode())
            if start < 0:
                return None
            source = code[start : start + _MAX_ENTRY_BYTES].decode(errors="replace")
        entry = json.loads(_first_object(source))
    except (OSError, ValueError):
        return None
    return json.dumps({provider: entry}) if entry.get("models") else None


def _first_object(source: str) -> str:
    pieces: list[str] = []
    depth = end = 0
    for token in _TOKEN.finditer(source):
        pieces += source[end : token.start()], _as_json(token)
        end = token.end()
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if not depth:
            break
    return "".join(pieces)


def _as_json(token: re.Match[str]) -> str:
    match token.lastgroup:
        case "quoted":
            return re.sub(
                r"\\(?:x(..)|.)", lambda escape: f"\\u00{escape[1]}" if escape[1] else escape[0], token[0]
            )
        case "other":
            return json.dumps(token[0][1:-1])
        case "key":
            return f'"{token[0]}"'
        case "negated":
            return "true" if token["negated"] == "0" else "false"
        case _:
            return token[0]
