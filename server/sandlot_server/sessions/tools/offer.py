"""Gives one run of an agent the session's own tools, and turns each call into a request."""

import importlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

import anyio

from sandlot import v1 as pb
from sandlot_server.agents.contract import Adapter, Feature, Json
from sandlot_server.sandboxes.contract import Sandbox
from sandlot_server.sessions.delegation.tool import delegate_tool
from sandlot_server.sessions.ids import new_id
from sandlot_server.sessions.permissions.requests import Requests
from sandlot_server.sessions.state import SessionState
from sandlot_server.sessions.tools.declaration import DELEGATE, full_name, own_tool_names
from sandlot_server.sessions.turns import structured_output

Handler = Callable[[Json], Awaitable[tuple[str, bool]]]


class Result(NamedTuple):
    text: str
    is_error: bool = False


@asynccontextmanager
async def offer_tools(
    state: SessionState, requests: Requests, place: Sandbox
) -> AsyncIterator[list[pb.McpServer]]:
    """The MCP servers to add to the session's. `place` is where the agent's process runs."""
    if not own_tool_names(state.session):
        yield []
        return
    # The MCP package takes a second to load, in which other sessions should go on.
    await anyio.to_thread.run_sync(importlib.import_module, f"{__package__}.mcp_server")
    from sandlot_server.sessions.tools.mcp_server import McpServer

    tools: dict[str, tuple[pb.Tool, Handler]] = {
        tool.name: (tool, partial(_ask_caller, state, requests, tool)) for tool in state.session.tools
    }
    if state.session.HasField("delegation") and state.delegate:
        tools[DELEGATE] = delegate_tool(state.session.delegation, state.services.profiles), state.delegate

    async def call(name: str, arguments: Json) -> Result:
        if name not in tools:
            return Result(f"There is no tool {name[:100]!r}.", True)
        return await _checked(requests, *tools[name], arguments)

    server = McpServer([tool for tool, _ in tools.values()], call)
    async with server.running(), place.expose(server.serve) as port:
        yield [_as_it_can_use(state.adapter, server.seen_at(port))]


def _as_it_can_use(adapter: Adapter, server: pb.McpServer) -> pb.McpServer:
    if Feature.MCP_HTTP not in adapter.native:
        server.ClearField("url")
    return server


async def _checked(requests: Requests, tool: pb.Tool, run: Handler, arguments: Json) -> Result:
    # The agent's own commands can reach the server too, and those calls ask nobody.
    if requests.forbids(pb.ToolCall(name=full_name(tool.name), category=pb.ToolCall.MCP)):
        return Result("The session's permission policy does not allow this.", True)
    if mistake := await anyio.to_thread.run_sync(
        structured_output.mistake_in, arguments, tool.input_schema_json
    ):
        return Result(f"The arguments do not meet the tool's schema: {mistake}", True)
    return Result(*await run(arguments))


async def _ask_caller(state: SessionState, requests: Requests, tool: pb.Tool, arguments: Json) -> Result:
    key, closed = new_id("mcp"), list[pb.ToolRequest]()
    requests.call_tool(key, tool, json.dumps(arguments, ensure_ascii=False), closed.append)
    try:
        await state.changed.until(lambda: all(each.key != key for each in requests.pending.values()))
    finally:
        requests.cancel(lambda pending: pending.key == key, reply=False)
    await state.log.committed()  # the agent must not act on an answer that a crash could still lose
    match closed:
        case [request] if request.state == request.ANSWERED:
            return Result(request.output, request.is_error)
        case [request] if request.state == request.EXPIRED:
            return Result(f"Nobody answered within {tool.timeout.ToNanoseconds() / 1e9:g} s.", True)
    return Result("The call was cancelled.", True)
