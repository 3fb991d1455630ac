"""Stands between an agent and the session's MCP servers. It is imported on first use.

Agents differ in how long they wait for a server, what they do when it dies, which schemas they take, and what
they expand in its settings. So none of them starts a server or sees its settings: each gets a stand-in.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import anyio
import mcp_types as types
from mcp import MCPError
from pydantic import BaseModel

from sandlot import v1 as pb
from sandlot_server.agents.contract import Json
from sandlot_server.errors import first_cause
from sandlot_server.tools import schemas
from sandlot_server.tools.mcp_server import McpServer, text_result
from sandlot_server.tools.transports import Surroundings, Unreachable
from sandlot_server.tools.upstream import Upstream

_CLOSE_SECONDS = 2
# What is passed on besides tools: each method's capability, parameters and result.
_METHODS: dict[str, tuple[str, type[BaseModel], type[BaseModel]]] = {
    "resources/list": ("resources", types.PaginatedRequestParams, types.ListResourcesResult),
    "resources/templates/list": (
        "resources",
        types.PaginatedRequestParams,
        types.ListResourceTemplatesResult,
    ),
    "resources/read": ("resources", types.ReadResourceRequestParams, types.ReadResourceResult),
    "prompts/list": ("prompts", types.PaginatedRequestParams, types.ListPromptsResult),
    "prompts/get": ("prompts", types.GetPromptRequestParams, types.GetPromptResult),
}


class Gateway:
    def __init__(self, api: str, tools_elsewhere: int, report: Callable[[str], None]) -> None:
        self._api = api
        self._tools_elsewhere = tools_elsewhere
        self._report = report
        self._stand_ins: dict[str, McpServer] = {}

    @asynccontextmanager
    async def connected(
        self, servers: Sequence[pb.McpServer], place: Surroundings, start_seconds: float
    ) -> AsyncIterator[list[McpServer]]:
        """A stand-in for each server that starts. The others are reported."""
        started = set()

        async def start(upstream: Upstream) -> None:
            with suppress(Unreachable):
                await upstream.connect()
                started.add(upstream)

        try:
            async with anyio.create_task_group() as tasks:
                upstreams = [Upstream(each, place, tasks, start_seconds, self._report) for each in servers]
                async with anyio.create_task_group() as starting:
                    for upstream in upstreams:
                        starting.start_soon(start, upstream)
                yield [await self._stand_in(each) for each in upstreams if each in started]
                with anyio.move_on_after(_CLOSE_SECONDS):
                    for upstream in upstreams:
                        await upstream.aclose()
                tasks.cancel_scope.cancel()
        except ExceptionGroup as group:
            raise first_cause(group) from None

    async def _stand_in(self, upstream: Upstream) -> McpServer:
        stand_in = McpServer(upstream.name, partial(_call_tool, upstream), upstream.instructions)
        for method, (capability, params, result) in _METHODS.items():
            if getattr(upstream.capabilities, capability) is not None:
                stand_in.add_method(method, params, partial(_pass_on, upstream, method, result))
        self._stand_ins[upstream.name] = stand_in
        upstream.on_new_tools = partial(self._offer_tools, upstream)
        await self._offer_tools(upstream)
        return stand_in

    async def _offer_tools(self, upstream: Upstream) -> None:
        """Leaves out those for which the provider would refuse every call of the model."""
        tools = []
        for tool in await anyio.to_thread.run_sync(lambda: [_adapted(each) for each in upstream.tools]):
            if why := schemas.refusal(self._api, tool.input_schema):
                self._report(f"The MCP server {upstream.name}'s tool {tool.name} is left out: it {why}.")
            else:
                tools.append(tool)
        if (room := schemas.room_for_tools(self._api)) is not None:
            others = sum(len(each.tools) for name, each in self._stand_ins.items() if name != upstream.name)
            if len(tools) > (fit := max(0, room - self._tools_elsewhere - others)):
                self._report(
                    f"Only {fit} of the MCP server {upstream.name}'s {len(tools)} tools are offered: "
                    f"the {self._api} API has room for {room} beside the agent's own. Use fewer servers."
                )
                del tools[fit:]
        await self._stand_ins[upstream.name].offer(tools)


def _adapted(tool: types.Tool) -> types.Tool:
    description, schema = schemas.adapt(tool.description or "", tool.input_schema)
    # No model sees an output schema, and an agent that cannot read one drops the tool.
    return tool.model_copy(update={"description": description, "input_schema": schema, "output_schema": None})


async def _call_tool(upstream: Upstream, name: str, arguments: Json) -> types.CallToolResult:
    try:
        return await upstream.request(
            "tools/call", {"name": name, "arguments": arguments}, types.CallToolResult
        )
    except (Unreachable, MCPError, ValueError) as error:
        return text_result(f"The MCP server {upstream.name} failed: {error}", is_error=True)


async def _pass_on(
    upstream: Upstream, method: str, result: type[BaseModel], _: Any, params: BaseModel
) -> Any:
    given = params.model_dump(mode="json", by_alias=True, exclude_none=True, exclude={"meta"})
    try:
        return await upstream.request(method, given, result)
    except Unreachable as error:
        raise MCPError(types.INTERNAL_ERROR, f"The MCP server {upstream.name} failed: {error}") from None
