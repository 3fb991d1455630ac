"""Exports and imports sessions, and takes archives apart and puts them together."""

import io
import zipfile
import zlib
from contextlib import suppress

from sandlot import v1 as pb

PIECE_BYTES = 1 << 16


def download(session, format="ARCHIVE"):
    return b"".join(piece.data for piece in session.call("ExportSession", format=format))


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
