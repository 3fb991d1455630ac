"""A session as one zip file, which another server continues with the agent's real memory.

    manifest.json     a Manifest
    events            the log: each Event, preceded by its length as a varint
    contents/ID       stored content, named by its digest
    snapshots/TURN    a notes.Snapshot as JSON

This is part of the stored format: a change needs a new VERSION, and the older ones must stay readable.
"""

import hashlib
import io
import re
import tempfile
import zipfile
import zlib
from collections.abc import AsyncIterator, Iterator
from typing import IO, Annotated

import anyio
import msgspec
from google.protobuf import proto
from google.protobuf.message import DecodeError

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition, InvalidArgument, ResourceExhausted
from sandlot_server.sessions import notes
from sandlot_server.sessions.agent.launching import require_runnable
from sandlot_server.sessions.commands import settings
from sandlot_server.sessions.commands.lifecycle import same_session
from sandlot_server.sessions.copying.draft import Draft, build, sandbox_like
from sandlot_server.sessions.ids import chosen_id
from sandlot_server.sessions.reading.content import content_ids, read_content, resources, scan
from sandlot_server.sessions.registry import Registry
from sandlot_server.sessions.services import Services
from sandlot_server.sessions.strategy import choices
from sandlot_server.sessions.writing.truncation import content_id
from sandlot_server.store.contract import Kind

VERSION = 1
_MEMBER = re.compile(r"manifest\.json|events|contents/[0-9a-f]{32}|snapshots/[\w-]{1,128}", re.ASCII)
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_MAX_MEMBER_BYTES = 512 << 20  # of those that are read whole
# zipfile raises a RuntimeError for the features that we never use, such as encryption.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    DecodeError,
    msgspec.DecodeError,
    EOFError,
    KeyError,
    ValueError,
    RuntimeError,
)


class Versioned(msgspec.Struct):
    """All that the manifests of every version have in common."""

    sandlot_archive: Annotated[int, msgspec.Meta(ge=1)]


class Manifest(Versioned):
    session: bytes = b""  # the Session as it was
    conversation: notes.Conversation = msgspec.field(default_factory=notes.Conversation)
    latest_snapshot: str = ""
    ahead_of_snapshot: bool = False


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


async def export_session(services: Services, session_id: str) -> AsyncIterator[bytes]:
    store, pipe = services.store, _Pipe()
    note = await notes.of_session(store, session_id)
    session = await store.get_session(session_id)
    turns = [
        (turn.latest.turn_id, turn.latest.sequence, turn.latest.HasField("turn_ended"))
        async for turn in resources(store, session_id, Kind.TURN)
    ]
    if not all(ended and sequence <= session.last_sequence for _, sequence, ended in turns):
        raise FailedPrecondition("SESSION_BUSY", "A turn is running. Wait for it to end, or cancel it.")
    manifest = Manifest(
        VERSION, session.SerializeToString(), note.conversation, note.latest_snapshot, note.ahead_of_snapshot
    )

    async def events() -> AsyncIterator[bytes]:
        async for stored in scan(store, session_id, 0, session.last_sequence):
            proto.serialize_length_prefixed(pb.Event.FromString(stored.data), framed := io.BytesIO())
            yield framed.getvalue()

    members = {
        f"contents/{id_}": read_content(store, session_id, id_)
        for id_ in await store.list_contents(session_id)
    }
    with zipfile.ZipFile(pipe, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("manifest.json", msgspec.json.encode(manifest))
        for turn_id, _, _ in turns:
            if snapshot := await store.get_note(session_id, notes.snapshot_note(turn_id)):
                archive.writestr(f"snapshots/{turn_id}", snapshot)
        for name, pieces in {"events": events(), **members}.items():
            with archive.open(name, "w", force_zip64=True) as member:
                async for piece in pieces:
                    member.write(piece)
                    if data := pipe.drain():
                        yield data
    yield pipe.drain()


async def import_session(registry: Registry, pieces: AsyncIterator[pb.ImportSessionRequest]) -> pb.Session:
    services, request = registry.services, None
    await services.store.check_room()
    with tempfile.TemporaryFile(dir=services.scratch) as file:
        digest = hashlib.sha256()
        async for piece in pieces:
            request = piece if request is None else request
            digest.update(piece.archive.data)
            await anyio.to_thread.run_sync(file.write, piece.archive.data)
            _check_size(services, file.tell())
        request = request or pb.ImportSessionRequest()
        request.archive.data = digest.digest()  # so that the request stands for the whole upload
        try:
            archive = zipfile.ZipFile(file)
            manifest, session = _read_manifest(services, archive)
            session.id = chosen_id(request.id or session.id, "ses")
            await registry.exclusively(
                session.id, lambda: _import(services, request, archive, manifest, session)
            )
        except _DAMAGE as error:
            raise _damaged(str(error)[:200]) from None
    await registry.settle(session.id)
    return await services.store.get_session(session.id)


def _read_manifest(services: Services, archive: zipfile.ZipFile) -> tuple[Manifest, pb.Session]:
    for member in archive.infolist():
        # Reading such a member would raise an OSError, which could not be told from a failing disk.
        if member.compress_type not in _METHODS or not 0 <= member.header_offset < archive.start_dir:
            raise _damaged(f"{member.filename[:200]!r} cannot be read")
        if member.filename != "events" and member.file_size > _MAX_MEMBER_BYTES:
            raise _damaged(f"{member.filename[:200]!r} is too large")
    _check_size(services, sum(member.file_size for member in archive.infolist()))
    data = archive.read("manifest.json")
    if msgspec.json.decode(data, type=Versioned).sandlot_archive > VERSION:
        raise FailedPrecondition("ARCHIVE_TOO_NEW", "A newer Sandlot made this archive. Upgrade this server.")
    if strange := [name for name in archive.namelist() if not _MEMBER.fullmatch(name)]:
        raise _damaged(f"it holds {strange[0][:200]!r}, which does not belong in one")
    manifest = msgspec.json.decode(data, type=Manifest)
    if not (session := pb.Session.FromString(manifest.session)).agent:
        raise _damaged("its manifest has no session")
    return manifest, session


async def _import(
    services: Services,
    request: pb.ImportSessionRequest,
    archive: zipfile.ZipFile,
    manifest: Manifest,
    session: pb.Session,
) -> None:
    note = notes.SessionNote(
        fingerprint=services.vault.fingerprint(request),
        conversation=manifest.conversation,
        latest_snapshot=manifest.latest_snapshot,
        ahead_of_snapshot=manifest.ahead_of_snapshot,
    )
    if await same_session(services, session.id, note.fingerprint):
        return
    secrets = dict(request.secrets)
    session.sandbox.CopyFrom(request.sandbox if request.HasField("sandbox") else sandbox_like(session))
    session.sandbox_id, session.cwd = "", request.cwd
    if request.endpoint:
        choices.use_endpoint(session, request.endpoint)
    session.secret_names[:] = sorted(secrets)
    session.ClearField("secrets")
    session.ClearField("parent_session_id")
    settings.settle_session(services, session, secrets, need_keys=False)  # over HTTP they come later
    note.sealed_secrets = services.vault.seal_secrets(secrets)

    head = session.last_sequence
    async with build(services, session, note) as draft:
        await require_runnable(services, session)
        with archive.open("events") as log:
            needed = await _copy_events(_events(log), head, draft)
        for name in archive.namelist():
            kind, _, key = name.partition("/")
            if kind == "snapshots":
                snapshot = msgspec.json.decode(archive.read(name), type=notes.Snapshot)
                if outside := [path for path in snapshot.files if not settings.is_inside(path)]:
                    raise _damaged(f"the path {outside[0][:200]!r} leaves the agent's folder")
                needed.update(*snapshot.files.values())
                await draft.add_note(notes.snapshot_note(key), notes.encode(snapshot))
            elif kind == "contents":
                data = await anyio.to_thread.run_sync(archive.read, name)
                if content_id(data) != key:
                    raise _damaged(f"{name} was changed")
                await draft.add_content(key, data)
        names = set(archive.namelist())
        expected = {f"contents/{id_}" for id_ in needed} | {f"snapshots/{note.latest_snapshot}"} - {
            "snapshots/"
        }
        if missing := expected - names:
            raise _damaged(f"{min(missing)[:200]} is missing")


def _events(log: IO[bytes]) -> Iterator[pb.Event]:
    while (event := proto.parse_length_prefixed(pb.Event, log)) is not None:  # type: ignore[arg-type]
        yield event


async def _copy_events(events: Iterator[pb.Event], head: int, draft: Draft) -> set[str]:
    """Returns the ids of the content that they refer to."""
    needed: set[str] = set()
    open_turns: set[str] = set()
    for event in events:
        if (
            event.sequence != draft.sequence + 1
            or not event.WhichOneof("payload")
            or event.ByteSize() > 1 << 20
        ):
            raise _damaged(f"event {draft.sequence + 1} is missing or malformed")
        if event.HasField("turn_queued") or event.HasField("turn_started"):
            open_turns.add(event.turn_id)
        elif event.HasField("turn_ended"):
            open_turns.discard(event.turn_id)
        needed.update(content_ids(event))
        await draft.add_event(event)
    # An open turn would be run, and importing must run nothing.
    if draft.sequence != head or open_turns:
        raise _damaged("its log is incomplete")
    return needed


def _check_size(services: Services, size: int) -> None:
    if size > (limit := services.limits.max_archive_bytes):
        raise ResourceExhausted(
            "ARCHIVE_TOO_LARGE", f"The archive is over {limit} bytes (limits.max_archive_bytes)."
        )


def _damaged(cause: str) -> InvalidArgument:
    return InvalidArgument(
        "BAD_ARCHIVE", f"This is not a whole Sandlot archive: {cause}. Export the session again."
    )
