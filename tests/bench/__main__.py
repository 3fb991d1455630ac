"""`make bench`: Sandlot against sandbox-agent, in one run. docs/performance.md has the method."""

import argparse
import asyncio
import os
import resource

from tests.bench import before, peer, throughput
from tests.bench.chat import chat
from tests.bench.checkpoint import checkpoint
from tests.bench.environment import environment
from tests.bench.first_answer import command_line, first_answer, warm
from tests.bench.fork import fork
from tests.bench.heavy import heavy
from tests.bench.history import history
from tests.bench.parked import parked
from tests.bench.postgres import postgres, replicas
from tests.bench.projects import projects
from tests.bench.relay import relay
from tests.bench.start_up import start_up

ROWS = {
    row.__name__: row
    for row in (
        *(throughput.burst, throughput.fan_out, throughput.many_sessions, throughput.latency),
        *(
            first_answer,
            warm,
            command_line,
            relay,
            start_up,
            history,
            parked,
            checkpoint,
            fork,
            environment,
            projects,
            postgres,
            replicas,
            chat,
            heavy,
        ),
    )
}


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", choices=[[], *ROWS], help="all if none is named")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8192), most))  # for 1,000 connections
    peer.install()
    before.install()
    print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}. Medians, with the range of the runs.")
    for name in options.rows or ROWS:
        await ROWS[name](options.repeats)


asyncio.run(main())
