"""Makes text that agents and users wrote safe to show at a terminal."""

import json
import re

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# Controls but tab and newline, and the marks that reorder a line so that it reads as something else.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """The text with every control character spelt out, so that nothing in it is hidden or acted on."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def printable_json(text: str) -> str:
    """The same value in ASCII, since the escapes of `printable` and of a narrow encoding are not JSON's."""
    return re.sub("[^\x00-\x7e]", lambda found: json.dumps(found[0])[1:-1], text.replace("\r", ""))


def plain_output(text: str) -> str:
    """A program's output without its colours and carriage returns."""
    return _COLOUR.sub("", text).replace("\r\n", "\n").replace("\r", "\n")


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))
