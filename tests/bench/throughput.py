"""Streams of chunks from the scripted ACP agent, counted as they are verified at the client."""

import asyncio
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

from tests.bench.figures import compare, megabytes
from tests.bench.ours import run_sandlot
from tests.bench.peer import run_peer
from tests.bench.streams import chunks


async def stream(run_server, command, sessions=1, watchers=1):
    with tempfile.TemporaryDirectory() as cwd:
        Path(cwd, "README").write_text("so that each turn's checkpoints have something to look at\n")
        async with run_server() as server:
            opened = await asyncio.gather(*(server.session(cwd) for _ in range(sessions)))
            readers = await asyncio.gather(*(each.watch() for each in opened for _ in range(watchers)))
            began = time.monotonic_ns()
            await asyncio.gather(*(session.prompt(command) for session in opened))
            await asyncio.gather(*(reader.finish() for reader in readers))
            helpers = [child for child in server.process.children(True) if "acp_agent" not in _script(child)]
            memory = {"MB": megabytes(server.process)}
            memory |= {"MB with its helpers": megabytes(server.process, *helpers)} if helpers else {}

    received = [list(chunks(reader)) for reader in readers]
    delivered = sum(len({index for index, _, _ in each}) for each in received)
    expected = int(command.split()[1]) * len(readers)
    figures = {"lost %": 100 * (expected - delivered) / expected}
    if latencies := [(arrived - sent) / 1e6 for each in received for _, sent, arrived in each if sent]:
        cuts = statistics.quantiles(latencies, n=100)
        return {"p50 ms": cuts[49], "p99 ms": cuts[98], **figures}
    seconds = (max(each[-1][2] for each in received if each) - began) / 1e9
    return {"chunks/s": delivered / seconds, **figures, **memory}


def _script(process):
    """What a Python process runs."""
    return next((word for word in process.cmdline()[1:] if not word.startswith("-")), "")


def contestants(command, **shape):
    servers = {"sandbox-agent": run_peer, "gRPC": run_sandlot, "Envoy": partial(run_sandlot, "http")}
    servers |= {f"{name} before": partial(servers[name], released=True) for name in ("gRPC", "Envoy")}
    return {name: partial(stream, run_server, command, **shape) for name, run_server in servers.items()}


RATES = [("chunks/s", "gRPC", "sandbox-agent"), ("chunks/s", "Envoy", "sandbox-agent")]
RATES += [("chunks/s", name, f"{name} before") for name in ("gRPC", "Envoy")]


async def burst(repeats):
    await compare("100,000 chunks, 1 watcher", repeats, contestants("FLOOD 100000"), RATES)


async def fan_out(repeats):
    await compare("10,000 chunks, 50 watchers", repeats, contestants("FLOOD 10000", watchers=50), RATES)


async def many_sessions(repeats):
    await compare("50 sessions, 2,000 chunks each", repeats, contestants("FLOOD 2000", sessions=50), RATES)


async def latency(repeats):
    await compare("1,000 chunks/s, agent to client", repeats, contestants("PACE 2000 1000"))
