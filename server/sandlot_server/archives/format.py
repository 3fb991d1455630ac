"""A session as one zip file, which another server continues with the agent's real memory.

    manifest.json     a Manifest
    events            the log: each Event, preceded by its length as a varint
    contents/ID       stored content, named by its digest
    snapshots/TURN    a notes.Snapshot as JSON
    workspace.tar     the workspace, if it is carried; since version 2

This is part of the stored format: a change needs a new VERSION, and the older ones must stay readable.
"""

from typing import Annotated

import msgspec

from sandlot_server.errors import InvalidArgument
from sandlot_server.sessions.machine import notes

VERSION = 2
WORKSPACE = "workspace.tar"


class Versioned(msgspec.Struct):
    """All that the manifests of every version have in common."""

    sandlot_archive: Annotated[int, msgspec.Meta(ge=1)]


class Gap(msgspec.Struct):
    """Where a secret was masked in the workspace."""

    path: str
    secret_name: str  # empty if it was not exactly one of the session's present secrets
    offset: Annotated[int, msgspec.Meta(ge=0)]  # in the tar file
    length: int


class Manifest(Versioned):
    session: bytes = b""  # the Session as it was
    conversation: notes.Conversation = msgspec.field(default_factory=notes.Conversation)
    latest_snapshot: str = ""
    ahead_of_snapshot: bool = False
    gaps: list[Gap] = msgspec.field(default_factory=list)


def damaged(cause: str) -> InvalidArgument:
    return InvalidArgument(
        "BAD_ARCHIVE", f"This is not a whole Sandlot archive: {cause}. Export the session again."
    )
