"""`sandlot chat` on a real pseudo-terminal: how soon a key shows, and how soon a long session does."""

import asyncio
import os
import select
import statistics
import tempfile
import time
from contextlib import closing
from functools import partial
from pathlib import Path

from tests.bench.figures import compare
from tests.bench.ours import run_sandlot
from tests.support.screens import Window
from tests.support.server import bare_environment

KEYS = "αβγδεζηθικλμνξοπρστυφχψω"  # which are nowhere else on the screen


def attach(sandlot, session, folder):
    server = {"SANDLOT_ADDRESS": sandlot.server.address, "SANDLOT_TOKEN": sandlot.server.token}
    return closing(Window(["attach", session.id], bare_environment(Path(folder)) | server, columns=120))


def read_until(window, *marks, seconds=60):
    """With no emulator, which would be slower than what is measured. Returns what was read."""
    seen, deadline = b"", time.monotonic() + seconds
    while not any(mark.encode() in seen[-70_000:] for mark in marks):
        if not select.select([window.keyboard], [], [], max(deadline - time.monotonic(), 0))[0]:
            break
        seen += os.read(window.keyboard, 1 << 16)
        if time.monotonic() > deadline:
            break
    return seen


def echoes(window):
    read_until(window, "context")
    window.enter("FLOOD 100000")
    seen, waits = read_until(window, "xxx"), []
    while b"Completed" not in seen:
        began = time.monotonic()
        window.type("\x7f" + (key := KEYS[len(waits) % len(KEYS)]))
        seen = read_until(window, key)
        waits.append((time.monotonic() - began) * 1e3)
        seen += read_until(window, "Completed", seconds=0.05)
    return {"p50 ms": statistics.median(waits), "slowest ms": max(waits), "keys": len(waits)}


async def chat(repeats):
    async def typing():
        with (
            tempfile.TemporaryDirectory() as folder,
            attach(sandlot, await sandlot.session(cwd), folder) as window,
        ):
            return await asyncio.to_thread(echoes, window)

    async def joining(session):
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as folder, attach(sandlot, session, folder) as window:
            assert b"the end" in read_until(window, "the end")
            return {"ms": (time.monotonic() - began) * 1e3}

    with tempfile.TemporaryDirectory() as cwd:
        async with run_sandlot() as sandlot:
            await compare("A key's echo while 100,000 chunks stream", repeats, {"chat": typing})
            short, long = [await sandlot.create(cwd, include_raw=True) for _ in range(2)]
            await long.run("FLOOD 100000")
            assert (await long.call("GetSession")).last_sequence > 100_000
            for session in (short, long):
                await session.run("SAY the end")
            contestants = {"one turn": partial(joining, short), "100,000 events": partial(joining, long)}
            await compare("sandlot attach, to its history on the screen", repeats, contestants)
