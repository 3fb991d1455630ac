"""Gives one run of an agent its MCP servers and the session's own tools, whose calls become requests."""

import importlib
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import anyio

from sandlot import v1 as pb
from sandlot_server.agents.contract import OWN_MCP_SERVER, Adapter, Feature, Json
from sandlot_server.sandboxes.contract import Command, Sandbox
from sandlot_server.sessions.log.ids import new_id
from sandlot_server.sessions.permissions.requests import Requests
from sandlot_server.sessions.state import SessionState
from sandlot_server.settings import structured_output
from sandlot_server.settings.delegate_tool import delegate_tool
from sandlot_server.settings.tools import DELEGATE, full_name, own_tool_names

if TYPE_CHECKING:
    from mcp_types import CallToolResult

    from sandlot_server.tools.mcp_server import McpServer

Handler = Callable[[Json], Awaitable[tuple[str, bool]]]


class Result(NamedTuple):
    text: str
    is_error: bool = False


@asynccontextmanager
async def offer_tools(
    state: SessionState,
    requests: Requests,
    servers: Sequence[pb.McpServer],
    api: str,
    sandbox: Sandbox,
    command: Command,
    place: Sandbox,
) -> AsyncIterator[list[pb.McpServer]]:
    """The MCP servers to give the agent: a stand-in for each of `servers`, and one with the session's tools.

    `servers` start in `sandbox`, with the variables of `command`. `place` is where the agent's process runs.
    """
    if not (servers or own_tool_names(state.session)):
        yield []
        return
    # The MCP package takes a second to load, in which other sessions should go on.
    await anyio.to_thread.run_sync(importlib.import_module, "sandlot_server.tools.gateway")
    from sandlot_server.tools.gateway import Gateway
    from sandlot_server.tools.transports import Surroundings

    def report(message: str) -> None:
        state.announce(pb.Notice(kind=pb.Notice.MCP_SERVER_FAILED, message=message))

    services = state.services
    record = await services.workspaces.get(state.session.sandbox_id)
    surroundings = Surroundings(
        sandbox,
        record,
        await services.workspaces.provider(record.provider),
        command,
        services.limits.max_line_bytes,
        services.environ,
        lambda text: state.log.masker.text(text),
    )
    own = [await _own_server(state, requests)] if own_tool_names(state.session) else []
    gateway = Gateway(api, len(own_tool_names(state.session)), report)
    async with (
        gateway.connected(servers, surroundings, services.limits.mcp_start_seconds) as stand_ins,
        AsyncExitStack() as stack,
    ):
        offered = []
        for server in (*stand_ins, *own):
            await stack.enter_async_context(server.running())
            port = await stack.enter_async_context(place.expose(server.serve))
            offered.append(_as_it_can_use(state.adapter, server.seen_at(port)))
        yield offered


async def _own_server(state: SessionState, requests: Requests) -> "McpServer":
    from sandlot_server.tools.mcp_server import McpServer, described, text_result

    tools: dict[str, tuple[pb.Tool, Handler]] = {
        tool.name: (tool, partial(_ask_caller, state, requests, tool)) for tool in state.session.tools
    }
    if state.session.HasField("delegation") and state.delegate:
        tools[DELEGATE] = delegate_tool(state.session.delegation, state.services.profiles), state.delegate

    async def call(name: str, arguments: Json) -> "CallToolResult":
        if name not in tools:
            return text_result(f"There is no tool {name[:100]!r}.", True)
        return text_result(*await _checked(requests, *tools[name], arguments))

    server = McpServer(OWN_MCP_SERVER, call)
    await server.offer([described(tool) for tool, _ in tools.values()])
    return server


def _as_it_can_use(adapter: Adapter, server: pb.McpServer) -> pb.McpServer:
    if Feature.MCP_HTTP not in adapter.native:
        server.ClearField("url")
    return server


async def _checked(requests: Requests, tool: pb.Tool, run: Handler, arguments: Json) -> Result:
    if mistake := await anyio.to_thread.run_sync(
        structured_output.mistake_in, arguments, tool.input_schema_json
    ):
        return Result(f"The arguments do not meet the tool's schema: {mistake}", True)
    input_json = json.dumps(arguments, ensure_ascii=False)
    call = pb.ToolCall(name=full_name(tool.name), category=pb.ToolCall.MCP, input_json=input_json)
    if refusal := await requests.refusal_of_own_call(call):
        return Result(refusal, True)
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
