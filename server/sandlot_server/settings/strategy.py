"""Checks a retry policy and a check, and fills in their defaults."""

from google.protobuf.duration_pb2 import Duration

from sandlot import v1 as pb
from sandlot_server.errors import InvalidArgument

_MAX_RETRIES = 20
_MAX_FALLBACKS = 10
_CHECK_RETRIES = 2
_MAX_CHECK_RETRIES = 10
_MAX_COMMAND_BYTES = 100_000  # Linux takes no argument over 128 KiB
_MAX_SECONDS = 3600


def validate_retry_policy(policy: pb.RetryPolicy) -> None:
    if not 0 <= policy.max_retries <= _MAX_RETRIES:
        raise _bad(f"retry_policy.max_retries must be from 0 to {_MAX_RETRIES}.")
    if len(policy.fallbacks) > _MAX_FALLBACKS:
        raise _bad(f"retry_policy.fallbacks may have {_MAX_FALLBACKS} entries. Remove some.")
    for at, fallback in enumerate(policy.fallbacks):
        if not fallback.ListFields():
            raise _bad(f"retry_policy.fallbacks[{at}] changes nothing. Set its agent, endpoint or model.")
    if not policy.HasField("initial_backoff"):
        policy.initial_backoff.FromSeconds(1)
    if not policy.HasField("max_backoff"):
        policy.max_backoff.CopyFrom(
            policy.initial_backoff if policy.initial_backoff.seconds >= 60 else Duration(seconds=60)
        )
    _check_duration(policy.initial_backoff, "retry_policy.initial_backoff")
    _check_duration(policy.max_backoff, "retry_policy.max_backoff")


def validate_check(check: pb.Check) -> None:
    if not check.command.strip() or "\0" in check.command or len(check.command.encode()) > _MAX_COMMAND_BYTES:
        raise _bad(f"check.command must be a shell line, with no NUL and at most {_MAX_COMMAND_BYTES} bytes.")
    if not check.HasField("max_retries"):
        check.max_retries = _CHECK_RETRIES
    if not 0 <= check.max_retries <= _MAX_CHECK_RETRIES:
        raise _bad(f"check.max_retries must be from 0 to {_MAX_CHECK_RETRIES}.")
    if not check.HasField("timeout"):
        check.timeout.FromSeconds(600)
    _check_duration(check.timeout, "check.timeout")


def _check_duration(duration: Duration, name: str) -> None:
    if not 0 < duration.ToNanoseconds() / 1e9 <= _MAX_SECONDS:
        raise _bad(f"{name} must be more than zero, and at most an hour.")


def _bad(message: str) -> InvalidArgument:
    return InvalidArgument("BAD_SETTING", message)
