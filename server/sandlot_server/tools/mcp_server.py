"""An MCP server on connections that come from `Sandbox.expose`. It is imported on first use.

One port takes two transports: streamable HTTP, and for an agent that can only start a command, the JSON lines
of stdio behind a line with the secret.
"""

import itertools
import json
import logging
import secrets
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import anyio
import mcp_types as types
import uvicorn
from anyio.abc import ByteStream
from anyio.streams.buffered import BufferedByteStream
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.models import InitializationOptions
from mcp.server.session import ServerSession
from mcp.server.stdio import stdio_server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from sandlot import v1 as pb
from sandlot_server.agents.contract import Json
from sandlot_server.concurrency import in_background
from sandlot_server.errors import first_cause
from sandlot_server.models.streams import HUNG_UP, serve_http
from sandlot_server.tools import schemas

MAX_MESSAGE_BYTES = 4 << 20
_MAX_CLIENTS = 64
_KEEP_ALIVE_SECONDS = 3600  # longer than any client's, or a call could meet a connection as it closes
_PROGRESS_SECONDS = 10  # most agents give up on a call that is silent for a minute
_STDIO = b"stdio "
_SECRET_VARIABLE = "SANDLOT_TOOLS_SECRET"
# Bash cannot close half of a socket, so a last line tells of the end of the input.
_BRIDGE = (
    'exec 3<>/dev/tcp/127.0.0.1/"$0" || exit; '
    f'{{ echo "stdio ${_SECRET_VARIABLE}"; cat; echo; echo end; }} <&0 >&3 & exec cat <&3'
)

for name in (
    "mcp",
    "sse_starlette",
    "uvicorn",
):  # an agent that hangs up, or sends nonsense, is no news for the log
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
            self._server,
            session_idle_timeout=None,
            max_sessions=_MAX_CLIENTS,
            max_request_body_size=MAX_MESSAGE_BYTES,
        )
        config = uvicorn.Config(
            self._answer,
            interface="asgi3",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        self._requests = ServerState()
        self._http = partial(H11Protocol, config, self._requests, {})

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            async with self._sessions.run():
                yield
        except ExceptionGroup as group:
            raise first_cause(group) from None
        finally:
            for task in self._requests.tasks:
                task.cancel()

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

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        if secrets.compare_digest(
            dict(scope["headers"]).get(b"authorization", b""), f"Bearer {self._secret}".encode()
        ):
            await self._sessions.handle_request(scope, receive, send)
        else:
            await PlainTextResponse("This takes only the secret that its agent was given.", 403)(
                scope, receive, send
            )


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
