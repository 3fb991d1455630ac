"""A server with many projects, against one with a tenth of its data."""

import asyncio
import random
import sqlite3
import statistics
import time
from contextlib import ExitStack, closing

from sandlot import v1 as pb
from sandlot_server.store.contract import Amounts, Batch, Spend
from sandlot_server.store.index import DAY_NS, spend_row
from sandlot_server.store.sqlite import open_sqlite
from sandlot_server.store.sqlite.schema import INSERT_SPEND
from tests.bench.figures import compare
from tests.support.server import Server

SESSIONS_EACH, CALLS_EACH = 100, 100  # in a project, and in a session
START_NS = 20_000 * DAY_NS


async def fill(file, projects):
    """Each session is parked with a request, and made its calls over two days of one month."""
    ids = [(f"team{number % projects}", f"T-{number}") for number in range(projects * SESSIONS_EACH)]
    async with open_sqlite(file) as store:

        def add(project, name):
            payloads = [
                {"session_updated": {"id": name, "agent": "fake", "state": "WAITING"}},
                {"turn_id": "t", "turn_queued": {"id": "t", "prompt": "Fix it"}},
                {"turn_id": "t", "permission_requested": {"id": "r", "state": "PENDING", "title": "make"}},
            ]
            now = {"seconds": int(time.time())}
            batch = Batch([pb.Event(sequence=at, time=now, **it) for at, it in enumerate(payloads, 1)])
            batch.set_wake_time(1 << 62)
            return store.append(f"{project}~{name}", batch)

        await asyncio.gather(*(add(*each) for each in ids))
    chance, amounts = random.Random(1), Amounts(20_000, 15_000, 500, 0, 1, 0, 0.03)
    with closing(sqlite3.connect(file)) as db, db:
        for project, name in ids:
            begun = START_NS + chance.randrange(28 * DAY_NS)
            row = spend_row(
                f"{project}~{name}",
                Spend(0, f"key{chance.randrange(5)}", "claude", "large", {"ticket": name}, amounts),
            )
            times = (begun + chance.randrange(2 * DAY_NS) for _ in range(CALLS_EACH))
            db.executemany(INSERT_SPEND, ((*row[:2], time_ns, *row[3:]) for time_ns in times))


def timed(calls, count):
    async def measure():
        figures = {}
        for name, call in calls.items():
            times = []
            for _ in range(count):
                began = time.perf_counter()
                call()
                times.append(time.perf_counter() - began)
            figures[f"{name} ms"] = statistics.median(times) * 1e3
        return figures

    return measure


async def projects(repeats):
    with ExitStack() as stack:
        servers = {}
        for count in (10, 100):
            server = servers[count] = Server("".join(f"[projects.team{number}]\n" for number in range(count)))
            stack.callback(server.discard)
            server.data_dir.mkdir()
            await fill(server.data_dir / "sandlot.db", count)
            server.start()

        def pages(stub):
            return {
                "inbox": lambda: stub.ListInbox(pb.ListInboxRequest(page_size=50)).entries[49],
                "list": lambda: stub.ListSessions(pb.ListSessionsRequest(page_size=50)).sessions[49],
            }

        large = servers[100]
        lists = {
            f"{count} projects": timed(pages(it.as_key("team1").stub), 50) for count, it in servers.items()
        }
        ratios = [(f"{name} ms", "100 projects", "10 projects") for name in ("inbox", "list")]
        await compare("A page of 50, with 10,000 sessions and with 1,000", repeats, lists, ratios)

        month = {
            "start_time": {"seconds": START_NS // 10**9},
            "end_time": {"seconds": (START_NS + 31 * DAY_NS) // 10**9},
        }
        key = large.as_key("team1").stub
        reports = {
            "all by project and day": lambda: large.stub.GetUsage(
                pb.GetUsageRequest(group_by=["project", "day"], **month)
            ),
            "all by project and label": lambda: large.stub.GetUsage(
                pb.GetUsageRequest(group_by=["project", "label"], **month)
            ),
            "one by key and model": lambda: key.GetUsage(
                pb.GetUsageRequest(group_by=["key", "model"], **month)
            ),
        }
        await compare("A month's report, of 1,000,000 calls", repeats, {"SQLite": timed(reports, 3)})

        request, stubs = (
            pb.GetSessionRequest(session_id="T-1"),
            {"key": key, "main token": large.connect(large.token, "team1")},
        )
        calls = {
            name: timed({"call": lambda stub=stub: stub.GetSession(request)}, 200)
            for name, stub in stubs.items()
        }
        await compare("GetSession", 7 * repeats, calls, [("call ms", "key", "main token")])
