"""Whether a long log costs more memory or time than a short one."""

import tempfile
import time
from contextlib import AsyncExitStack
from functools import partial

import psutil

from tests.bench.figures import compare, megabytes
from tests.bench.ours import run_sandlot
from tests.support.server import Server

EVENTS_A_TURN = 50_000


async def fill(stack, cwd, events):
    sandlot = await stack.enter_async_context(run_sandlot())
    session = await sandlot.create(cwd, include_raw=True)  # so that no two deltas are merged
    for _ in range(events // EVENTS_A_TURN):
        await session.run(f"FLOOD {EVENTS_A_TURN}")
    assert (await session.call("GetSession")).last_sequence > events
    print(f"  after writing {events:,} events: {megabytes(sandlot.process):.0f} MB")
    return sandlot.server, session.id


async def restart_and_resume(server: Server, session_id):
    session = server.driver(session_id)
    cursor = session.get().last_sequence - 100
    began = time.monotonic()
    server.restart()
    assert next(session.watch(after_sequence=cursor)).sequence == cursor + 1
    return {"ms": (time.monotonic() - began) * 1e3, "MB": megabytes(psutil.Process(server.process.pid))}


async def history(repeats):
    async with AsyncExitStack() as stack:
        cwd = stack.enter_context(tempfile.TemporaryDirectory())
        contestants = {
            f"{events:,} events": partial(restart_and_resume, *await fill(stack, cwd, events))
            for events in (100_000, 1_000_000)
        }
        ratios = [(figure, *reversed(contestants)) for figure in ("ms", "MB")]
        await compare("Kill, restart and resume at the tail", repeats, contestants, ratios)
