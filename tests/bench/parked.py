"""What a turn costs while it waits for a person, and how soon it works again."""

import asyncio
import tempfile
import time
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path

import psutil

from tests.bench.figures import compare, megabytes
from tests.bench.first_answer import ours
from tests.bench.ours import run_sandlot
from tests.support.server import FAKE, scripted_model

TURNS, WARM_UP, SLOTS = 1000, 100, 8
LIMITS = "[limits]\npark_seconds = 0.01\n"


async def park(session, prompt):
    """Returns the request."""
    await session.prompt(prompt)
    async for batch in (call := session.call("WatchEvents")):
        if any(event.notice.kind == event.notice.PAUSED for event in batch.events):
            break
    call.cancel()
    return (await session.call("ListPermissionRequests")).permission_requests[0]


async def park_many(sandlot, cwd, count):
    async def some():
        for _ in range(count // 4):
            await park(await sandlot.create(cwd, FAKE), "PERMIT true")

    await asyncio.gather(*(some() for _ in range(4)))


async def restart(server):
    began = time.monotonic()
    server.restart()
    return {"ms": (time.monotonic() - began) * 1e3, "MB": megabytes(psutil.Process(server.process.pid))}


async def wake(sandlot, cwd):
    session, started = await sandlot.create(cwd, "claude", endpoint="model"), Path(cwd, "started")
    request = await park(session, "RUN touch started")
    await asyncio.sleep(0.5)  # by then it has left memory
    began = time.time()
    await session.call("ResolvePermissionRequest", id=request.id, decision="ALLOW_ONCE")
    async for _ in session.call("WatchEvents", turn_id=request.turn_id):
        pass
    seconds = started.stat().st_mtime - began
    started.unlink()
    await session.call("DeleteSession")
    return {"ms": seconds * 1e3}


async def parked(repeats):
    async with AsyncExitStack() as stack:
        url, cwd = stack.enter_context(scripted_model()), stack.enter_context(tempfile.TemporaryDirectory())
        config = f'{LIMITS}[endpoints.model]\napi = "anthropic-messages"\nbase_url = "{url}"\n'
        claude = await stack.enter_async_context(run_sandlot(config=config))
        contestants = {"woken": partial(wake, claude, cwd), "cold": partial(ours, claude, cwd, "landlock")}
        await contestants["cold"]()
        title = "From an answer to the tool's start, and a new session's first answer, on Claude Code"
        await compare(title, 5 * repeats, contestants, [("ms", "woken", "cold")])

        # With so few slots, a parked turn that kept one would have the next session refused.
        full = await stack.enter_async_context(run_sandlot(config=f"{LIMITS}max_live_agents = {SLOTS}\n"))
        await park_many(full, cwd, WARM_UP)
        before = megabytes(full.process)
        await park_many(full, cwd, TURNS)
        print(f"\n{TURNS:,} parked turns: {(megabytes(full.process) - before) * 1e3 / TURNS:.1f} kB each")
        contestants = {"parked": partial(restart, full.server), "none": partial(restart, claude.server)}
        await compare("Kill and restart", 3 * repeats, contestants, [("ms", "parked", "none")])
