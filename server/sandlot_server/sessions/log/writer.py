"""A session's end of its log. Events are emitted without waiting, and committed behind, in batches."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import anyio
import msgspec

from sandlot import v1 as pb
from sandlot_server.concurrency import Wakeup
from sandlot_server.errors import SandlotError, Unavailable
from sandlot_server.masking.masker import Masker, map_texts
from sandlot_server.scoping import bare
from sandlot_server.sessions.log.observers import Outbox
from sandlot_server.sessions.log.truncation import MAX_EVENT_BYTES, as_json, content_id, fit
from sandlot_server.store.contract import Batch, Spend, Store

MAX_DELTA_CHARS = 128 << 10  # at four bytes each, still well inside an event
MAX_FILE_CHANGES = 2000
_BACKLOG_BYTES = 1 << 20


class Log:
    def __init__(self, store: Store, session_id: str, last_sequence: int, masker: Masker) -> None:
        self.masker = masker
        self.last_sequence = last_sequence
        self.raw: Any = None  # the native message that the next event carries
        self.before_emit: Callable[[], None] = lambda: None
        self.after_emit: Callable[[pb.Event], None] = lambda _: None
        self.before_commit: Callable[[Batch], None] = lambda _: None
        self.outbox = Outbox()
        self._store = store
        self._session_id, self._bare_id = session_id, bare(session_id)
        self._batch = Batch()
        self._backlog = 0
        self._changes = 0
        self._committed_changes = 0
        self._failure: SandlotError | None = None
        self._work = Wakeup()
        self._progress = Wakeup()

    def begin_anew(self, session_id: str) -> None:
        """As another session's log. All must be committed."""
        assert self.is_committed
        self._session_id, self._bare_id, self.last_sequence = session_id, bare(session_id), 0

    def emit(self, turn_id: str = "", **payload: Any) -> pb.Event:
        return self.add(pb.Event(turn_id=turn_id, **payload))

    def add(self, event: pb.Event) -> pb.Event:
        """Returns the event as it will be stored: numbered, masked, and cut to size."""
        self.before_emit()
        event.session_id, event.sequence = self._bare_id, self.last_sequence + 1
        event.time.FromNanoseconds(time.time_ns())
        if self.raw is not None:
            raw, self.raw = self.raw, None
            event.raw_json = msgspec.json.encode(map_texts(raw, self.masker.fragment)).decode()
        size = self.mask_and_cut(event)
        self.last_sequence += 1
        self._batch.events.append(event)
        self._changed(size)
        self.after_emit(event)
        return event

    def mask_and_cut(self, event: pb.Event) -> int:
        """Returns the size that it had."""
        data = event.SerializeToString()
        if self.masker.found_in(data):
            self.masker.message(event)
            data = event.SerializeToString()
        if len(data) > MAX_EVENT_BYTES:
            fit(event, self.keep)
        return len(data)

    def delta(self, turn_id: str, item_id: str, text: str) -> None:
        """Joins text that is masked already to the last delta, while that still waits for its commit."""
        last = self._batch.events[-1] if self._batch.events else None
        if last and last.item_delta.item_id == item_id and self.raw is None and not last.raw_json:
            joined = last.item_delta.text + text
            if len(joined) <= MAX_DELTA_CHARS:
                last.item_delta.text = joined
                self._changed(len(text))
                return
        for start in range(0, len(text), MAX_DELTA_CHARS):
            self.emit(turn_id, item_delta={"item_id": item_id, "text": text[start : start + MAX_DELTA_CHARS]})

    def keep(self, data: bytes) -> str:
        """Stores content, and returns its id."""
        self._batch.contents[id_ := content_id(data)] = data
        self._changed(len(data))
        return id_

    def keep_all(self, by_id: Mapping[str, bytes]) -> None:
        self._batch.contents.update(by_id)
        self._changed(sum(map(len, by_id.values())))

    async def shortened(
        self, changes: Sequence[pb.FileChange]
    ) -> tuple[Sequence[pb.FileChange], list[pb.Truncation]]:
        """As many as an event lists. All of them are stored, off the event loop, and the mark leads there."""
        if len(changes) <= MAX_FILE_CHANGES:
            return changes, []
        id_, data = await anyio.to_thread.run_sync(_masked_list, changes, self.masker)
        self.keep_all({id_: data})
        return changes[:MAX_FILE_CHANGES], [
            pb.Truncation(field="file_changes", content_id=id_, size_bytes=len(data))
        ]

    def note(self, name: str, value: bytes) -> None:
        self._batch.notes[name] = value
        self._changed(len(value))

    def spend(self, entry: Spend) -> None:
        self._batch.spend.append(entry)
        self._changed(0)

    def commit_soon(self) -> None:
        """Even with nothing else to commit, for the sake of `before_commit`."""
        self._changed(0)

    @property
    def is_committed(self) -> bool:
        return self._committed_changes == self._changes

    async def committed(self) -> None:
        """Waits until all that has been emitted so far is durable."""
        target = self._changes
        while self._committed_changes < target:
            if self._failure:
                raise self._failure
            await self._progress.wait()

    async def drain(self) -> None:
        """Holds a fast producer back while the store is behind."""
        if self._backlog > _BACKLOG_BYTES:
            await self.committed()

    async def write_forever(self) -> None:
        try:
            while True:
                await self._work.until(lambda: not self.is_committed)
                batch, self._batch, self._backlog, changes = self._batch, Batch(), 0, self._changes
                self.before_commit(batch)
                await self.outbox.around(
                    self._session_id, batch.events, partial(self._store.append, self._session_id, batch)
                )
                self._committed_changes = changes
                self._progress.notify()
        except SandlotError as error:
            self._failure = error
            raise
        finally:
            self._failure = self._failure or Unavailable(
                "SESSION_CLOSED", "The session was closed. Try again."
            )
            self._progress.notify()

    def _changed(self, size: int) -> None:
        self._changes += 1
        self._backlog += size
        self._work.notify()


def _masked_list(changes: Sequence[pb.FileChange], masker: Masker) -> tuple[str, bytes]:
    for change in changes:
        masker.message(change)
    return content_id(data := as_json(changes)), data
