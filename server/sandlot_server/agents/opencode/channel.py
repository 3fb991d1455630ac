"""Makes OpenCode's HTTP server look like a JSON-RPC peer.

A request's method is like "POST /session", and its params are the body. A failure's code is the HTTP
status. Server-sent events arrive as they are: `{"type", "properties"}`.
"""

import asyncio
import math
import re
import secrets
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress
from typing import Any

import aiohttp
import anyio
import msgspec
from aiohttp.client_proto import ResponseHandler
from anyio.abc import TaskGroup
from anyio.streams.buffered import BufferedByteReceiveStream

from sandlot_server.agents.contract import Channel, Garbage, Json, Spawner
from sandlot_server.agents.json_lines import READ_BYTES, LineReader, parse
from sandlot_server.errors import SandlotError
from sandlot_server.sandboxes.contract import Process, Sandbox

_LISTENING = re.compile(rb"listening on http://127\.0\.0\.1:(\d+)")
_DATA = b"\ndata: "
_GONE = (aiohttp.ClientError, OSError, SandlotError, anyio.BrokenResourceError, anyio.ClosedResourceError)


@asynccontextmanager
async def open_channel(spawner: Spawner, env: dict[str, str]) -> AsyncIterator[Channel]:
    password = secrets.token_urlsafe()
    process = await spawner.spawn(env | {"OPENCODE_SERVER_PASSWORD": password})
    channel = HttpChannel(spawner, password)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(channel.run, process)
        yield channel
        tasks.cancel_scope.cancel()


class EventReader:
    """Turns a stream of server-sent events, each a single `data:` line, into messages."""

    def __init__(self, max_line_bytes: int) -> None:
        self._lines = LineReader(max_line_bytes)
        self._held = b"\n"  # the end of the last chunk, if it may be the start of a prefix

    def feed(self, chunk: bytes) -> list[Json | Garbage]:
        data = self._held + chunk
        cut = data.rfind(b"\n", 1 - len(_DATA))
        # The line break is both passed on, to end its line now, and held.
        data, self._held = (data[: cut + 1], data[cut:]) if cut >= 0 else (data, b"")
        # A heartbeat would hide a stall.
        return [
            event
            for event in self._lines.feed(data.replace(_DATA, b"\n"))
            if isinstance(event, Garbage) or event.get("type") != "server.heartbeat"
        ]


class HttpChannel:
    def __init__(self, spawner: Spawner, password: str) -> None:
        self._spawner = spawner
        self._password = password
        self._submit, self._requests = anyio.create_memory_object_stream[Json](math.inf)
        self._deliver, self._arrived = anyio.create_memory_object_stream[Sequence[Json | Garbage]](1)

    async def send(self, message: Json) -> None:
        self._submit.send_nowait(message)

    async def receive(self) -> Sequence[Json | Garbage]:
        return await self._arrived.receive()

    async def run(self, process: Process) -> None:
        """Serves until the agent is gone, which ends the channel."""
        stdout = BufferedByteReceiveStream(process.stdout)
        with self._deliver, self._requests:
            port = await _listening_port(stdout, self._spawner.max_line_bytes)
            if port is None:
                return
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._converse, port, tasks)
                with suppress(*_GONE):
                    async for _ in stdout:  # a full pipe would stop the agent
                        pass
                tasks.cancel_scope.cancel()

    async def _converse(self, port: int, tasks: TaskGroup) -> None:
        async with aiohttp.ClientSession(
            f"http://127.0.0.1:{port}",
            connector=_DialConnector(self._spawner.sandbox, port, tasks),
            headers={
                "Authorization": aiohttp.BasicAuth("opencode", self._password).encode(),
                "Accept-Encoding": "identity",
            },
            timeout=aiohttp.ClientTimeout(),  # a prompt's call lasts as long as its turn
        ) as http:
            with suppress(*_GONE):
                # Events cannot be replayed, so nothing is asked before their stream is open.
                async with http.get("/event", raise_for_status=True) as response:
                    reader = EventReader(self._spawner.max_line_bytes)
                    await self._deliver.send(reader.feed(await response.content.readany()))
                    tasks.start_soon(self._dispatch, http, tasks)
                    async for chunk in response.content.iter_any():
                        if events := reader.feed(chunk):
                            await self._deliver.send(events)
            tasks.cancel_scope.cancel()

    async def _dispatch(self, http: aiohttp.ClientSession, tasks: TaskGroup) -> None:
        async for request in self._requests:
            tasks.start_soon(self._call, http, request, tasks)

    async def _call(self, http: aiohttp.ClientSession, request: Json, tasks: TaskGroup) -> None:
        verb, path = request["method"].split(" ", 1)
        body = (
            None
            if verb == "GET"
            else aiohttp.BytesPayload(msgspec.json.encode(request["params"]), content_type="application/json")
        )
        try:
            async with http.request(verb, path, data=body) as response:
                content = await response.read()
        except _GONE:
            tasks.cancel_scope.cancel()
            return
        reply: Json = {"id": request["id"]}
        if response.ok:
            result = parse(content)
            reply["result"] = {} if isinstance(result, Garbage) else result  # some answer `true`
        else:
            reply["error"] = {"code": response.status, "message": content.decode(errors="replace")}
        await self._deliver.send([reply])


async def _listening_port(stdout: BufferedByteReceiveStream, max_line_bytes: int) -> int | None:
    with suppress(anyio.IncompleteRead, anyio.DelimiterNotFound, *_GONE):
        while True:
            if found := _LISTENING.search(await stdout.receive_until(b"\n", max_line_bytes)):
                return int(found[1])
    return None


class _DialConnector(aiohttp.BaseConnector):
    """Connects through the sandbox, which may have a network of its own."""

    def __init__(self, sandbox: Sandbox, port: int, tasks: TaskGroup) -> None:
        # A kept connection could be closed by the server just as a request goes out.
        super().__init__(force_close=True, limit=0)
        self._sandbox = sandbox
        self._port = port
        self._tasks = tasks

    async def _create_connection(self, req: Any, traces: Any, timeout: Any) -> ResponseHandler:
        near, far = socket.socketpair()
        self._tasks.start_soon(self._carry, far)
        loop = asyncio.get_running_loop()
        _, protocol = await loop.create_connection(lambda: ResponseHandler(loop), sock=near)
        return protocol

    async def _carry(self, far: socket.socket) -> None:
        """Copies both ways between the socket and the sandbox, until either side ends."""

        async def outward() -> None:
            with suppress(*_GONE):
                async for chunk in inside:
                    writer.write(chunk)
                    await writer.drain()
            writer.close()  # once all is written, this ends the loop below

        reader, writer = await asyncio.open_connection(sock=far)
        with closing(writer), suppress(*_GONE):
            inside = await self._sandbox.dial(self._port)
            async with inside, anyio.create_task_group() as tasks:
                tasks.start_soon(outward)
                with suppress(*_GONE):
                    while chunk := await reader.read(READ_BYTES):
                        await inside.send(chunk)
                tasks.cancel_scope.cancel()
