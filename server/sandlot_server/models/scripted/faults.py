"""The directives that make the model fail, or refuse, as hosted ones do."""

import math
import re
from collections.abc import Iterator

from sandlot_server.models.scripted.arrivals import Arrival
from sandlot_server.models.scripted.conversation import (
    Conversation,
    Failure,
    Image,
    Interruption,
    Refusal,
    ToolResult,
    UserText,
)
from sandlot_server.models.scripted.directives import Directive

LASTING_VERBS = ("REFUSE", "WINDOW")
# They stand for the model's nature, so they hold for as long as the request has them, even quoted.
_LASTING = re.compile(rf"\b({'|'.join(LASTING_VERBS)}) +(\S{{1,100}})")
CALL_VERBS = ("FAIL", "FLAKY", "OUTAGE", "RATE_LIMIT", "QUOTA")
STREAM_VERBS = ("HANG", "BREAK", "CUT", "ERROR")
_BYTES_A_TOKEN = 4


def check_input(conversation: Conversation) -> None:
    """Raises if the request holds something that a lasting directive in it refuses."""
    texts = [it.text for it in conversation.entries if isinstance(it, UserText | ToolResult)]
    for verb, argument in {found for text in texts for found in _LASTING.findall(text)}:
        if verb == "WINDOW":
            if argument.isdecimal() and (tokens := sum(map(len, texts)) // _BYTES_A_TOKEN) > int(argument):
                raise Refusal("length", tokens=tokens, limit=int(argument))
        elif argument == "images":
            if any(isinstance(it, Image) for it in conversation.entries):
                raise Refusal("image")
        elif any(argument in _LASTING.sub("", text) for text in texts):
            raise Refusal("content")


def check_call(directive: Directive, arrival: Arrival, attempt: int) -> None:
    """Raises if the call fails before its first byte. `attempt` counts the turn's attempts."""
    match directive.verb, *directive.arguments:
        case "FAIL", status, message:
            raise Failure(int(status), message or f"Scripted failure {status}", retry_after=0)
        case "FLAKY", attempts, status if attempt <= int(attempts):
            raise Failure(int(status), f"Scripted failure {status}", retry_after=0)
        case "OUTAGE", length, status, wait if _lasts(length, arrival):
            if status == "drop":
                raise Interruption("BREAK")
            raise Failure(int(status), f"Scripted outage {status}", retry_after=int(wait) if wait else None)
        case "RATE_LIMIT", seconds if arrival.seconds < int(seconds):
            left = math.ceil(int(seconds) - arrival.seconds)
            raise Failure(429, f"Rate limit reached. Please try again in {left}s.", retry_after=left)
        case ("QUOTA",):
            raise Refusal("quota")


def interrupts(directive: Directive, arrival: Arrival) -> bool:
    return not any(directive.arguments) or _lasts(directive.arguments[0], arrival)


def interruption(directive: Directive) -> Iterator[str]:
    """The last deltas of a reply that does not finish."""
    if directive.verb == "HANG":
        yield "Hanging"
    raise Interruption(directive.verb)


def _lasts(length: str, arrival: Arrival) -> bool:
    """`length` is a number of calls, or of seconds if it ends in s."""
    return arrival.seconds < float(length[:-1]) if length.endswith("s") else arrival.number <= int(length)
