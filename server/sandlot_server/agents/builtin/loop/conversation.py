"""The agent's loop: takes the server's prompts, one at a time, and answers each with pydantic-ai."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
import msgspec
from pydantic_ai import (
    Agent,
    CancellationToken,
    RunContext,
    RunUsage,
    Tool,
    UsageLimits,
    capture_run_messages,
)
from pydantic_ai import messages as m
from pydantic_ai.capabilities import PrepareTools, ProcessHistory
from pydantic_ai.direct import model_request
from pydantic_ai.exceptions import AgentRunError
from pydantic_ai.toolsets import FunctionToolset

from sandlot import v1 as pb
from sandlot_server.agents.builtin.loop import history, plugin
from sandlot_server.agents.builtin.loop.link import Link, Refused
from sandlot_server.agents.builtin.loop.providers import model_for
from sandlot_server.agents.builtin.loop.reporting import Reporter, Retries, outcome_of, require_whole
from sandlot_server.agents.builtin.loop.tools import Tools
from sandlot_server.agents.builtin.protocol import HISTORY, Start
from sandlot_server.agents.contract import Ending, Json
from sandlot_server.agents.json_lines import mended

_SUMMARY_TOKENS = 4000
_SUMMARY_REQUEST = """\
<conversation>
{}
</conversation>
The agent in this conversation will go on working with only your summary of it. Keep what the user asked for
and ruled out, what was found, decided and changed, with exact names and paths, and what is left to do."""


@asynccontextmanager
async def open_conversation(link: Link, start: Start) -> AsyncIterator["Conversation"]:
    mcp_tools: dict[str, Tool[None]] = {}
    async with anyio.create_task_group() as connections:
        for server in start.mcp_servers:
            from sandlot_server.agents.builtin.loop.mcp_tools import connect

            mcp_tools |= {tool.name: tool for tool in await connections.start(connect, link, server)}
        yield Conversation(link, start, list(mcp_tools.values()))
        connections.cancel_scope.cancel()


class Conversation:
    def __init__(self, link: Link, start: Start, mcp_tools: list[Tool[None]]) -> None:
        self._link = link
        self._start = start
        self._path = f"{start.home}/{HISTORY}"
        self._messages: list[m.ModelMessage] = []
        self._max_tokens = start.config.context_tokens
        self._plugin = plugin.load(start.config.plugins)
        self._model = model_for(start)
        self._tools = Tools(link, start.cwd, start.home)
        self._reporter = Reporter(link)
        self._agent = Agent[None, str | None](
            self._model,
            output_type=[str, None],  # a model may have nothing to add to its calls
            instructions=start.instructions,
            tools=[*self._tools.all(), *mcp_tools],
            toolsets=[plugin.Permitted(FunctionToolset(self._plugin.tools), link)],
            retries=start.config.max_steps,  # a malformed call costs a step, like any other
            max_tool_concurrency=start.config.max_parallel_tools,
            capabilities=[
                ProcessHistory(self._before_step),
                *self._plugin.capabilities,
                Retries(link, start.config.model_attempts),
                self._reporter,
            ],
        )
        self._begin_turn()

    async def serve(self) -> None:
        try:
            if self._start.resume:
                self._messages = await history.load(self._link, self._path)
            self._link.send("ready")
        except (ValueError, Refused) as error:
            self._link.send("forget", reason=str(error).partition("\n")[0][:200])
        async with asyncio.TaskGroup() as turns:
            while True:
                command = await self._link.commands.get()
                match command["type"]:
                    case "prompt":
                        self._begin_turn()
                        turns.create_task(self._answer(command))
                    case "steer":
                        self._steering.append(command["text"])
                    case "interrupt":
                        self._interrupt.cancel()

    def _begin_turn(self) -> None:
        self._steering: list[str] = []
        self._heard = 0  # how much of the steering the model has been given
        self._interrupt = CancellationToken()
        self._usage = RunUsage()
        self._tools.plan_key = ""

    async def _answer(self, command: Json) -> None:
        images = [
            m.BinaryContent(msgspec.convert(image["data"], bytes), media_type=image["media_type"])
            for image in command["images"]
        ]
        outcome: Ending = pb.Turn.COMPLETED, None
        try:
            await self._plugin.strategy(self._run, [command["text"], *images] if images else command["text"])
        except Exception as error:
            outcome = outcome_of(error, self._start.config.max_steps)
        await history.save(self._link, self._path, self._messages)
        self._link.send("finish", stop_reason=outcome[0], error=outcome[1], steering_heard=self._heard)

    async def _run(self, prompt: plugin.Prompt, *, instructions: str = "", tools: bool = True) -> str:
        try:
            return await self._continue(prompt, instructions, tools)
        except AgentRunError as error:
            failure = outcome_of(error, 0)[1]
            if not failure or failure.kind != pb.TurnError.CONTEXT_OVERFLOW:
                raise
            # The model has less room than was assumed.
            max_tokens = history.tokens(self._messages) * 2 // 3
            shorter = await self._compact(self._messages, max_tokens)
            if shorter is self._messages:
                raise
            self._messages, self._max_tokens = shorter, min(max_tokens, self._max_tokens)
        return await self._continue(None, instructions, tools)

    async def _continue(self, prompt: plugin.Prompt | None, instructions: str, tools: bool) -> str:
        with capture_run_messages() as messages:
            try:
                result = await self._agent.run(
                    prompt,
                    message_history=self._messages,
                    instructions=instructions or None,
                    capabilities=[] if tools else [PrepareTools(lambda _, __: [])],
                    usage=self._usage,
                    usage_limits=UsageLimits(request_limit=self._start.config.max_steps),
                    cancellation_token=self._interrupt,
                    event_stream_handler=self._reporter.show,
                )
            finally:
                history.mend(messages[-1:])  # a reply that was cut short passes no hook
                self._messages = m.repair_messages(messages) if messages else self._messages
        require_whole(result.response)
        return result.output or ""

    async def _before_step(self, _: RunContext[None], messages: list[m.ModelMessage]) -> list[m.ModelMessage]:
        if unheard := self._steering[self._heard :]:
            self._heard += len(unheard)
            messages = [*messages, m.ModelRequest([m.UserPromptPart(text) for text in unheard])]
        messages = await self._compact(messages, self._max_tokens)
        await history.save(self._link, self._path, messages)  # so that a crash loses one step at most
        return messages

    async def _compact(self, messages: list[m.ModelMessage], max_tokens: int) -> list[m.ModelMessage]:
        summarise = self._summarise if self._start.config.compaction == "summary" else None
        return await history.compact(self._link, messages, max_tokens, summarise)

    async def _summarise(self, text: str) -> str:
        request = m.ModelRequest([m.UserPromptPart(_SUMMARY_REQUEST.format(text))])
        try:
            response = await model_request(
                self._model, [request], model_settings={"max_tokens": _SUMMARY_TOKENS, "thinking": False}
            )
            self._reporter.count(response)
            require_whole(response)
        except AgentRunError as error:
            message = f"The history stays as it is for now, since it could not be summarised: {error}"
            self._link.notice(pb.Notice.WARNING, message)
            return ""
        return mended(response.text or "")
