"""Both ends of a request to the checkpoint engine in a remote sandbox.

Each way, a channel carries one line of JSON, and then the bytes of a patch or a pack, if there are any.
"""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import IO, Any

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream

from sandlot_server.sandboxes.checkpoints.engine import Engine, folder_of
from sandlot_server.sandboxes.checkpoints.git import NoCheckpoint
from sandlot_server.sandboxes.contract import Site
from sandlot_server.sandboxes.remote.link import Channel, Json

_MAX_LINE_BYTES = 64 << 20
_PIECE_BYTES = 192 << 10


async def ask(channel: Channel, request: Json, file: IO[bytes] | None, max_bytes: int) -> bytes:
    """The reply's line; empty if the helper gave none. What follows it is added to `file`."""
    with contextlib.suppress(anyio.IncompleteRead, anyio.BrokenResourceError):
        await _send(channel, {**request, "has_file": file is not None}, file)
        return await _receive(channel, file, max_bytes)
    return b""


def value_of(line: bytes) -> Any:
    try:
        reply = json.loads(line)
        if "refused" in reply:
            raise NoCheckpoint(f"{reply['refused']:.2000}", lasting=reply["lasting"] is True)
        return reply["value"]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise NoCheckpoint("The sandbox's helper gave a broken reply.") from None


class Engines:
    """The helper's end."""

    def __init__(self, site: Site, sandbox_id: str, workspace: str) -> None:
        self._site = site
        self._sandbox_id = sandbox_id
        self._workspace = Path(workspace)
        self._engines: dict[str, Engine] = {}

    def forget(self, session_id: str) -> Path:
        """Returns the folder of its checkpoints."""
        self._engines.pop(session_id, None)
        return folder_of(self._site, self._sandbox_id, session_id)

    async def serve(self, channel: Channel) -> None:
        with tempfile.TemporaryFile(dir=self._site.data_dir) as file:
            request = json.loads(await _receive(channel, file, 1 << 62))
            received = file.tell()
            file.seek(0)
            reply = await anyio.to_thread.run_sync(
                self._answer, request, file if request["has_file"] else None, abandon_on_cancel=True
            )
            file.seek(received)
            await _send(channel, reply, file)

    def _answer(self, request: Json, file: IO[bytes] | None) -> Json:
        session_id = request["session_id"]
        folder = folder_of(self._site, self._sandbox_id, session_id)
        engine = self._engines.setdefault(
            session_id, Engine(self._site, folder, self._workspace, *request["limits"])
        )
        try:
            return {"value": engine.answer(request["name"], request["arguments"], request["seconds"], file)}
        except NoCheckpoint as error:
            return {"refused": error.message, "lasting": error.lasting}


async def _send(channel: Channel, message: Json, file: IO[bytes] | None) -> None:
    await channel.send(json.dumps(message).encode() + b"\n")
    while file and (piece := file.read(_PIECE_BYTES)):
        await channel.send(piece)
    await channel.send_eof()


async def _receive(channel: Channel, file: IO[bytes] | None, max_bytes: int) -> bytes:
    stream = BufferedByteReceiveStream(channel)
    try:
        line = await stream.receive_until(b"\n", _MAX_LINE_BYTES)
    except anyio.DelimiterNotFound:
        raise NoCheckpoint("The sandbox's helper gave a reply that is too long.") from None
    async for piece in stream:
        if file is None or (max_bytes := max_bytes - len(piece)) < 0:
            raise NoCheckpoint("It is too large to fetch from the sandbox. Raise checkpoints.max_bytes.")
        file.write(piece)
    if file:
        file.flush()
    return line
