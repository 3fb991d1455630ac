"""The default store: one SQLite file, or the same in memory."""

from sandlot_server.store.sqlite.store import open_memory, open_sqlite

__all__ = ["open_memory", "open_sqlite"]
