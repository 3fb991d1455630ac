"""What the stand-ins share: sandboxes with states, timers and commands, on a thread of their own."""

import asyncio
import contextlib
import secrets
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import PIPE

import psutil
from aiohttp import web
from anyio.from_thread import start_blocking_portal

from sandlot_server.sandboxes.local.paths import remove_folder
from tests.support.processes import has_ended

KEY = "key-of-the-stand-in"


class Command:
    def __init__(self, process):
        self.process = process
        self.id = process.pid
        self._tree = None
        with contextlib.suppress(psutil.NoSuchProcess):
            self._tree = psutil.Process(process.pid)
        self._pieces = asyncio.Queue(8)
        self._readers = [asyncio.create_task(self._read(name)) for name in ("stdout", "stderr")]
        self._open = 2

    async def _read(self, name):
        while data := await getattr(self.process, name).read(1 << 18):
            await self._pieces.put((name, data))
        await self._pieces.put((name, b""))

    async def output(self):
        """The stream's name and its bytes. Raises ConnectionError after `cut`."""
        while self._open:
            name, data = await self._pieces.get()
            if name == "cut":
                raise ConnectionError("cut by the test")
            if data:
                yield name, data
            else:
                self._open -= 1
        await self.process.wait()

    async def cut(self):
        await self._pieces.put(("cut", b""))

    async def write(self, data):
        with contextlib.suppress(ConnectionError):
            self.process.stdin.write(data)
            await self.process.stdin.drain()

    def kill(self):
        with contextlib.suppress(psutil.Error, AttributeError):
            self._tree.kill()

    async def power_off(self):
        doomed = []
        with contextlib.suppress(psutil.Error, AttributeError):
            doomed = [self._tree, *self._tree.children(recursive=True)]
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                process.kill()
        while not all(map(has_ended, doomed)):
            await asyncio.sleep(0.005)
        self.process.stdin.close()


@dataclass
class Box:
    id: str
    labels: dict
    offline: bool
    image: str | None = None
    cpus: float | None = None
    memory_mib: int | None = None
    keeps_files: bool = True  # when its time runs out
    lifetime: float = 0
    running: bool = True
    expired: bool = False
    started: float = field(default_factory=time.time)
    deadline: float = float("inf")
    commands: dict = field(default_factory=dict)


class Cloud:
    """A subclass has `routes`, `environ` and `has_key`."""

    def __init__(self):
        self.boxes = {}
        self.folder = Path(tempfile.mkdtemp(prefix="stand-in-")).resolve()
        self.config = {"remote_folder": str(self.folder / "disk")}
        self.path = f"{self.folder}/bin:/usr/bin:/bin"
        (self.folder / "bin").mkdir()
        (self.folder / "bin/python3").symlink_to(Path(sys.executable).resolve())
        (self.folder / "disk").mkdir()

    @contextlib.contextmanager
    def serving(self):
        with start_blocking_portal() as self.portal, self.portal.wrap_async_context_manager(self._life()):
            yield self

    @contextlib.asynccontextmanager
    async def _life(self):
        timers = asyncio.create_task(self._watch_deadlines())
        try:
            async with self.listening():
                try:
                    yield
                finally:
                    await self._clear()
        finally:
            timers.cancel()
            shutil.rmtree(self.folder, ignore_errors=True)

    @contextlib.asynccontextmanager
    async def listening(self):
        @web.middleware
        async def guard(request, handler):
            if not self.has_key(request):
                return self.error(401, f"invalid key {request.headers.get('authorization', '')}")
            try:
                return await handler(request)
            except KeyError as missing:
                return self.error(404, f"{missing} not found")
            except ConnectionError:
                if request.transport:
                    request.transport.abort()
                return web.Response()

        app = web.Application(middlewares=[guard], client_max_size=4 << 20)
        app.add_routes(self.routes())
        runner = web.AppRunner(app, shutdown_timeout=0.1, access_log=None)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
            yield
        finally:
            await runner.cleanup()

    def add(self, name=None, **fields):
        box = Box(name or f"box{secrets.token_hex(6)}", **fields)
        self.boxes[box.id] = box
        self.start(box)
        return box

    def labelled(self, wanted):
        return [box for box in self.boxes.values() if wanted.items() <= box.labels.items()]

    def start(self, box):
        box.running, box.started = True, time.time()
        box.deadline = time.time() + (box.lifetime or float("inf"))

    async def stop(self, box):
        for command in list(box.commands.values()):
            await command.power_off()
        box.running = False

    async def destroy(self, box):
        await self.stop(box)
        self.boxes.pop(box.id, None)
        if sandbox_id := box.labels.get("sandlot-sandbox"):
            remove_folder(self.folder / "disk/sandboxes" / sandbox_id)  # read-only parts too

    async def run(self, box, argv):
        assert box.running, "a command was sent to a sandbox that is not running"
        env = {"PATH": self.path, "HOME": str(self.folder)}
        process = await asyncio.create_subprocess_exec(
            *argv, env=env, cwd=self.folder, stdin=PIPE, stdout=PIPE, stderr=PIPE, limit=1 << 18
        )
        box.commands[process.pid] = Command(process)
        return box.commands[process.pid]

    async def _watch_deadlines(self):
        while True:
            await asyncio.sleep(0.1)
            for box in list(self.boxes.values()):
                if box.running and time.time() > box.deadline:
                    box.expired = True
                    await (self.stop(box) if box.keeps_files else self.destroy(box))

    async def _clear(self):
        for box in list(self.boxes.values()):
            await self.destroy(box)

    def clear(self):
        """Loses every sandbox."""
        self.portal.call(self._clear)

    def cut_streams(self):
        for box in self.boxes.values():
            for command in box.commands.values():
                if command.process.returncode is None:
                    self.portal.call(command.cut)


async def streaming(request, content_type):
    response = web.StreamResponse(headers={"content-type": content_type})
    await response.prepare(request)
    return response
