"""Builds a new session from another's log, out of sight, so that it appears whole or not at all."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio

from sandlot import v1 as pb
from sandlot_server.errors import SandlotError
from sandlot_server.scoping import bare, bare_session, project_of, scoped
from sandlot_server.sessions.commands.lifecycle import place
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.log.ids import new_id
from sandlot_server.sessions.machine import notes
from sandlot_server.sessions.reading.content import payload_of
from sandlot_server.settings.validation import check_reach
from sandlot_server.store.contract import DRAFT_PREFIX, Batch

_BATCH_BYTES = 1 << 20


class Draft:
    def __init__(self, services: Services, session: pb.Session) -> None:
        self.id = DRAFT_PREFIX + scoped(project_of(session.id), new_id("draft"))
        self.sequence = 0
        self._store = services.store
        self._session = session
        self._batch = Batch()
        self._size = 0

    async def add_event(self, event: pb.Event) -> None:
        """Takes an event over, under the new session's id and the next sequence."""
        self.sequence += 1
        event.session_id, event.sequence = bare(self._session.id), self.sequence
        payload = payload_of(event)
        if isinstance(payload, pb.Session):
            payload.id, payload.last_sequence = event.session_id, self.sequence
            bare_session(payload)
        elif isinstance(payload, pb.Turn):
            payload.session_id = event.session_id
        self._batch.events.append(event)
        await self._grew(event.ByteSize() + 200)

    async def add_content(self, content_id: str, data: bytes) -> None:
        self._batch.contents[content_id] = data
        await self._grew(len(data))

    async def add_note(self, name: str, value: bytes) -> None:
        self._batch.notes[name] = value
        await self._grew(len(value))

    async def flush(self) -> None:
        batch, self._batch, self._size = self._batch, Batch(), 0
        await self._store.append(self.id, batch)

    async def _grew(self, size: int) -> None:
        self._size += size
        if self._size >= _BATCH_BYTES and self.sequence:  # the first event is what creates the draft
            await self.flush()


@asynccontextmanager
async def build(services: Services, session: pb.Session, note: notes.SessionNote) -> AsyncIterator[Draft]:
    """The body adds the history, in which no turn may be open. `session` and `note` then become current."""
    await services.store.check_room()
    session.started_warm = False
    await place(services, session)
    draft = Draft(services, session)
    try:
        check_reach(session)
        yield draft
        session.state = pb.Session.SUSPENDED
        session.ClearField("error")
        session.create_time.GetCurrentTime()
        session.update_time.CopyFrom(session.create_time)
        await draft.add_event(pb.Event(time=session.create_time, session_updated=session))
        await draft.add_note(notes.SESSION_NOTE, notes.encode(note))
        await draft.flush()
        await services.store.publish(draft.id, session.id)
    except BaseException:
        with anyio.CancelScope(shield=True), suppress(SandlotError):
            await services.workspaces.forget(session.sandbox_id, session.id)
            await services.store.delete_session(draft.id)
        raise


def sandbox_like(session: pb.Session) -> pb.Sandbox:
    """The settings of a session's sandbox, for making another."""
    sandbox = pb.Sandbox()
    sandbox.CopyFrom(session.sandbox)
    for name in ("id", "workspace", "mount_path", "owner_session_id"):
        sandbox.ClearField(name)
    return sandbox
