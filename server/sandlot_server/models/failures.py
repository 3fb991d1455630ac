"""The kinds of a failed model call, whether the relay saw it or an agent told of it."""

import re

from sandlot import v1 as pb

_OVERFLOW = re.compile(
    r"context.{0,20}(length|window|limit|size)|(prompt|input) is too long|too many tokens"
    r"|input token count.{0,20} exceeds|maximum prompt length",
    re.I,
)
_BAD_KEY = re.compile(r"API key (not valid|expired)")  # Google says so with the status 400
# Google words a limit for the minute as a quota too, so only the name of its quota tells.
_QUOTA = re.compile(
    r"insufficient_quota|billing_(error|hard_limit|not_active)|(usage|spend)_limit_(reached|exceeded)"
    r"|budget_exceeded|credit balance is too low|specified (workspace )?API usage limits"
    r"|PerDay|\blimit: 0\b|exceeded your current quota.{0,200}openai\.com"
)


def output_limit() -> pb.TurnError:
    return pb.TurnError(kind=pb.TurnError.LIMIT, message="The reply reached the model's output limit.")


def provider_error(status: int | None, message: str) -> pb.TurnError:
    """A failed model call, from its HTTP status, or None if there was no answer."""
    if status == 402 or (status in (None, 400, 403, 429) and _QUOTA.search(message)):
        return pb.TurnError(kind=pb.TurnError.RATE_LIMIT, message=message)
    if status in (401, 403) or _BAD_KEY.search(message):
        return pb.TurnError(kind=pb.TurnError.AUTH, message=message)
    if status == 429:
        return pb.TurnError(kind=pb.TurnError.RATE_LIMIT, message=message, retryable=True)
    if status == 413 or _OVERFLOW.search(message):
        return pb.TurnError(kind=pb.TurnError.CONTEXT_OVERFLOW, message=message)
    retryable = status is None or status == 408 or (status >= 500 and status != 501)
    return pb.TurnError(kind=pb.TurnError.PROVIDER, message=message, retryable=retryable)
