"""The tools of a session's MCP servers. The core runs those, and deals with their failures."""

import json
import re
import zlib
from collections.abc import AsyncIterator
from typing import Any

import anyio
import httpx2
import mcp_types as types
from anyio.abc import TaskStatus
from mcp import ClientSession, MCPError
from mcp.client.streamable_http import streamable_http_client
from pydantic_ai import Tool

from sandlot import v1 as pb
from sandlot_server.agents.acp.fields import block_text
from sandlot_server.agents.builtin.loop.link import Link, Refused
from sandlot_server.agents.builtin.loop.tools import new_call, shortened
from sandlot_server.agents.builtin.protocol import McpServer

_MAX_NAME_LENGTH = 64  # what providers take


async def connect(link: Link, server: McpServer, *, task_status: TaskStatus[list[Tool[None]]]) -> None:
    """Gives the server's tools, and then keeps it connected."""
    async with (
        httpx2.AsyncClient(headers=server.headers, timeout=None, trust_env=False) as client,
        streamable_http_client(server.url, http_client=client, max_sse_event_size=None) as streams,
        ClientSession(*streams) as session,
    ):
        await session.initialize()
        task_status.started([_tool(link, server, session, each) async for each in _listed(session)])
        await anyio.sleep_forever()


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
