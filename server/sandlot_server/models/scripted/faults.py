"""The directives that make the model fail, or refuse, as hosted ones do."""

import math
from collections.abc import Iterable, Iterator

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

LASTING_VERBS = ("REFUSE", "WINDOW")  # they hold for as long as their prompt is in the history
CALL_VERBS = ("FAIL", "FLAKY", "OUTAGE", "RATE_LIMIT", "QUOTA")
STREAM_VERBS = ("HANG", "BREAK", "CUT", "ERROR")
_BYTES_A_TOKEN = 4


def check_input(directives: Iterable[Directive], conversation: Conversation) -> None:
    """Raises Failure if the request holds something that one of the lasting directives refuses."""
    texts = [it.text for it in conversation.entries if isinstance(it, UserText | ToolResult)]
    for directive in directives:
        match directive.verb, *directive.arguments:
            case "REFUSE", "images":
                if any(isinstance(it, Image) for it in conversation.entries):
                    raise Refusal("image")
            case "REFUSE", word:
                if any(word in text.replace(f"REFUSE {word}", "") for text in texts):
                    raise Refusal("content")
            case "WINDOW", limit:
                if (tokens := sum(map(len, texts)) // _BYTES_A_TOKEN) > int(limit):
                    raise Refusal("length", tokens=tokens, limit=int(limit))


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
