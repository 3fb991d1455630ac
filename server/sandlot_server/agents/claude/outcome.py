"""How a turn ended. A failed model call is a `result` of subtype `success`, so the subtype says little."""

from sandlot import v1 as pb
from sandlot_server.agents.contract import Ending, Json
from sandlot_server.agents.mapping import provider_error

CANCELLED: Ending = pb.Turn.CANCELLED, None

# For failures whose HTTP status is missing or misleads.
_KINDS = {
    "authentication_failed": pb.TurnError.AUTH,
    "billing_error": pb.TurnError.RATE_LIMIT,
    "prompt_too_long": pb.TurnError.CONTEXT_OVERFLOW,
    "blocking_limit": pb.TurnError.CONTEXT_OVERFLOW,
    "rapid_refill_breaker": pb.TurnError.CONTEXT_OVERFLOW,
    "max_output_tokens": pb.TurnError.LIMIT,
    "max_turns": pb.TurnError.LIMIT,
}


def outcome_of(result: Json, api_error: str) -> Ending:
    """`api_error` is the `error` of the turn's last assistant line."""
    reason = result.get("terminal_reason") or ""
    if reason.startswith("aborted"):
        return CANCELLED
    if result.get("stop_reason") == "refusal":
        return pb.Turn.REFUSED, None
    if not result.get("is_error"):
        return pb.Turn.COMPLETED, None
    message = failure_text(result)
    if kind := _KINDS.get(reason) or _KINDS.get(api_error):
        stop_reason = pb.Turn.LIMIT_REACHED if kind == pb.TurnError.LIMIT else pb.Turn.FAILED
        return stop_reason, pb.TurnError(kind=kind, message=message)
    if reason == "api_error":
        return pb.Turn.FAILED, provider_error(result.get("api_error_status"), message)
    return pb.Turn.FAILED, pb.TurnError(kind=pb.TurnError.AGENT_ERROR, message=message)


def failure_text(result: Json) -> str:
    return result.get("result") or "\n".join(result.get("errors", ())) or f"Claude Code: {result['subtype']}"
