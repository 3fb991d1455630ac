"""Answers that wait for the agent to ask again: after a pause, or after an approver corrected a call.

An answer covers exactly what was shown, once. The digests are stored only sealed, with the rest of the state.
"""

import hashlib
import json
from contextlib import suppress
from typing import Any

from sandlot import v1 as pb
from sandlot_server.sessions.machine import prompts
from sandlot_server.sessions.machine.state import Held, State

_SHOWN_CHARS = 8_000


def digest(resource: Any, grant_keys: frozenset[str] = frozenset()) -> bytes:
    """Of all that is asked for, unmasked. `grant_keys` stand for where its paths really lead."""
    parts: list[Any]
    if isinstance(resource, pb.Question):
        parts = [part.SerializeToString(deterministic=True).hex() for part in resource.parts]
    elif isinstance(resource, pb.ToolRequest):
        parts = [resource.name, _parsed(resource.input_json)]
    else:
        call = resource.tool_call
        changes = [change.SerializeToString(deterministic=True).hex() for change in call.file_changes]
        what = _parsed(call.input_json) or call.title
        parts = [resource.plan, call.name, what, call.command.line, call.command.cwd, *call.paths, *changes]
    return _hash([type(resource).__name__, *parts, *sorted(grant_keys)])


def corrected_digest(call: pb.ToolCall, input_json: str) -> bytes:
    """An approver who corrects a call writes its whole input."""
    return _hash([call.name, call.command.cwd, _parsed(input_json)])


def describe(resource: Any) -> str:
    """For the model, which is to ask it again."""
    if isinstance(resource, pb.Question):
        text = "your question: " + " ".join(part.text for part in resource.parts)
    elif isinstance(resource, pb.ToolRequest):
        text = f"{resource.name} {resource.input_json}"
    else:
        call = resource.tool_call
        text = (
            f"{call.name} {call.input_json or call.command.line or call.title}" if call.name else call.title
        )
    return prompts.shorten(text, _SHOWN_CHARS)


def find(state: State, *digests: bytes) -> Held | None:
    return next((held for held in state.held if held.digest in digests), None)


def _parsed(input_json: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(input_json)
    return input_json


def _hash(parts: list[Any]) -> bytes:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).digest()
