"""Makes a session from an archive."""

import hashlib
import re
import tempfile
import zipfile
import zlib
from collections.abc import AsyncIterator, Iterator
from typing import IO

import anyio
import msgspec
from google.protobuf.message import DecodeError

from sandlot import v1 as pb
from sandlot_server.archives import carrying, trust
from sandlot_server.archives.draft import Draft, build, sandbox_like
from sandlot_server.archives.format import VERSION, WORKSPACE, Manifest, Versioned, damaged
from sandlot_server.config.merging import laid_over
from sandlot_server.errors import FailedPrecondition, ResourceExhausted
from sandlot_server.sessions.commands.lifecycle import same_session
from sandlot_server.sessions.driver.agent.launching import require_runnable
from sandlot_server.sessions.driver.registry import Registry
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.log.ids import chosen_scoped_id
from sandlot_server.sessions.log.truncation import content_id
from sandlot_server.sessions.machine import notes
from sandlot_server.sessions.reading.content import content_ids
from sandlot_server.settings import choices, validation

_MEMBER = re.compile(
    r"manifest\.json|workspace\.tar|events|contents/[0-9a-f]{32}|snapshots/[\w-]{1,128}", re.ASCII
)
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_MAX_CONTENT_BYTES, _MAX_JSON_BYTES = 512 << 20, 16 << 20  # these members are read whole
_MAX_LEFT_OUT = 100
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


async def import_session(
    registry: Registry, project: str, pieces: AsyncIterator[pb.ImportSessionRequest]
) -> pb.Session:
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
            archive = await anyio.to_thread.run_sync(zipfile.ZipFile, file)
            manifest, session = await anyio.to_thread.run_sync(_read_manifest, services, archive)
            session.id = chosen_scoped_id(project, request.id or session.id, "ses")
            await registry.exclusively(
                session.id, lambda: _import(services, request, archive, manifest, session)
            )
        except _DAMAGE as error:
            raise damaged(str(error)[:200]) from None
    await registry.recover(session.id)
    return await services.store.get_session(session.id)


def _read_manifest(services: Services, archive: zipfile.ZipFile) -> tuple[Manifest, pb.Session]:
    for member in archive.infolist():
        # Reading such a member would raise an OSError, which could not be told from a failing disk.
        if member.compress_type not in _METHODS or not 0 <= member.header_offset < archive.start_dir:
            raise damaged(f"{member.filename[:200]!r} cannot be read")
        most = _MAX_CONTENT_BYTES if member.filename.startswith("contents/") else _MAX_JSON_BYTES
        if member.filename not in ("events", WORKSPACE) and member.file_size > most:
            raise damaged(f"{member.filename[:200]!r} is too large")
    _check_size(services, sum(member.file_size for member in archive.infolist()))
    data = archive.read("manifest.json")
    if msgspec.json.decode(data, type=Versioned).sandlot_archive > VERSION:
        raise FailedPrecondition("ARCHIVE_TOO_NEW", "A newer Sandlot made this archive. Upgrade this server.")
    if strange := [name for name in archive.namelist() if not _MEMBER.fullmatch(name)]:
        raise damaged(f"it holds {strange[0][:200]!r}, which does not belong in one")
    manifest = msgspec.json.decode(data, type=Manifest)
    if not (session := pb.Session.FromString(manifest.session)).agent:
        raise damaged("its manifest has no session")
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
    for name in ("secrets", "parent_session_id", "left_out", "project_policy"):
        session.ClearField(name)
    left_out = ["environment"] if session.environment else []  # a push needs checkpoints, which stay behind
    session.environment = session.ref = session.base_commit = session.git_url = ""
    left_out += [] if request.trust_settings else trust.vet_settings(session)
    its_sandbox = sandbox_like(session)
    # Another provider may be unable to keep the archive's settings.
    keeps_sandbox = request.trust_settings and request.sandbox.provider in ("", its_sandbox.provider)
    session.sandbox.CopyFrom(laid_over(its_sandbox, request.sandbox) if keeps_sandbox else request.sandbox)
    session.sandbox_id, session.cwd = "", request.cwd
    if request.endpoint:
        choices.use_endpoint(session, request.endpoint)
    session.secret_names[:] = sorted(secrets)
    await validation.check_session(services, session, secrets, need_keys=False)  # over HTTP they come later
    note.sealed_secrets = services.vault.seal_secrets(secrets)

    head, names = session.last_sequence, set(archive.namelist())
    vetter = trust.MemoryVetter(services, lambda id_: archive.read(f"contents/{id_}"))
    if not request.trust_settings:
        vetter.vet_conversation(note.conversation)
    async with build(services, session, note) as draft:
        await require_runnable(services, session)
        with archive.open("events") as log:
            needed = await _copy_events(_events(log), head, draft)
        for name in archive.namelist():
            kind, _, key = name.partition("/")
            if kind == "snapshots":
                snapshot = msgspec.json.decode(archive.read(name), type=notes.Snapshot)
                if outside := [path for path in snapshot.files if not validation.is_inside(path)]:
                    raise damaged(f"the path {outside[0][:200]!r} leaves the agent's folder")
                needed.update(*snapshot.files.values())
                if not request.trust_settings:
                    for id_, data in (await anyio.to_thread.run_sync(vetter.vet_snapshot, snapshot)).items():
                        await draft.add_content(id_, data)
                await draft.add_note(notes.snapshot_note(key), notes.encode(snapshot))
            elif kind == "contents":
                data = await anyio.to_thread.run_sync(archive.read, name)
                if await anyio.to_thread.run_sync(content_id, data) != key:
                    raise damaged(f"{name} was changed")
                await draft.add_content(key, data)
        expected = {f"contents/{id_}" for id_ in needed} | {f"snapshots/{note.latest_snapshot}"} - {
            "snapshots/"
        }
        if missing := expected - names:
            raise damaged(f"{min(missing)[:200]} is missing")
        if (
            not (request.trust_settings or request.HasField("sandbox"))
            and sandbox_like(session) != its_sandbox
        ):
            left_out.append("sandbox")
        if WORKSPACE in names and request.cwd:
            left_out.append("workspace")
        elif WORKSPACE in names:
            left_out += await carrying.unpack(services, session, archive, manifest.gaps, request)
        session.left_out.extend(_shortened([*left_out, *vetter.left_out]))


def _shortened(names: list[str]) -> list[str]:
    names = [name[:300] for name in dict.fromkeys(names)]
    more = len(names) - _MAX_LEFT_OUT
    return names[:_MAX_LEFT_OUT] + ([f"and {more} more"] if more > 0 else [])


def _events(log: IO[bytes]) -> Iterator[pb.Event]:
    while prefix := log.read(1):  # a varint, and three bytes hold any event's length
        while prefix[-1] & 0x80 and len(prefix) < 3:
            prefix += log.read(1) or b"\xff"
        size = sum((byte & 0x7F) << 7 * at for at, byte in enumerate(prefix))
        if prefix[-1] & 0x80 or size > 1 << 20 or len(data := log.read(size)) < size:
            raise damaged("an event is cut short, or over 1 MiB")
        yield pb.Event.FromString(data)


async def _copy_events(events: Iterator[pb.Event], head: int, draft: Draft) -> set[str]:
    """Returns the ids of the content that they refer to."""
    needed: set[str] = set()
    open_turns: set[str] = set()
    for event in events:
        if event.sequence != draft.sequence + 1 or not event.WhichOneof("payload"):
            raise damaged(f"event {draft.sequence + 1} is missing or malformed")
        if event.HasField("turn_queued") or event.HasField("turn_started"):
            open_turns.add(event.turn_id)
        elif event.HasField("turn_ended"):
            open_turns.discard(event.turn_id)
        needed.update(content_ids(event))
        await draft.add_event(event)
        await anyio.lowlevel.checkpoint()
    # An open turn would be run, and importing must run nothing.
    if draft.sequence != head or open_turns:
        raise damaged("its log is incomplete")
    return needed


def _check_size(services: Services, size: int) -> None:
    if size > (limit := services.limits.max_archive_bytes):
        raise ResourceExhausted(
            "ARCHIVE_TOO_LARGE", f"The archive is over {limit} bytes (limits.max_archive_bytes)."
        )
