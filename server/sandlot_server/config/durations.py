"""Durations as people write them, in files and on the command line."""

import re
from typing import Annotated

from msgspec import Meta

Positive = Annotated[float, Meta(gt=0, le=1e9)]  # in the unit that its key names; TOML also has `inf`

_DURATION = re.compile(r"(\d{1,9}(?:\.\d+)?) ?(ms|s|m|h|d|)")
_UNIT_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
_MAX_SECONDS = 999_999 * 86400  # well within what a protobuf Duration holds

REMEDY = 'Write "500ms", "90s", "10m", "2h" or "7d".'


def parse_seconds(text: str) -> float | None:
    found = _DURATION.fullmatch(text.strip().lower())
    if found and (seconds := float(found[1]) * _UNIT_SECONDS[found[2]]) <= _MAX_SECONDS:
        return seconds
    return None
