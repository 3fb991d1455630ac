"""Copies the write-ahead log into the database in a thread of its own, so that no commit waits for that."""

import sqlite3
import threading
from contextlib import suppress

_PAUSE_SECONDS = 0.25


class Checkpointer:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.lock = threading.Lock()  # SQLite refuses a second checkpoint at once, and does not wait
        self._db = db
        self._written, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="sqlite-checkpointer", daemon=True)
        self._thread.start()

    def wake(self) -> None:
        if not self._written.is_set():  # setting it takes a lock, and this follows every commit
            self._written.set()

    def close(self) -> None:
        self._closing.set()
        self._written.set()
        self._thread.join()
        self._db.close()

    def _run(self) -> None:
        while self._written.wait() and not self._closing.wait(_PAUSE_SECONDS):
            self._written.clear()
            with self.lock, suppress(sqlite3.Error):  # the writer meets a full disk too, and reports it
                self._db.execute("PRAGMA wal_checkpoint(PASSIVE)").close()
