"""Replicas on a PostgreSQL server that shares this machine's cores."""

import asyncio
import tempfile
import time
from contextlib import AsyncExitStack, suppress
from functools import partial

import psutil

from tests.bench.figures import compare, megabytes
from tests.bench.ours import run_sandlot
from tests.bench.throughput import stream
from tests.support.postgres import run_postgres

IDLE_SESSIONS = 1000
BUSY_SESSIONS, BUSY_TURNS = 50, 10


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


async def busy_sessions(database, count):
    """Each session does turn after turn, of a command and 200 chunks, on the replica that made it."""

    async def work(session):
        for _ in range(BUSY_TURNS):
            await session.run("RUN true\nFLOOD 200")

    def cpu_seconds(process):
        times = process.cpu_times()
        return times.user + times.system

    env = {"SANDLOT_STORE": database.new_database(), "SANDLOT_SECRETS_KEY": "the-key-of-the-benchmark"}
    async with AsyncExitStack() as stack:
        servers = [await stack.enter_async_context(run_sandlot(env=env)) for _ in range(count)]
        sessions = await asyncio.gather(*(servers[n % count].session("") for n in range(BUSY_SESSIONS)))
        groups = {f"replica {n}": [each.process] for n, each in enumerate(servers, 1)}
        groups["PostgreSQL"] = (
            psutil.Process(
                int(database.sql("SELECT pid FROM pg_stat_activity WHERE backend_type = 'checkpointer'"))
            )
            .parent()
            .children()
        )
        groups["agents"] = [it for each in servers for it in each.process.children(recursive=True)]

        def used():
            found = {}
            for name, processes in groups.items():
                found[name] = 0
                for process in processes:
                    with suppress(psutil.NoSuchProcess):
                        found[name] += cpu_seconds(process)
            return found

        size = "SELECT pg_database_size(current_database())"
        before, bytes_before, began = used(), int(database.sql(size, env["SANDLOT_STORE"])), time.monotonic()
        await asyncio.gather(*map(work, sessions))
        turns, seconds = BUSY_SESSIONS * BUSY_TURNS, time.monotonic() - began
        cpu = {
            f"{name}, CPU ms a turn": (after - before[name]) * 1e3 / turns for name, after in used().items()
        }
        grown = int(database.sql(size, env["SANDLOT_STORE"])) - bytes_before
        connections = int(
            database.sql("SELECT count(*) - 1 FROM pg_stat_activity WHERE backend_type = 'client backend'")
        )
        files = servers[0].process.num_fds() / (BUSY_SESSIONS / count)
        return {
            "turns/s": turns / seconds,
            **cpu,
            "kB a turn": grown / turns / 1e3,
            "connections": connections,
            "descriptors a session": files,
        }


async def replicas(repeats):
    with run_postgres() as database:
        contestants = {
            name: partial(busy_sessions, database, count) for name, count in (("one", 1), ("two", 2))
        }
        await compare(
            f"Replicas, with {BUSY_SESSIONS} busy sessions", repeats, contestants, [("turns/s", "two", "one")]
        )
