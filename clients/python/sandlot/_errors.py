"""What the client raises: one class for each gRPC status code that Sandlot uses."""

from typing import ClassVar


class SandlotError(Exception):
    """A call failed. `reason` is stable, such as `UNKNOWN_AGENT`; `message` is for people."""

    code: ClassVar[str] = "UNKNOWN"

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message

    def __str__(self) -> str:
        return self.message


class InvalidArgument(SandlotError):
    code = "INVALID_ARGUMENT"


class NotFound(SandlotError):
    code = "NOT_FOUND"


class AlreadyExists(SandlotError):
    code = "ALREADY_EXISTS"


class FailedPrecondition(SandlotError):
    code = "FAILED_PRECONDITION"


class OutOfRange(SandlotError):
    code = "OUT_OF_RANGE"


class ResourceExhausted(SandlotError):
    code = "RESOURCE_EXHAUSTED"


class Unauthenticated(SandlotError):
    code = "UNAUTHENTICATED"


class PermissionDenied(SandlotError):
    code = "PERMISSION_DENIED"


class Unavailable(SandlotError):
    """The server stayed out of reach for `retry_for` seconds. A command may still have been accepted."""

    code = "UNAVAILABLE"


class ServerStartError(SandlotError):
    """An embedded server did not start."""


BY_CODE = {kind.code: kind for kind in SandlotError.__subclasses__() if kind.code != SandlotError.code}
