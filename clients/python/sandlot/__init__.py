"""The Python client of Sandlot. `sandlot.aio` is the same for asyncio, and `sandlot.v1` has the messages.

with sandlot.connect() as client:
    session = client.create_session(agent="claude", cwd=".")
    print(session.run("Explain this project.").result().output_text)
"""

from typing import TYPE_CHECKING

from sandlot._errors import (
    AlreadyExists,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    OutOfRange,
    PermissionDenied,
    ResourceExhausted,
    SandlotError,
    ServerStartError,
    Unauthenticated,
    Unavailable,
)

__all__ = [
    "AlreadyExists",
    "Client",
    "FailedPrecondition",
    "InvalidArgument",
    "NotFound",
    "OutOfRange",
    "PermissionDenied",
    "Process",
    "ResourceExhausted",
    "Run",
    "Sandbox",
    "SandlotError",
    "ServerStartError",
    "Session",
    "Tls",
    "Unauthenticated",
    "Unavailable",
    "connect",
    "embedded",
    "inside",
    "tool",
]

if TYPE_CHECKING:
    from sandlot._sync import Client, Process, Run, Sandbox, Session, Tls, connect, embedded, inside, tool
else:

    def __getattr__(name):
        # The server imports `sandlot.v1`, and should not pay for loading the client.
        if name not in __all__:
            raise AttributeError(f"module 'sandlot' has no attribute {name!r}")
        from sandlot import _sync

        return getattr(_sync, name)
