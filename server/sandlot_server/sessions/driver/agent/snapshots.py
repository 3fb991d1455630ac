"""Copies of an agent's own state, taken at each turn's end. Fork, export and repair all restore one.

Files are stored as chunks named by their content, so a transcript that only grows is stored about once.
"""

import sqlite3
import zlib
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from pathlib import Path

import anyio

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition, NotFound, SandlotError
from sandlot_server.masking.masker import Masker
from sandlot_server.masking.memory import mask_files
from sandlot_server.sandboxes.contract import FileInfo, Files
from sandlot_server.sessions.driver.live_session import LiveSession
from sandlot_server.sessions.driver.secrets import servers_secrets
from sandlot_server.sessions.machine import inputs, notes
from sandlot_server.sessions.reading.content import load_note

CHUNK_BYTES = 64 << 10
MAX_STATE_BYTES = 256 << 20


class Snapshots:
    def __init__(self, live: LiveSession) -> None:
        self._live = live
        self._chunks_of: dict[FileInfo, list[str]] = {}  # the files of the last snapshot

    async def take(self, home: Files) -> notes.Snapshot | None:
        live = self._live
        try:
            files = await _state_files(home, live.adapter.state_paths)
            if sum(file.size for file in files) > MAX_STATE_BYTES:
                raise FailedPrecondition("STATE_TOO_LARGE", f"It is over {MAX_STATE_BYTES >> 20} MiB.")
            self._chunks_of = await self._store(home, files)
        except (SandlotError, OSError, sqlite3.Error) as error:
            message = f"The agent's state could not be copied, so this turn cannot be forked from. {error}"
            live.notice(pb.Notice.WARNING, message)
            return None
        paths = {file.path: chunk_ids for file, chunk_ids in self._chunks_of.items()}
        return notes.Snapshot(live.state.session.agent, live.state.note.conversation, paths)

    async def latest(self) -> notes.Snapshot | None:
        note = self._live.state.note
        if not (note.has_mid_turn_snapshot or note.latest_snapshot):
            return None
        name = (
            notes.MID_TURN_SNAPSHOT
            if note.has_mid_turn_snapshot
            else notes.snapshot_note(note.latest_snapshot)
        )
        return await load_note(self._live.services.store, self._live.id, name, notes.Snapshot)

    async def restore_if_missing(self, home: Files) -> None:
        """A forked or imported session has no state in its HOME yet, and any session can lose it."""
        live, store = self._live, self._live.services.store
        live.keep_masking(())  # which finds out whether HOME may hold what can no longer be masked
        if live.state.note.stale_home:
            for path in live.adapter.state_paths:
                with suppress(NotFound):
                    await home.delete(path, recursive=True)
            live.submit(inputs.HomeCleared())
        if await _state_files(home, live.adapter.state_paths):
            return
        snapshot = await self.latest()
        if snapshot is None or snapshot.agent != live.state.session.agent:  # it is from before a swap
            return

        async def content(chunk_ids: list[str]) -> AsyncIterator[bytes]:
            for chunk_id in chunk_ids:
                data = await store.read_content(live.state.session.id, chunk_id, 0, 2 * CHUNK_BYTES)
                yield from_chunk(data or b"")

        with anyio.CancelScope(shield=True):  # half of the files would pass for all of them
            for path, chunk_ids in snapshot.files.items():
                await home.write(path, content(chunk_ids))
        live.submit(inputs.HomeRestored())

    async def _store(self, home: Files, files: Sequence[FileInfo]) -> dict[FileInfo, list[str]]:
        log = self._live.log
        changed = {file.path for file in files if file not in self._chunks_of}
        # A SQLite database and its write-ahead log only make sense together.
        changed |= {path.removesuffix("-wal") for path in changed} | {f"{path}-wal" for path in changed}
        contents = {
            file.path: b"".join([piece async for piece in home.read(file.path)])
            for file in files
            if file.path in changed
        }
        scratch = self._live.services.scratch
        # A key of the server's that the agent has come across must stay masked when it is replaced.
        self._live.keep_masking(
            value
            for value in servers_secrets(self._live.services, self._live.state.session)
            if value and any(value.encode() in data for data in contents.values())
        )
        chunks = await anyio.to_thread.run_sync(_compress, contents, log.masker, scratch) if contents else {}
        return {
            file: list(map(log.keep, chunks[file.path])) if file.path in chunks else self._chunks_of[file]
            for file in files
        }


async def _state_files(home: Files, paths: Sequence[str]) -> list[FileInfo]:
    found: list[FileInfo] = []
    for path in paths:
        with suppress(NotFound):
            info = await home.stat(path)
            found += await home.list(path, recursive=True) if info.kind == "directory" else [info]
    return [info for info in found if info.kind == "file"]


def _compress(contents: dict[str, bytes], masker: Masker, scratch: Path) -> dict[str, list[bytes]]:
    return {path: to_chunks(data) for path, data in mask_files(contents, masker, scratch).items()}


def to_chunks(data: bytes) -> list[bytes]:
    return [zlib.compress(data[at : at + CHUNK_BYTES], 1) for at in range(0, len(data), CHUNK_BYTES)]


def from_chunk(chunk: bytes) -> bytes:
    return zlib.decompressobj().decompress(chunk, CHUNK_BYTES)
