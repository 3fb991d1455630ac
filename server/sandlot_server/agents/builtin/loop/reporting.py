"""Tells the server what the model does: its text, its usage, its retries and its failures."""

from collections.abc import AsyncIterable
from dataclasses import dataclass
from typing import Any

from pydantic_ai import RunContext, exceptions
from pydantic_ai import messages as m
from pydantic_ai.capabilities import AbstractCapability, RetryOnModelErrors
from pydantic_ai.models import ModelRequestContext

from sandlot import v1 as pb
from sandlot_server.agents.builtin.loop import history
from sandlot_server.agents.builtin.loop.link import Link, Refused
from sandlot_server.agents.contract import Ending
from sandlot_server.agents.json_lines import mended
from sandlot_server.agents.mapping import provider_error


@dataclass
class Reporter(AbstractCapability[None]):
    link: Link

    async def show(self, _: RunContext[None], events: AsyncIterable[m.AgentStreamEvent]) -> None:
        keys: dict[int, str] = {}
        halves: dict[int, str] = {}  # of surrogate pairs, whose other half may come next

        def add(index: int, kind: str, text: str | None) -> None:
            if not text:
                return
            if index not in keys:
                keys[index] = self.link.new_key()
                self.link.send("item", key=keys[index], item={kind: {}}, done=False)
            text = halves.pop(index, "") + text
            if "\ud800" <= text[-1] <= "\udbff":
                text, halves[index] = text[:-1], text[-1]
            if text:
                self.link.send("delta", key=keys[index], text=mended(text))

        async for event in events:
            match event:
                case m.PartStartEvent(part=m.TextPart(content=text)):
                    add(event.index, "agent_message", text)
                case m.PartDeltaEvent(delta=m.TextPartDelta(content_delta=text)):
                    add(event.index, "agent_message", text)
                case m.PartStartEvent(part=m.ThinkingPart(content=text)):
                    add(event.index, "reasoning", text)
                case m.PartDeltaEvent(delta=m.ThinkingPartDelta(content_delta=thought)):
                    add(event.index, "reasoning", thought)
                case m.PartEndEvent() if event.index in keys:
                    if half := halves.pop(event.index, ""):
                        self.link.send("delta", key=keys[event.index], text=mended(half))
                    self.link.item(keys.pop(event.index), pb.Item(), done=True)

    def count(self, response: m.ModelResponse) -> None:
        if (used := response.usage).input_tokens or used.output_tokens:
            usage = pb.Usage(
                input_tokens=used.input_tokens,
                cached_input_tokens=used.cache_read_tokens,
                output_tokens=used.output_tokens,
            )
            self.link.send("usage", usage=usage, model=response.model_name)

    async def after_model_request(
        self, ctx: RunContext[None], *, request_context: ModelRequestContext, response: m.ModelResponse
    ) -> m.ModelResponse:
        self.count(response)
        history.mend([response])
        return response

    async def on_tool_execute_error(self, ctx: RunContext[None], *, error: Exception, **_: Any) -> Any:
        raise exceptions.ToolFailed(str(error)) if isinstance(error, Refused) else error


class Retries(RetryOnModelErrors[None]):
    def __init__(self, link: Link, max_attempts: int) -> None:
        super().__init__(max_attempts=max_attempts)
        self.link = link

    async def on_model_request_error(
        self, ctx: RunContext[None], *, request_context: ModelRequestContext, error: Exception
    ) -> m.ModelResponse:
        try:
            return await super().on_model_request_error(ctx, request_context=request_context, error=error)
        except exceptions.RetryModelRequest:
            self.link.notice(pb.Notice.RETRY, f"Trying the model again, after: {str(error)[:500]}")
            raise


def require_whole(answer: m.ModelResponse) -> None:
    """pydantic-ai takes any text for the answer, however the model's reply ended."""
    if answer.finish_reason == "length":
        raise exceptions.OutputTokenLimitExceeded("The reply reached the model's output limit.")
    if answer.finish_reason == "content_filter":
        raise exceptions.ContentFilterError("The model refused.")
    if answer.finish_reason == "error" or answer.state == "incomplete":
        raise exceptions.ModelAPIError(answer.model_name or "", "The model's reply broke off before its end.")


def outcome_of(error: Exception, max_steps: int) -> Ending:
    match error:
        case exceptions.RunCancelled():
            return pb.Turn.CANCELLED, None
        case exceptions.UsageLimitExceeded():
            message = f"The turn has made its {max_steps} model calls (loop.max_steps)."
            return pb.Turn.LIMIT_REACHED, pb.TurnError(kind=pb.TurnError.LIMIT, message=message)
        case exceptions.OutputTokenLimitExceeded():
            return pb.Turn.LIMIT_REACHED, pb.TurnError(kind=pb.TurnError.LIMIT, message=str(error))
        case exceptions.ContentFilterError():
            return pb.Turn.REFUSED, None
        case exceptions.ModelContextWindowExceededError():
            return pb.Turn.FAILED, pb.TurnError(kind=pb.TurnError.CONTEXT_OVERFLOW, message=str(error))
        case exceptions.ModelAPIError():
            return pb.Turn.FAILED, provider_error(getattr(error, "status_code", None), str(error))
    message = f"{type(error).__name__}: {error}"
    return pb.Turn.FAILED, pb.TurnError(kind=pb.TurnError.AGENT_ERROR, message=message)
