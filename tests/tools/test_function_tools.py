"""Python functions as the tools of real agents."""

import asyncio
import dataclasses
import enum
import json
import socket
from typing import Annotated

import pydantic
import pytest

import sandlot
import sandlot.aio
from sandlot import v1 as pb


class Unit(enum.Enum):
    METRE = "m"
    FOOT = "ft"


@dataclasses.dataclass
class Length:
    value: float
    unit: Unit


def in_metres(length: Length, digits: Annotated[int, pydantic.Field(ge=0)] = 2) -> Length:
    """Converts a length."""
    return Length(round(length.value * (0.3048 if length.unit is Unit.FOOT else 1), digits), Unit.METRE)


async def look_up(order: int) -> str:
    await asyncio.sleep(0)
    raise LookupError(f"no order {order}")


CONVERT = 'TOOL mcp__sandlot__in_metres {"length": {"value": 10, "unit": "ft"}}'
LOOK_UP = 'TOOL mcp__sandlot__look_up {"order": 7}'


@pytest.mark.parametrize(
    "agent",
    [
        "builtin",
        "claude",
        "codex",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("gemini", "opencode", "pi")),
    ],
)
def test_an_agent_calls_functions_and_sees_their_errors(server, agent):
    driver = server.session(agent, tools=[sandlot.tool(each).declaration for each in (in_metres, look_up)])
    with sandlot.connect(server.address, token=server.token) as client:
        session = client.session(driver.id, tools=[in_metres, look_up])
        assert "3.05" in session.run(CONVERT).result().output_text
        assert "LookupError: no order 7" in session.run(LOOK_UP).result().output_text

        calls = [item for item in session.items() if item.tool_call.category == pb.ToolCall.MCP]
        assert [(item.tool_call.name, pb.Item.Status.Name(item.status)) for item in calls] == [
            ("mcp__sandlot__in_metres", "COMPLETED"),
            ("mcp__sandlot__look_up", "FAILED"),
        ]
        assert [request.is_error for request in session.tool_requests()] == [False, True]
        assert {each.decider for each in session.permission_requests()} == {pb.PermissionRequest.OWN_TOOL}


@pytest.mark.anyio
async def test_the_asyncio_client_runs_each_call_once_and_a_rule_still_applies(server):
    calls = []

    def count() -> int:
        calls.append(None)
        return len(calls)

    def flood() -> str:
        return "x" * 600_000

    server.session("claude").call("DeleteSession")  # installs it
    async with sandlot.aio.connect(server.address, token=server.token) as client:
        rules = [{"tool": "mcp__sandlot__look_up", "action": "ASK"}]
        session = await client.create_session(
            "claude", endpoint="scripted", tools=[count, flood, look_up], permission_policy={"rules": rules}
        )
        for _ in range(2):  # the second reads the same turn's events again
            run = await session.run("TOOL mcp__sandlot__count", id="once")
            assert (await run.result()).output_text == "RESULT 1"
        run = await session.run("TOOL mcp__sandlot__flood")
        assert "may take 512 KiB" in (await run.result()).output_text
        run = await session.run(LOOK_UP, on_permission=lambda _: False)
        assert "did not allow" in (await run.result()).output_text
        assert [request.name async for request in session.tool_requests()] == ["count", "flood"]
    assert len(calls) == 1


def test_a_function_is_described_by_its_signature():
    declared = sandlot.tool(in_metres, timeout=1.5).declaration
    schema = json.loads(declared.input_schema_json)
    assert (declared.name, declared.description) == ("in_metres", "Converts a length.")
    assert declared.timeout.ToMilliseconds() == 1500
    assert schema["required"] == ["length"]
    assert schema["properties"]["digits"]["minimum"] == 0
    assert schema["$defs"]["Unit"]["enum"] == ["m", "ft"]


def test_a_function_that_a_model_cannot_call_is_refused():
    def spread(*numbers: int): ...

    def send(connection: socket.socket): ...

    with pytest.raises(TypeError, match="spread cannot take `\\*numbers: int`"):
        sandlot.tool(spread)
    with pytest.raises(TypeError, match="send has a parameter that JSON cannot carry"):
        sandlot.tool(send)
