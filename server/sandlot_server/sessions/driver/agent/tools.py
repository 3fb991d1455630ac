"""Gives one run of an agent its MCP servers and the session's own tools, whose calls become requests."""

import importlib
import json
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio

from sandlot import v1 as pb
from sandlot_server.agents.contract import OWN_MCP_SERVER, Adapter, Feature, Json
from sandlot_server.policy.own_tools import DELEGATE, full_name, own_tool_names
from sandlot_server.policy.uses import arguments_of
from sandlot_server.sandboxes.contract import Command, Sandbox
from sandlot_server.sessions.driver.agent.output import permission_request
from sandlot_server.sessions.driver.examiner import Examiner
from sandlot_server.sessions.driver.live_session import LiveSession
from sandlot_server.sessions.log.ids import new_id
from sandlot_server.sessions.machine import delegation, inputs
from sandlot_server.sessions.machine.requests import ALLOWING, ID_PREFIXES
from sandlot_server.sessions.machine.state import DelegateCall, Task
from sandlot_server.settings import structured_output
from sandlot_server.settings.delegate_tool import delegate_tool

if TYPE_CHECKING:
    from mcp_types import CallToolResult

    from sandlot_server.tools.mcp_server import McpServer

Handler = Callable[[Json], Awaitable[tuple[str, bool]]]


_CANCELLED = "The call was cancelled."


class Result(NamedTuple):
    text: str
    is_error: bool = False


@asynccontextmanager
async def offer_tools(
    live: LiveSession,
    examiner: Examiner,
    servers: Sequence[pb.McpServer],
    api: str,
    sandbox: Sandbox,
    command: Command,
    place: Sandbox,
) -> AsyncIterator[list[pb.McpServer]]:
    """The MCP servers to give the agent: a stand-in for each of `servers`, and one with the session's tools.

    `servers` start in `sandbox`, with the variables of `command`. `place` is where the agent's process runs.
    """
    if not (servers or own_tool_names(live.state.session)):
        yield []
        return
    # The MCP package takes a second to load, in which other sessions should go on.
    await anyio.to_thread.run_sync(importlib.import_module, "sandlot_server.tools.gateway")
    from sandlot_server.tools.gateway import Gateway
    from sandlot_server.tools.transports import Surroundings

    def report(message: str) -> None:
        live.announce(pb.Notice(kind=pb.Notice.MCP_SERVER_FAILED, message=message))

    services = live.services
    record = await services.workspaces.get(live.state.session.sandbox_id)
    surroundings = Surroundings(
        sandbox,
        record,
        await services.workspaces.provider(record.provider),
        command,
        services.limits.max_line_bytes,
        services.environ,
        lambda text: live.log.masker.text(text),
    )
    own = [await _own_server(live, examiner)] if own_tool_names(live.state.session) else []
    gateway = Gateway(api, len(own_tool_names(live.state.session)), report)
    async with (
        gateway.connected(servers, surroundings, services.limits.mcp_start_seconds) as stand_ins,
        AsyncExitStack() as stack,
    ):
        offered = []
        for server in (*stand_ins, *own):
            await stack.enter_async_context(server.running())
            port = await stack.enter_async_context(place.expose(server.serve))
            offered.append(_as_it_can_use(live.adapter, server.seen_at(port)))
        yield offered


async def _own_server(live: LiveSession, examiner: Examiner) -> "McpServer":
    from sandlot_server.tools.mcp_server import McpServer, described, text_result

    session = live.state.session
    tools: dict[str, tuple[pb.Tool, Handler]] = {
        tool.name: (tool, partial(_ask_caller, live, tool)) for tool in session.tools
    }
    if session.HasField("delegation"):
        tools[DELEGATE] = delegate_tool(session.delegation, live.services.profiles), partial(_delegate, live)

    async def call(name: str, arguments: Json) -> "CallToolResult":
        if name not in tools:
            return text_result(f"There is no tool {name[:100]!r}.", True)
        return text_result(*await _checked(live, examiner, *tools[name], arguments))

    server = McpServer(OWN_MCP_SERVER, call)
    await server.offer([described(tool) for tool, _ in tools.values()])
    return server


def _as_it_can_use(adapter: Adapter, server: pb.McpServer) -> pb.McpServer:
    if Feature.MCP_HTTP not in adapter.native:
        server.ClearField("url")
    return server


async def _checked(
    live: LiveSession, examiner: Examiner, tool: pb.Tool, run: Handler, arguments: Json
) -> Result:
    input_json = json.dumps(arguments, ensure_ascii=False)
    if mistake := await structured_output.mistake_in(input_json, tool.input_schema_json):
        return Result(f"The arguments do not meet the tool's schema: {mistake}", True)
    call = pb.ToolCall(name=full_name(tool.name), category=pb.ToolCall.MCP, input_json=input_json)
    answer = await _permission(live, examiner, call)
    if answer.updated_input_json:
        return await _checked(live, examiner, tool, run, json.loads(answer.updated_input_json))
    if answer.decision not in ALLOWING:
        return Result(answer.message or "The user did not allow this.", True)
    return Result(*await run(arguments))


async def _permission(live: LiveSession, examiner: Examiner, call: pb.ToolCall) -> pb.PermissionRequest:
    """The agent's commands can reach these tools too, so an approval counts once, for the call it showed."""
    if (answer := examiner.verdict(call, await examiner.facts(call)).answer).decision:
        return answer
    for entry in live.items.approved():
        shown = entry.approved or pb.ToolCall()
        if shown.name == call.name and (not shown.input_json or arguments_of(shown) == arguments_of(call)):
            entry.approved = None
            return pb.PermissionRequest(decision=pb.PermissionRequest.ALLOW_ONCE)
    return await _ask(live, permission_request(call)) or pb.PermissionRequest(message=_CANCELLED)


async def _ask_caller(live: LiveSession, tool: pb.Tool, arguments: Json) -> Result:
    request = pb.ToolRequest(name=tool.name, input_json=json.dumps(arguments, ensure_ascii=False))
    closed = await _ask(live, request, tool.timeout.ToNanoseconds()) or pb.ToolRequest()
    if closed.state == closed.ANSWERED:
        return Result(closed.output, closed.is_error)
    late = f"Nobody answered within {tool.timeout.ToNanoseconds() / 1e9:g} s."
    return Result(late if closed.state == closed.EXPIRED else _CANCELLED, True)


async def _ask(live: LiveSession, resource: Any, timeout_ns: int = 0) -> Any:
    resource.id, resource.turn_id = new_id(ID_PREFIXES[type(resource)]), live.items.turn_id
    return await live.ask(resource.id, inputs.Asked(resource, timeout_ns=timeout_ns))


async def _delegate(live: LiveSession, arguments: Json) -> Result:
    room, ancestor, call_id = math.inf, live.parent, new_id("delegate")
    while ancestor:
        room, ancestor = min(room, delegation.room(ancestor.state)), ancestor.parent
    tasks = [Task(each["profile"], each["prompt"]) for each in arguments["tasks"]]
    call = DelegateCall(tasks, arguments.get("parallel", False), call_id)
    result = await live.ask(call_id, inputs.Delegate(call, room))
    return Result(result.output, result.is_error) if result else Result(_CANCELLED, True)
