"""Keeps turns from starting in a folder while a rewind is changing it."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import PurePath
from typing import NamedTuple

import anyio

from sandlot import v1 as pb


class Folder(NamedTuple):
    sandbox: pb.Sandbox
    is_local: bool

    def is_used_by(self, session: pb.Session) -> bool:
        """Also if one folder is inside the other."""
        ours, theirs = PurePath(self.sandbox.workspace), PurePath(session.sandbox.workspace)
        overlap = ours.is_relative_to(theirs) or theirs.is_relative_to(ours)
        return self.sandbox.id == session.sandbox_id or (self.is_local and overlap)


class RewindLocks:
    def __init__(self) -> None:
        self._held: dict[anyio.Event, Folder] = {}

    def blocking(self, session: pb.Session) -> anyio.Event | None:
        """What the session must wait for, if its folder is being rewound."""
        return next((done for done, folder in self._held.items() if folder.is_used_by(session)), None)

    @contextlib.asynccontextmanager
    async def hold(self, session: pb.Session, folder: Folder) -> AsyncIterator[None]:
        while earlier := self.blocking(session):
            await earlier.wait()
        self._held[done := anyio.Event()] = folder
        try:
            yield
        finally:
            del self._held[done]
            done.set()
