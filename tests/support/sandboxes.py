"""Helpers for tests of sandboxes that need no server."""

import contextlib
import random
from pathlib import Path
from typing import NamedTuple

import anyio
import msgspec
import psutil
import pytest

from sandlot_server.config.schema import SandboxesConfig
from sandlot_server.sandboxes.contract import Command
from sandlot_server.sandboxes.landlock import kernel
from sandlot_server.workspaces.manager import Workspaces

ENVIRON = {"PATH": "/usr/bin:/bin", "DOCKER_HOST": "unix:///nonexistent/docker.sock"}
# On a kernel without it, such tests move to `make test-system`, where they name what is missing.
NEEDS_LANDLOCK = pytest.mark.landlock if kernel.abi() else pytest.mark.system


class FileRecords:
    """Records that a second process can read, with no database."""

    def __init__(self, folder):
        self._folder = Path(folder)
        self._folder.mkdir(parents=True, exist_ok=True)

    async def put_record(self, kind, key, value):
        (self._folder / kind).mkdir(exist_ok=True)
        (self._folder / kind / key).write_bytes(value)

    async def get_record(self, kind, key):
        return file.read_bytes() if (file := self._folder / kind / key).exists() else None

    async def list_records(self, kind, after="", limit=1000):
        return [(p.name, p.read_bytes()) for p in sorted(self._folder.glob(f"{kind}/*")) if p.name > after][
            :limit
        ]

    async def delete_record(self, kind, key):
        (self._folder / kind / key).unlink(missing_ok=True)


def workspaces_in(data_dir, environ=(), **config):
    records = FileRecords(data_dir / "records")
    config = msgspec.convert(
        {"default": "host"} | config, SandboxesConfig, dec_hook=lambda kind, value: kind(value)
    )
    return Workspaces(config, data_dir, records, ENVIRON | dict(environ))


class Result(NamedTuple):
    code: int
    stdout: str
    stderr: str


def shell(line, env=None, **fields):
    return Command(["sh", "-c", line], env or {}, **fields)


async def drain(stream):
    return b"".join([chunk async for chunk in stream])


async def read_until(stream, marker):
    seen = b""
    with anyio.fail_after(120):
        while marker not in seen:
            seen += await stream.receive()
    return seen


async def run(sandbox, line, env=None, **fields):
    """For commands with little output."""
    async with contextlib.aclosing(await sandbox.spawn(shell(line, env, **fields))) as process:
        await process.stdin.aclose()
        code = await process.wait()
        await process.kill()
        return Result(code, (await drain(process.stdout)).decode(), (await drain(process.stderr)).decode())


async def until(condition):
    with anyio.fail_after(120):
        while not condition():
            await anyio.sleep(0.01)


class Sleepers:
    """Processes that try each way of outliving their parent, known by a duration that nobody else uses."""

    COUNT = 4

    def __init__(self):
        self._seconds = f"600.{random.SystemRandom().randrange(10**12)}"
        sleep = f"sleep {self._seconds}"
        self.line = (
            f"{sleep} & setsid {sleep} & (setsid env -i {sleep} &); (trap '' TERM HUP; exec {sleep}) & wait"
        )

    def alive(self):
        found = psutil.process_iter(["cmdline"])
        return [process for process in found if process.info["cmdline"] == ["sleep", self._seconds]]

    async def started(self):
        await until(lambda: len(self.alive()) == self.COUNT)


class Seen(NamedTuple):
    method: str
    target: str
    headers: dict
    body: bytes


class WebServer(NamedTuple):
    url: str
    requests: list[Seen]


@contextlib.asynccontextmanager
async def web_server(answer=None):
    """Stands in for a model or a web site, on loopback, and notes what it is sent."""
    from aiohttp import web

    requests = []

    async def handle(request):
        headers = {name.lower(): value for name, value in request.headers.items()}
        requests.append(Seen(request.method, request.raw_path, headers, await request.content.read()))
        return await answer(request) if answer else web.Response(text="hello")

    runner = web.ServerRunner(web.Server(handle, handler_cancellation=True), shutdown_timeout=0.01)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield WebServer(f"http://127.0.0.1:{runner.addresses[0][1]}", requests)
    finally:
        await runner.cleanup()
