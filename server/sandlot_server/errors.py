"""Failures that a user can act on. Each has a stable reason, and a message with the cause and the remedy."""

import difflib
import errno
from collections.abc import Iterable
from typing import ClassVar

from google.rpc import code_pb2

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)


class SandlotError(Exception):
    code: ClassVar[int] = code_pb2.INTERNAL

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        self.message = message


class InvalidArgument(SandlotError):
    code = code_pb2.INVALID_ARGUMENT


class NotFound(SandlotError):
    code = code_pb2.NOT_FOUND


class AlreadyExists(SandlotError):
    code = code_pb2.ALREADY_EXISTS


class FailedPrecondition(SandlotError):
    code = code_pb2.FAILED_PRECONDITION


class OutOfRange(SandlotError):
    code = code_pb2.OUT_OF_RANGE


class ResourceExhausted(SandlotError):
    code = code_pb2.RESOURCE_EXHAUSTED


class Unauthenticated(SandlotError):
    code = code_pb2.UNAUTHENTICATED


class PermissionDenied(SandlotError):
    code = code_pb2.PERMISSION_DENIED


class Unavailable(SandlotError):
    code = code_pb2.UNAVAILABLE


class Elsewhere(Unavailable):
    """The work is another replica's."""

    def __init__(self, address: str = "") -> None:
        super().__init__(
            "REPLICA_UNAVAILABLE", "The replica that has this work is stopping or out of reach. Try again."
        )
        self.address = address  # empty if it is not known


def shutting_down() -> Unavailable:
    return Unavailable("SHUTTING_DOWN", "The server is shutting down. Try again when it is back.")


def disk_full() -> ResourceExhausted:
    return ResourceExhausted(
        "DISK_FULL", "The disk of the server's data folder is full. Free some space, or delete sessions."
    )


def first_cause(error: BaseException) -> BaseException:
    """The exception that a task group wrapped. A full disk is the same error wherever it strikes."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return disk_full() if isinstance(error, OSError) and error.errno in _NO_ROOM else error


def suggest(given: str, choices: Iterable[object]) -> str:
    """The remedy for a name that is not one of `choices`."""
    names = sorted(map(str, choices))
    close = difflib.get_close_matches(given[:100].lower(), names, n=1)
    return (f"Did you mean {close[0]}? " if close else "") + f"The choices are: {', '.join(names)}."
