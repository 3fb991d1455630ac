"""How a Codex turn ended, and why."""

from sandlot import v1 as pb
from sandlot_server.agents.contract import Ending, Json
from sandlot_server.agents.mapping import output_limit, provider_error

_STATUS_OF = {
    "unauthorized": 401,
    "contextWindowExceeded": 413,
    "rateLimitExceeded": 429,
    "internalServerError": 500,
    "serverOverloaded": 503,
    "flexUnavailable": 503,
}
_REFUSALS = ("cyberPolicy", "bioPolicy", "misalignmentPolicyViolation")
_QUOTAS = ("usageLimitExceeded", "SpendLimitExceeded")


def describe(error: Json) -> str:
    return ": ".join(filter(None, (error["message"], error.get("additionalDetails"))))


def ending_of(turn: Json) -> Ending:
    if turn["status"] == "completed":
        return pb.Turn.COMPLETED, None
    if turn["status"] == "interrupted":
        return pb.Turn.CANCELLED, None
    error = turn.get("error") or {"message": "Codex failed, and did not say why."}
    message, info = describe(error), error.get("codexErrorInfo") or "other"
    if message.endswith("reason: max_output_tokens"):
        return pb.Turn.LIMIT_REACHED, output_limit()
    if message.endswith("reason: content_filter"):
        return pb.Turn.REFUSED, None
    if isinstance(info, dict):
        (details,) = info.values()
        return pb.Turn.FAILED, provider_error(details.get("httpStatusCode"), message)
    if info in _REFUSALS:
        return pb.Turn.REFUSED, None
    if info.endswith(_QUOTAS):
        return pb.Turn.FAILED, pb.TurnError(kind=pb.TurnError.RATE_LIMIT, message=message)
    status = None if message.startswith("stream disconnected") else _STATUS_OF.get(info, 400)
    return pb.Turn.FAILED, provider_error(status, message)


def rejection(error: Json) -> pb.TurnError:
    """Codex turned one of our requests down."""
    return pb.TurnError(kind=pb.TurnError.AGENT_ERROR, message=f"Codex said: {error.get('message')}")
