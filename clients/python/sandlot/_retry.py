"""Tells failures that may pass from those that will not, and paces the attempts."""

import random
import re
import time
from typing import Any

import grpc
from google.rpc import error_details_pb2, status_pb2

from sandlot._errors import BY_CODE, ResourceExhausted, SandlotError, Unavailable

# How a lost connection shows, directly or through a proxy. The server's own errors carry a reason as well.
_LOST = {"UNAVAILABLE", "CANCELLED", "DEADLINE_EXCEEDED", "INTERNAL", "UNKNOWN"}
_PASSING_REASONS = {
    "UNREACHABLE",
    "SHUTTING_DOWN",
    "SESSION_CLOSED",
    "REPLICA_UNAVAILABLE",
    "STORE_UNAVAILABLE",
}
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


class Silence(Exception):
    """A stream that should carry heartbeats carried nothing."""


def typed(failure: grpc.RpcError | Silence, address: str) -> SandlotError:
    if isinstance(failure, Silence):
        return _unreachable(address, "it sends no heartbeats")
    code, message = failure.code().name, failure.details() or ""
    if reason := _reason(failure):
        return BY_CODE.get(code, SandlotError)(reason, message)
    if code in _LOST:
        return _unreachable(address, re.split(r"error: |remote host: ", message)[-1])
    if code == ResourceExhausted.code and "larger than max" in message:
        return ResourceExhausted("REQUEST_TOO_LARGE", f"{message}. Send less, or raise `max_request_bytes`.")
    return BY_CODE.get(code, SandlotError)(code, message)


class Backoff:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline: float | None = None
        self._pause = _FIRST_PAUSE
        self.retried = False

    def pause_after(self, error: SandlotError) -> float:
        """How long to wait before the next attempt. Raises the error if there is to be none."""
        now = time.monotonic()
        if self._deadline is None:
            self._deadline = now + self._seconds
        if error.reason not in _PASSING_REASONS or now >= self._deadline:
            raise error from None
        self.retried = True
        pause, self._pause = self._pause, min(self._pause * 2, _LONGEST_PAUSE)
        return min(pause * random.uniform(0.5, 1), self._deadline - now)


def _reason(failure: grpc.RpcError) -> str:
    trailers: Any = failure.trailing_metadata() or ()
    for key, value in trailers:
        if key == "grpc-status-details-bin":
            info = error_details_pb2.ErrorInfo()
            for detail in status_pb2.Status.FromString(value).details:
                if detail.Unpack(info):
                    return str(info.reason)
    return ""


def _unreachable(address: str, cause: str) -> Unavailable:
    return Unavailable(
        "UNREACHABLE",
        f"Cannot reach a Sandlot server at {address} ({cause}). "
        "Start one with `sandlot serve`, or check the address and the TLS settings.",
    )
