"""From starting a server to its first healthy answer, and its memory then."""

import asyncio
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.bench.figures import compare, megabytes
from tests.bench.peer import free_port, run_peer
from tests.support.server import bare_environment

EMPTY_SERVER = """
import asyncio, sys, grpc
from grpc_health.v1 import health, health_pb2_grpc

async def main():
    server = grpc.aio.server()
    health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
    server.add_insecure_port(sys.argv[-1])
    await server.start()
    await server.wait_for_termination()

asyncio.run(main())
"""


def until_healthy(arguments):
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        env = {**bare_environment(Path(folder)), "SANDLOT_DATA_DIR": f"{folder}/data"}
        began = time.monotonic()
        with psutil.Popen(
            [sys.executable, *arguments, f"127.0.0.1:{port}"], env=env, stderr=subprocess.DEVNULL
        ) as server:
            try:
                while server.poll() is None and not _accepts(port):
                    time.sleep(0.002)
                with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
                    health_pb2_grpc.HealthStub(channel).Check(
                        health_pb2.HealthCheckRequest(), wait_for_ready=True, timeout=30
                    )
                return {"ms": (time.monotonic() - began) * 1e3, "MB": megabytes(server)}
            finally:
                server.kill()


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def start_up(repeats):
    async def peer():
        async with run_peer() as server:
            seconds = asyncio.get_running_loop().time() - server.began
            return {"ms": seconds * 1e3, "MB": megabytes(server.process)}

    serve = ["-m", "sandlot_server", "serve", "--http", "off", "--listen"]
    contestants = {
        "sandbox-agent": peer,
        "empty grpcio": lambda: asyncio.to_thread(until_healthy, ["-c", EMPTY_SERVER]),
        "Sandlot": lambda: asyncio.to_thread(until_healthy, serve),
    }
    ratios = [(figure, "Sandlot", "empty grpcio") for figure in ("ms", "MB")]
    await compare("Start to healthy, and idle memory", 2 * repeats + 1, contestants, ratios)
