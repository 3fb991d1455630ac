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
from sandlot_server.sessions.driver.secrets import forget_if_unreadable, servers_secrets
from sandlot_server.sessions.machine import notes
from sandlot_server.sessions.state import SessionState

CHUNK_BYTES = 64 << 10
MAX_STATE_BYTES = 256 << 20


class Snapshots:
    def __init__(self, state: SessionState) -> None:
        self._state = state
        self._chunks_of: dict[FileInfo, list[str]] = {}  # the files of the last snapshot

    async def take(self, turn_id: str, home: Files) -> None:
        state = self._state
        try:
            files = await _state_files(home, state.adapter.state_paths)
            if sum(file.size for file in files) > MAX_STATE_BYTES:
                raise FailedPrecondition("STATE_TOO_LARGE", f"It is over {MAX_STATE_BYTES >> 20} MiB.")
            chunks_of = await self._store(home, files)
        except (SandlotError, OSError, sqlite3.Error) as error:
            message = f"The agent's state could not be copied, so this turn cannot be forked from. {error}"
            state.log.notice(turn_id, pb.Notice.WARNING, message)
            return
        self._chunks_of = chunks_of
        paths = {file.path: chunk_ids for file, chunk_ids in chunks_of.items()}
        snapshot = notes.Snapshot(state.session.agent, state.note.conversation, paths)
        state.log.note(notes.snapshot_note(turn_id), notes.encode(snapshot))
        state.note.latest_snapshot, state.note.ahead_of_snapshot = turn_id, False
        state.save_note()

    async def restore_if_missing(self, home: Files) -> None:
        """A forked or imported session has no state in its HOME yet, and any session can lose it."""
        state, store = self._state, self._state.services.store
        forget_if_unreadable(state.services, state.note)
        if state.note.stale_home:
            for path in state.adapter.state_paths:
                with suppress(NotFound):
                    await home.delete(path, recursive=True)
            state.note.stale_home = False
            state.save_note()
        if not state.note.latest_snapshot or await _state_files(home, state.adapter.state_paths):
            return
        name = notes.snapshot_note(state.note.latest_snapshot)
        snapshot = await notes.load(store, state.session.id, name, notes.Snapshot)
        if snapshot is None or snapshot.agent != state.session.agent:  # it is from before a swap
            return

        async def content(chunk_ids: list[str]) -> AsyncIterator[bytes]:
            for chunk_id in chunk_ids:
                data = await store.read_content(state.session.id, chunk_id, 0, 2 * CHUNK_BYTES)
                yield from_chunk(data or b"")

        with anyio.CancelScope(shield=True):  # half of the files would pass for all of them
            for path, chunk_ids in snapshot.files.items():
                await home.write(path, content(chunk_ids))
        if state.note.ahead_of_snapshot and state.note.conversation.begun:
            message = (
                f"The agent's memory was last saved at the end of the turn {state.note.latest_snapshot}, and "
                "it does not remember what came after. Tell it what it needs to know of that."
            )
            state.log.notice(state.turn_id, pb.Notice.WARNING, message)
            state.note.ahead_of_snapshot = False
            state.save_note()

    async def _store(self, home: Files, files: Sequence[FileInfo]) -> dict[FileInfo, list[str]]:
        log = self._state.log
        changed = {file.path for file in files if file not in self._chunks_of}
        # A SQLite database and its write-ahead log only make sense together.
        changed |= {path.removesuffix("-wal") for path in changed} | {f"{path}-wal" for path in changed}
        contents = {
            file.path: b"".join([piece async for piece in home.read(file.path)])
            for file in files
            if file.path in changed
        }
        scratch = self._state.services.scratch
        # A key of the server's that the agent has come across must stay masked when it is replaced.
        self._state.keep_masking(
            value
            for value in servers_secrets(self._state.services, self._state.session)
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
