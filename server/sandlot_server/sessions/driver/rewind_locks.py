"""Keeps turns from starting in a folder while a rewind is changing it."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import PurePath
from typing import NamedTuple

import anyio

from sandlot import v1 as pb
from sandlot_server.workspaces.manager import Workspaces


class Folder(NamedTuple):
    session: pb.Session
    is_local: bool

    def is_shared_with(self, other: pb.Session) -> bool:
        """Also if one folder is inside the other."""
        ours, theirs = PurePath(self.session.sandbox.workspace), PurePath(other.sandbox.workspace)
        overlap = self.is_local and (ours.is_relative_to(theirs) or theirs.is_relative_to(ours))
        return other.id != self.session.id and (self.session.sandbox_id == other.sandbox_id or overlap)


class RewindLocks:
    def __init__(self) -> None:
        self._held: dict[anyio.Event, Folder] = {}

    def blocking(self, session: pb.Session) -> anyio.Event | None:
        """The end of another session's rewind of its folder."""
        return next((done for done, folder in self._held.items() if folder.is_shared_with(session)), None)

    async def wait(self, session: pb.Session) -> None:
        while done := self.blocking(session):
            await done.wait()

    @contextlib.asynccontextmanager
    async def hold(self, session: pb.Session, workspaces: Workspaces) -> AsyncIterator[Folder]:
        folder = Folder(session, (await workspaces.provider(session.sandbox.provider)).local_workspace)
        await self.wait(session)
        self._held[done := anyio.Event()] = folder
        try:
            yield folder
        finally:
            del self._held[done]
            done.set()
