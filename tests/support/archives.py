"""Exports and imports sessions, and takes archives apart and puts them together."""

import io
import json
import zipfile
import zlib
from contextlib import suppress

from sandlot import v1 as pb
from sandlot_server.sessions.driver.agent.snapshots import to_chunks
from sandlot_server.sessions.log.truncation import content_id

PIECE_BYTES = 1 << 16


def download(session, format="ARCHIVE", **fields):
    return b"".join(piece.data for piece in session.call("ExportSession", format=format, **fields))


def upload(server, archive, **fields):
    pieces = [
        pb.ImportSessionRequest(archive={"data": archive[at : at + PIECE_BYTES]}, **({} if at else fields))
        for at in range(0, len(archive), PIECE_BYTES)
    ]
    return server.driver(server.stub.ImportSession(iter(pieces)).id)


def unpack(archive, *, inflate=False):
    """With `inflate`, the chunks of the agent's own state are readable too."""
    with zipfile.ZipFile(io.BytesIO(archive)) as zipped:
        members = {name: zipped.read(name) for name in zipped.namelist()}
    for name in members if inflate else ():
        with suppress(zlib.error):
            members[name] = zlib.decompress(members[name])
    return members


def pack(members, compressed=False):
    with zipfile.ZipFile(
        file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED if compressed else zipfile.ZIP_STORED
    ) as zipped:
        for name, data in members.items():
            zipped.writestr(name, data)
    return file.getvalue()


def with_memory(archive, edit, **manifest_fields):
    """The archive after `edit` has changed the agent's latest files, which it gets and gives by path."""
    members = unpack(archive)
    manifest = json.loads(members["manifest.json"]) | manifest_fields
    snapshot = json.loads(members[name := f"snapshots/{manifest['latest_snapshot']}"])
    files = {
        path: b"".join(zlib.decompress(members[f"contents/{each}"]) for each in ids)
        for path, ids in snapshot["files"].items()
    }
    for path, data in edit(files).items():
        snapshot["files"][path] = list(map(content_id, chunks := to_chunks(data)))
        members |= {f"contents/{content_id(chunk)}": chunk for chunk in chunks}
    return pack(members | {name: json.dumps(snapshot), "manifest.json": json.dumps(manifest)})
