"""The tools of a session's MCP servers. A command runs in the sandbox, and a URL is reached from here."""

import asyncio
import json
import re
import zlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
import httpx2
import mcp_types as types
from anyio.abc import TaskStatus
from mcp import ClientSession, MCPError
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from pydantic_ai import Tool

from sandlot import v1 as pb
from sandlot_server.agents.acp.fields import block_text
from sandlot_server.agents.builtin.loop.link import Link, Refused
from sandlot_server.agents.builtin.loop.tools import new_call, shortened
from sandlot_server.agents.builtin.protocol import McpServer
from sandlot_server.errors import first_cause

_START_SECONDS = 60
_MAX_NAME_LENGTH = 64  # what providers take


async def connect(link: Link, server: McpServer, *, task_status: TaskStatus[list[Tool[None]]]) -> None:
    """Gives the server's tools, or none with a notice, and then keeps it connected."""
    started = False
    try:
        with anyio.fail_after(_START_SECONDS) as limit:
            async with (
                _over_http(server) if server.url else _over_pipe(link, server) as (incoming, outgoing),
                ClientSession(incoming, outgoing) as session,
            ):
                await session.initialize()
                tools = [_tool(link, server, session, each) async for each in _listed(session)]
                started, limit.deadline = True, float("inf")
                task_status.started(tools)
                await anyio.sleep_forever()
    except Exception as error:
        cause = first_cause(error)
        why = f"no answer in {_START_SECONDS} s" if isinstance(cause, TimeoutError) else str(cause)
        what = "stopped" if started else "did not start"
        link.notice(pb.Notice.MCP_SERVER_FAILED, f"The MCP server {server.name} {what}: {why or repr(cause)}")
        if not started:
            task_status.started([])


async def _listed(session: ClientSession) -> AsyncIterator[types.Tool]:
    cursor = None
    while True:
        page = await session.list_tools(params=types.PaginatedRequestParams(cursor=cursor))
        for tool in page.tools:
            yield tool
        if not (cursor := page.next_cursor):
            return


def _tool(link: Link, server: McpServer, session: ClientSession, tool: types.Tool) -> Tool[None]:
    name = f"mcp__{server.name}__{tool.name}"

    async def call_tool(**arguments: Any) -> str:
        call = new_call(name, pb.ToolCall.MCP, name, arguments)
        async with link.tool_call(call):
            try:
                result = await session.call_tool(tool.name, arguments)
            except (MCPError, RuntimeError, ValueError) as error:
                raise Refused(f"The MCP server failed: {error}") from None
            call.output = text_of(result)
            if result.is_error:
                raise Refused(shortened(call.output))
        return shortened(call.output)

    return Tool.from_schema(call_tool, offered_name(name), tool.description, tool.input_schema)


def offered_name(name: str) -> str:
    """One that every provider takes. A name that has to change gets a digest, so that no two become one."""
    plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)[:_MAX_NAME_LENGTH]
    digest = f"_{zlib.crc32(name.encode()):08x}"
    return name if plain == name else plain[: _MAX_NAME_LENGTH - len(digest)] + digest


def text_of(result: types.CallToolResult) -> str:
    if not result.content and result.structured_content is not None:
        return json.dumps(result.structured_content, ensure_ascii=False)
    blocks = (block.model_dump(mode="json", exclude_none=True) for block in result.content)
    return "\n".join(
        f"[{block['type']} content]" if (text := block_text(block)) is None else text for block in blocks
    )


@asynccontextmanager
async def _over_http(server: McpServer) -> AsyncIterator[Any]:
    timeout = httpx2.Timeout(_START_SECONDS, read=None)
    async with (
        httpx2.AsyncClient(headers=server.headers, timeout=timeout) as client,
        streamable_http_client(server.url, http_client=client) as streams,
    ):
        yield streams


@asynccontextmanager
async def _over_pipe(link: Link, server: McpServer) -> AsyncIterator[Any]:
    arrived = link.pipes[server.name] = asyncio.Queue()
    to_session, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, from_session = anyio.create_memory_object_stream[SessionMessage]()

    async def run() -> None:
        raise Refused(await link.sandbox("pipe", name=server.name, argv=server.command, env=server.env))

    async def receive() -> None:
        while True:
            message = await arrived.get()
            try:
                await to_session.send(SessionMessage(types.jsonrpc_message_adapter.validate_python(message)))
            except ValueError as error:
                await to_session.send(error)

    async def send() -> None:
        async for each in from_session:
            message = each.message.model_dump(mode="json", by_alias=True, exclude_unset=True)
            await link.sandbox("feed", name=server.name, message=message)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run)
        await arrived.get()  # it has started
        tasks.start_soon(receive)
        tasks.start_soon(send)
        yield incoming, outgoing
        tasks.cancel_scope.cancel()
