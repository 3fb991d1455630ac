"""What a plug-in of the builtin agent is given, and may change. See docs/builtin.md."""

import pkgutil
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from pydantic_ai import RunContext, Tool
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.messages import UserContent
from pydantic_ai.toolsets import ToolsetTool, WrapperToolset

from sandlot import v1 as pb
from sandlot_server.agents.builtin.loop.link import Link, Refused
from sandlot_server.agents.builtin.loop.tools import new_call
from sandlot_server.errors import InvalidArgument

Prompt = str | Sequence[UserContent]


class Run(Protocol):
    async def __call__(self, prompt: Prompt, *, instructions: str = "", tools: bool = True) -> str:
        """Continues the conversation until the model answers without a tool call. Returns that answer."""


async def answer_directly(run: Run, prompt: Prompt) -> None:
    await run(prompt)


@dataclass
class Plugin:
    capabilities: list[AbstractCapability[None]] = field(default_factory=list)  # hooks and error handlers
    tools: list[Tool[None] | Callable[..., Any]] = field(default_factory=list)  # run outside the sandbox
    strategy: Callable[[Run, Prompt], Awaitable[None]] = answer_directly  # is called once for each prompt


def load(references: Sequence[str]) -> Plugin:
    plugin = Plugin()
    for reference in references:
        try:
            pkgutil.resolve_name(reference)(plugin)
        except Exception as error:
            raise InvalidArgument(
                "BAD_CONFIG",
                f"The plug-in {reference} (loop.plugins) failed: {type(error).__name__}: {error}",
            ) from None
    return plugin


@dataclass
class Permitted(WrapperToolset[None]):
    """Puts a plug-in's tools in the transcript, and under the permission policy."""

    link: Link

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[None], tool: ToolsetTool[None]
    ) -> Any:
        call = new_call(name, pb.ToolCall.OTHER, name, tool_args)
        async with self.link.tool_call(call):
            try:
                result = await super().call_tool(name, tool_args, ctx, tool)
            except Exception as error:
                raise Refused(f"{type(error).__name__}: {error}") from None
            call.output = str(result)
        return result
