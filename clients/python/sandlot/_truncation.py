"""Puts back what the server cut from a message to keep its event small."""

import json
import re
from typing import Any

from google.protobuf.json_format import ParseDict

from sandlot import v1 as pb


def owners(message: Any) -> list[Any]:
    """The parts of a message that have a `truncated` field."""
    kind = message.WhichOneof("payload") if isinstance(message, pb.Event) else None
    payload = getattr(message, kind) if kind else None
    return [message, payload] if hasattr(payload, "truncated") else [message]


def restore(message: Any, path: str, content: str) -> None:
    """`path` is such as `tool_call.file_changes[0].diff`. The content of a list is JSON."""
    *steps, last = re.findall(r"\w+", path)
    for step in steps:
        message = message[int(step)] if step.isdecimal() else getattr(message, step)
    if last.isdecimal():
        message[int(last)] = content
    elif isinstance(getattr(message, last), str):
        setattr(message, last, content)
    else:
        message.ClearField(last)
        ParseDict({last: json.loads(content)}, message, ignore_unknown_fields=True)
