"""An MCP server on connections that come from `Sandbox.expose`. It is imported on first use.

One port takes two transports: streamable HTTP, and for an agent that can only start a command, the JSON lines
of stdio behind a line with the secret.
"""

import itertools
import json
import logging
import secrets
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, MutableMapping
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
import mcp_types as types
import structlog
from aiohttp import web
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteStream
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.models import InitializationOptions
from mcp.server.session import ServerSession
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager

from sandlot import v1 as pb
from sandlot_server.agents.contract import Json
from sandlot_server.concurrency import in_background
from sandlot_server.errors import first_cause
from sandlot_server.models.streams import HUNG_UP, serve_http
from sandlot_server.tools import schemas

MAX_MESSAGE_BYTES = 4 << 20
_MAX_CLIENTS = 64
_PROGRESS_SECONDS = 10  # most agents give up on a call that is silent for a minute
_STDIO = b"stdio "
_SECRET_VARIABLE = "SANDLOT_TOOLS_SECRET"
# Bash cannot close half of a socket, so a last line tells of the end of the input.
_BRIDGE = (
    'exec 3<>/dev/tcp/127.0.0.1/"$0" || exit; '
    f'{{ echo "stdio ${_SECRET_VARIABLE}"; cat; echo; echo end; }} <&0 >&3 & exec cat <&3'
)

logger = structlog.get_logger()
for name in ("mcp", "sse_starlette"):  # an agent that hangs up, or sends nonsense, is no news for the log
    logging.getLogger(name).addHandler(logging.NullHandler())


def described(tool: pb.Tool) -> types.Tool:
    description, schema = schemas.adapt(tool.description, json.loads(tool.input_schema_json))
    return types.Tool(name=tool.name, description=description, input_schema=schema)


def text_result(text: str, is_error: bool = False) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=is_error)


class _Server(Server):
    def create_initialization_options(self, *_: Any, **__: Any) -> InitializationOptions:
        return super().create_initialization_options(NotificationOptions(tools_changed=True))


class McpServer:
    def __init__(
        self,
        name: str,
        call: Callable[[str, Json], Awaitable[types.CallToolResult]],
        instructions: str | None = None,
    ) -> None:
        self.name = name
        self.tools: list[types.Tool] = []
        self._call = call
        self._secret = secrets.token_hex(24)  # keeps out whatever else can reach the port
        self._listers: deque[ServerSession] = deque(maxlen=_MAX_CLIENTS)
        self._server = _Server(
            name, instructions=instructions, on_list_tools=self._list_tools, on_call_tool=self._call_tool
        )
        self.add_method = self._server.add_request_handler
        self._sessions = StreamableHTTPSessionManager(
            self._server, session_idle_timeout=None, max_sessions=_MAX_CLIENTS
        )
        self._http = web.Server(self._answer, handler_cancellation=True, access_log=None)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            async with self._sessions.run(), anyio.create_task_group() as self._tasks:
                yield
                self._tasks.cancel_scope.cancel()
        except ExceptionGroup as group:
            raise first_cause(group) from None
        finally:
            with anyio.CancelScope(shield=True):
                await self._http.shutdown(0.01)

    async def offer(self, tools: list[types.Tool]) -> None:
        """Replaces its tools, and tells the clients that have listed them."""
        listers, self.tools = list(self._listers), tools
        self._listers.clear()
        for session in listers:
            with suppress(*HUNG_UP), anyio.move_on_after(1):
                await session.send_tool_list_changed()

    def seen_at(self, port: int) -> pb.McpServer:
        return pb.McpServer(
            name=self.name,
            url=f"http://127.0.0.1:{port}/mcp",
            headers={"Authorization": f"Bearer {self._secret}"},
            command=["/usr/bin/env", "bash", "-c", _BRIDGE, str(port)],
            env={_SECRET_VARIABLE: self._secret},
        )

    async def serve(self, connection: ByteStream) -> None:
        stream = BufferedByteStream(connection)
        with suppress(anyio.IncompleteRead, anyio.DelimiterNotFound):
            start = await stream.receive_exactly(len(_STDIO))
            if start != _STDIO:
                stream.feed_data(start + await stream.receive_exactly(len(stream.buffer)))  # puts it back
                await serve_http(self._http, stream)
            elif secrets.compare_digest(await stream.receive_until(b"\n", 100), self._secret.encode()):
                lines: Any = _Lines(stream)
                async with stdio_server(lines, lines) as (incoming, outgoing):
                    await self._server.run(incoming, outgoing, self._server.create_initialization_options())

    async def _list_tools(self, context: ServerRequestContext[Any], _: object) -> types.ListToolsResult:
        self._listers.append(context.session)
        return types.ListToolsResult(tools=self.tools)

    async def _call_tool(
        self, context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        async def show_progress() -> None:
            for step in itertools.count(1):
                await anyio.sleep(_PROGRESS_SECONDS)
                with suppress(*HUNG_UP):
                    await context.session.report_progress(step)

        async with in_background(show_progress):
            return await self._call(params.name, params.arguments or {})

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        given = request.headers.get("authorization", "").encode(errors="replace")
        if not secrets.compare_digest(given, f"Bearer {self._secret}".encode()):
            return web.Response(status=403, text="This takes only the secret that its agent was given.")
        body = bytearray()
        async for piece in request.content.iter_any():
            body += piece
            if len(body) > MAX_MESSAGE_BYTES:
                return web.Response(status=413, text=f"A message may have {MAX_MESSAGE_BYTES} bytes.")
        exchange = _Exchange(request, bytes(body))
        # In a task of its own: a client may hang up once it has its answer, which cancels this one, and the
        # package would then forget that client.
        self._tasks.start_soon(exchange.run, self._sessions)
        try:
            await exchange.over.wait()
        finally:
            exchange.over.set()
        return exchange.response


class _Exchange:
    """One request of aiohttp's, as an ASGI application takes it."""

    def __init__(self, request: web.BaseRequest, body: bytes) -> None:
        self.response = web.StreamResponse(status=500)
        self.over = anyio.Event()
        self._request = request
        self._unread = [{"type": "http.request", "body": body}]

    async def run(self, application: StreamableHTTPSessionManager) -> None:
        headers = [(name.lower(), value) for name, value in self._request.raw_headers]
        scope = {"type": "http", "method": self._request.method, "path": "/mcp", "query_string": b""}
        try:
            await application.handle_request({**scope, "headers": headers}, self._receive, self._send)
        except Exception as error:  # one bad request must not end the agent's run
            logger.warning("an MCP request failed", error=repr(first_cause(error)))
        finally:
            self.over.set()

    async def _receive(self) -> Json:
        if self._unread:
            return self._unread.pop()
        await self.over.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: MutableMapping[str, Any]) -> None:
        if self.over.is_set():
            return
        try:
            if message["type"] == "http.response.start":
                self.response.set_status(message["status"])
                self.response.headers.extend((k.decode(), v.decode()) for k, v in message["headers"])
                await self.response.prepare(self._request)
            else:
                await self.response.write(message.get("body", b""))
        except ConnectionError:
            self.over.set()


class _Lines:
    """A connection, as the text file that the package's stdio transport takes."""

    def __init__(self, stream: BufferedByteStream) -> None:
        self._stream = stream

    async def __aiter__(self) -> AsyncIterator[str]:
        with suppress(anyio.IncompleteRead, anyio.DelimiterNotFound, *HUNG_UP):
            while (line := await self._stream.receive_until(b"\n", MAX_MESSAGE_BYTES)) != b"end":
                if line:
                    yield line.decode(errors="replace")

    async def write(self, text: str) -> None:
        with suppress(*HUNG_UP):
            await self._stream.send(text.encode())

    async def flush(self) -> None:
        """Nothing is held back."""
