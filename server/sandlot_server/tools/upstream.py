"""Sandlot's connection to one of a session's MCP servers. It bounds the start, and mends a break."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Any, TypeVar

import anyio
import mcp_types as types
from anyio.abc import TaskGroup, TaskStatus
from mcp import ClientSession, MCPError
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from pydantic import BaseModel

from sandlot import v1 as pb
from sandlot_server.agents.contract import Json
from sandlot_server.errors import first_cause
from sandlot_server.tools.transports import Surroundings, Unreachable, over_http, over_stdio

Result = TypeVar("Result", bound=BaseModel)

_MAX_CAUSE_LENGTH = 700
_GOODBYE_SECONDS = 1


class _Connection:
    def __init__(self, session: ClientSession) -> None:
        self.session = session
        self.unwanted = anyio.Event()
        self.ended = anyio.Event()
        self.cause = "it was closed"


class Upstream:
    def __init__(
        self,
        server: pb.McpServer,
        place: Surroundings,
        tasks: TaskGroup,
        start_seconds: float,
        report: Callable[[str], None],
    ) -> None:
        self.name = server.name
        self.tools: list[types.Tool] = []
        self.capabilities = types.ServerCapabilities()
        self.instructions: str | None = None
        self.on_new_tools: Callable[[], Awaitable[None]] = anyio.lowlevel.checkpoint
        self._server = server
        self._place = place
        self._tasks = tasks
        self._start_seconds = start_seconds
        self._report = report
        self._connection: _Connection | None = None
        self._connecting = anyio.Lock()

    async def connect(self) -> _Connection:
        """Raises Unreachable, having reported the cause."""
        async with self._connecting:
            is_up = self._connection and not self._connection.unwanted.is_set()
            if not is_up and (cause := await self._tasks.start(self._run)):
                raise Unreachable(cause)
            assert self._connection
            return self._connection

    async def request(self, method: str, params: Json, result: type[Result]) -> Result:
        """Raises the server's own MCPError, or Unreachable."""
        request = types.Request[Json, str](method=method, params=params)
        for _ in range(2):
            connection = await self.connect()
            try:
                return await connection.session.send_request(request, result)
            except SessionNotFoundError:  # so it has not run the request, which can be sent again
                connection.unwanted.set()
            except ConnectionClosedError:
                connection.unwanted.set()
                await connection.ended.wait()
                raise Unreachable(connection.cause) from None
        raise Unreachable("it forgets each session at once")

    async def aclose(self) -> None:
        if connection := self._connection:
            connection.unwanted.set()
            await connection.ended.wait()

    async def _run(self, *, task_status: TaskStatus[str]) -> None:
        connection = None
        connect = over_http if self._server.url else over_stdio
        try:
            with anyio.move_on_after(self._start_seconds) as limit:
                async with (
                    connect(self._server, self._place) as (incoming, outgoing),
                    ClientSession(
                        incoming, outgoing, list_roots_callback=self._roots, message_handler=self._told
                    ) as session,
                ):
                    await self._introduce(session)
                    limit.deadline = float("inf")
                    connection = self._connection = _Connection(session)
                    task_status.started("")
                    await connection.unwanted.wait()
                    limit.deadline = anyio.current_time() + _GOODBYE_SECONDS
            cause = "" if connection else f"no answer in {self._start_seconds:g} s (limits.mcp_start_seconds)"
        except Exception as error:
            first = first_cause(error)
            cause = self._place.mask(str(first) or type(first).__name__)[:_MAX_CAUSE_LENGTH].rstrip(".")
        if connection is None:
            self._report(f"The MCP server {self.name} did not start: {cause}.")
            task_status.started(cause)
            return
        if cause:
            connection.cause = cause
            self._report(f"The MCP server {self.name} stopped: {cause}. Its next call starts it again.")
        connection.unwanted.set()
        connection.ended.set()

    async def _introduce(self, session: ClientSession) -> None:
        try:
            await session.initialize()
        except MCPError as refusal:
            if isinstance(refusal, ConnectionClosedError):
                raise
            try:
                await session.discover()  # the newest revision of MCP has no handshake
            except (MCPError, RuntimeError):
                raise refusal from None
        self.capabilities = session.server_capabilities or self.capabilities
        self.instructions = session.instructions
        await self._list_tools(session)

    async def _list_tools(self, session: ClientSession) -> None:
        tools, cursor = list[types.Tool](), None
        while self.capabilities.tools is not None:
            page = await session.list_tools(params=types.PaginatedRequestParams(cursor=cursor))
            tools += page.tools
            if not (cursor := page.next_cursor):
                break
        if tools != self.tools:
            self.tools = tools
            await self.on_new_tools()

    async def _told(self, message: object) -> None:
        async def list_again(session: ClientSession) -> None:
            with suppress(MCPError, ValueError), anyio.move_on_after(self._start_seconds):
                await self._list_tools(session)

        if isinstance(message, types.ToolListChangedNotification) and self._connection:
            self._tasks.start_soon(list_again, self._connection.session)

    async def _roots(self, context: Any) -> types.ListRootsResult:
        uri = PurePosixPath(self._place.sandbox.workspace).as_uri()
        return types.ListRootsResult.model_validate({"roots": [{"uri": uri}]})
