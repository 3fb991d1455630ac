"""What the relay tells a session of its model calls. All of it is plain data."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from sandlot import v1 as pb


@dataclass(frozen=True)
class Tokens:
    """What one call used, as its provider reported it."""

    input: int = 0  # all that was sent, with what was read from the cache or written to it
    output: int = 0  # with reasoning
    cache_read: int = 0
    cache_write: int = 0
    cache_write_1h: int = 0  # the part of `cache_write` that is kept for an hour, which costs more
    web_searches: int = 0
    cost_usd: float | None = None  # where that is reported too, as by some gateways


class Ending(Enum):
    WHOLE = auto()  # the model came to its end, or to a tool call
    FILTERED = auto()  # the model, or its provider's filter, would not go on
    TRUNCATED = auto()  # at the limit of the output or of the context
    BROKEN = auto()  # the reply broke off, or turned into an error
    REFUSED = auto()  # no reply began, and the relay tries no more
    ABANDONED = auto()  # the agent hung up


@dataclass(frozen=True)
class Waiting:
    """An attempt failed before its first byte, and another follows a pause."""

    attempt: int  # the number of the one that follows
    seconds: float
    error: pb.TurnError


@dataclass(frozen=True)
class Replying:
    """A reply's first byte is about to reach the agent. One `Call` follows."""

    aside: bool


@dataclass(frozen=True)
class Call:
    """A call has ended. The session hears of it before the agent does."""

    model: str  # as the request named it
    ending: Ending
    # It offers no tools, though other calls do. So it is no step of the work, but a title, a summary or such.
    aside: bool = False
    answered_by: str = ""  # the model as the reply named it, which sees through a gateway's alias
    tokens: Tokens | None = None
    error: pb.TurnError | None = None  # for TRUNCATED, BROKEN and REFUSED
    status: int | None = None  # of the endpoint's last HTTP answer


Report = Waiting | Replying | Call


class Listener(Protocol):
    async def admit(self, body: bytes | bytearray) -> bool:
        """Whether a call may be sent now. It is asked before each attempt."""

    def hear(self, report: Report) -> None: ...
