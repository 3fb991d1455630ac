"""Writes a session as an archive."""

import copy
import io
import tempfile
import zipfile
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

import anyio
import msgspec
from google.protobuf import proto

from sandlot import v1 as pb
from sandlot_server.archives import carrying
from sandlot_server.archives.format import VERSION, WORKSPACE, Manifest
from sandlot_server.errors import FailedPrecondition
from sandlot_server.scoping import bare_session
from sandlot_server.sessions.driver.secrets import masker_for
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.machine import notes
from sandlot_server.sessions.reading.content import read_content, resources, scan, session_note
from sandlot_server.store.contract import Kind
from sandlot_server.workspaces.folders import maker_of

_THREAD_BYTES = 64 << 10  # a smaller piece is compressed sooner than a thread can be asked


class _Pipe(io.RawIOBase):
    """Lets a zip file be sent while it is written."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []

    def write(self, data: object) -> int:
        assert isinstance(data, bytes)
        self._pieces.append(data)
        return len(data)

    def drain(self) -> bytes:
        data, self._pieces = b"".join(self._pieces), []
        return data


async def export_session(services: Services, request: pb.ExportSessionRequest) -> AsyncIterator[bytes]:
    store, session_id, pipe = services.store, request.session_id, _Pipe()
    note = await session_note(store, session_id)
    session = await store.get_session(session_id)
    turns = [
        (turn.latest.turn_id, turn.latest.sequence, turn.latest.HasField("turn_ended"))
        async for turn in resources(store, session_id, Kind.TURN)
    ]
    if not all(ended and sequence <= session.last_sequence for _, sequence, ended in turns):
        raise FailedPrecondition("SESSION_BUSY", "A turn is running. Wait for it to end, or cancel it.")
    manifest = Manifest(
        VERSION,
        bare_session(copy.copy(session)).SerializeToString(),
        note.conversation,
        note.latest_snapshot,
        note.ahead_of_snapshot,
    )

    async def events() -> AsyncIterator[bytes]:
        async for stored in scan(store, session_id, 0, session.last_sequence):
            proto.serialize_length_prefixed(pb.Event.FromString(stored.data), framed := io.BytesIO())
            yield framed.getvalue()

    members = {
        f"contents/{id_}": read_content(store, session_id, id_)
        for id_ in await store.list_contents(session_id)
    }
    with (
        tempfile.TemporaryFile(dir=services.scratch, buffering=0) as tar,
        zipfile.ZipFile(pipe, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        is_carried = not request.without_workspace and await _ends_with_session(services, session)
        if is_carried and await carrying.pack(services, session, tar):
            secrets = {}
            with suppress(FailedPrecondition):  # a lost key must not keep a session from being saved
                secrets = services.vault.unseal_secrets(note.sealed_secrets)
            masker = masker_for(services, session, note)
            manifest.gaps = await anyio.to_thread.run_sync(carrying.mask, services, tar, masker, secrets)
            members[WORKSPACE] = carrying.pieces_of(tar)
        archive.writestr("manifest.json", msgspec.json.encode(manifest))
        for turn_id, _, _ in turns:
            if snapshot := await store.get_note(session_id, notes.snapshot_note(turn_id)):
                archive.writestr(f"snapshots/{turn_id}", snapshot)
        for name, pieces in {"events": events(), **members}.items():
            with archive.open(name, "w", force_zip64=True) as member:
                async for piece in pieces:
                    if len(piece) < _THREAD_BYTES:
                        member.write(piece)
                    else:
                        await anyio.to_thread.run_sync(member.write, piece)
                    if data := pipe.drain():
                        yield data
        size = sum(each.file_size for each in archive.infolist())
        if WORKSPACE in members and size > services.limits.max_archive_bytes:  # no import would take it
            raise carrying.too_large(services)
    yield pipe.drain()


async def _ends_with_session(services: Services, session: pb.Session) -> bool:
    """Whether deleting the session can delete its workspace."""
    if session.sandbox.owner_session_id != session.id:
        return False
    is_local = (await services.workspaces.provider(session.sandbox.provider)).local_workspace
    return not is_local or bool(maker_of(services.workspaces.site, Path(session.sandbox.workspace)))
