"""One replica on a PostgreSQL server that shares this machine's cores."""

import asyncio
import tempfile
from functools import partial

from tests.bench.figures import compare, megabytes
from tests.bench.ours import run_sandlot
from tests.bench.throughput import stream
from tests.support.postgres import run_postgres

IDLE_SESSIONS = 1000


def replica_on(database):
    env = {"SANDLOT_STORE": database.new_database(), "SANDLOT_SECRETS_KEY": "the-key-of-the-benchmark"}
    return run_sandlot(env=env)


async def idle_sessions(run_server):
    async def add(sandlot, cwd):
        session = await sandlot.session(cwd)
        await session.run("SAY hello")
        suspended = await session.call("SuspendSession")
        return await session.watch(after_sequence=suspended.last_sequence)

    with tempfile.TemporaryDirectory() as cwd:
        async with run_server() as sandlot:
            readers = []
            while len(readers) < IDLE_SESSIONS:
                readers += await asyncio.gather(*(add(sandlot, cwd) for _ in range(10)))
            assert all(reader.is_open for reader in readers)
            return {"MB": megabytes(sandlot.process)}


async def postgres(repeats):
    with run_postgres() as database:
        stores = {"SQLite": run_sandlot, "PostgreSQL": partial(replica_on, database)}
        for title, command, ratios in [
            ("100,000 chunks, 1 watcher", "FLOOD 100000", [("chunks/s", "PostgreSQL", "SQLite")]),
            ("1,000 chunks/s, agent to client", "PACE 2000 1000", []),
        ]:
            await compare(
                title, repeats, {name: partial(stream, run, command) for name, run in stores.items()}, ratios
            )
        title = f"{IDLE_SESSIONS:,} suspended sessions, each with a watcher on its own connection"
        await compare(title, 1, {"PostgreSQL": partial(idle_sessions, stores["PostgreSQL"])})
