"""Derives one session's spans and metrics from its events, which have their secrets masked already."""

import json
from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, StatusCode, Tracer

from sandlot import v1 as pb
from sandlot_server.observability.telemetry.instruments import Instruments
from sandlot_server.sessions.machine import usage
from sandlot_server.sessions.machine.state import DELEGATED_TURN
from sandlot_server.sessions.reading.content import payload_of

_PROVIDERS = {"google": "gcp.gemini"}  # the other built-in endpoints have the conventions' names
_FIGURES = {
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cached_input_tokens": "gen_ai.usage.cache_read.input_tokens",
    "cost_usd": "sandlot.cost_usd",
}
_CONTENT_CHARS = 16_000


class Follower:
    def __init__(
        self,
        session: pb.Session,
        tracer: Tracer,
        instruments: Instruments,
        include_content: bool,
        followers: Mapping[str, "Follower"],
    ) -> None:
        """`followers` are those of the other sessions, by id."""
        self.session = session
        self.running: Span | None = None
        self._tracer = tracer
        self._instruments = instruments
        self._include_content = include_content
        self._followers = followers
        self._delegated = pb.Usage()  # what the children of the running turn have used
        self._turns: dict[str, Span] = {}
        self._tools: dict[str, tuple[Span, int]] = {}  # with when it started
        self._asked: dict[str, int] = {}

    def see(self, event: pb.Event) -> None:
        now, payload = event.time.ToNanoseconds(), payload_of(event)
        match event.WhichOneof("payload"):
            case "turn_queued":
                parent = self._delegator(payload)
                # With no context, its parent is the RPC in progress.
                self._turn_span(
                    payload, trace.set_span_in_context(parent.running) if parent and parent.running else None
                )
            case "turn_started":
                self.running = self._turn_span(payload, Context())
                self._instruments.queue.record((now - payload.create_time.ToNanoseconds()) / 1e9)
            case "turn_ended":
                self._end_turn(payload, now)
            case "item_started" if payload.HasField("tool_call"):
                self._start_tool(payload, now)
            case "item_completed" if payload.id in self._tools:
                self._end_tool(payload, now)
            case "permission_requested" | "question_asked" if payload.state == payload.PENDING:
                self._asked[payload.id] = now
            case "permission_resolved" | "question_resolved" if payload.id in self._asked:
                self._end_wait(payload, now)
            case "notice":
                kind = pb.Notice.Kind.Name(payload.kind)
                self._instruments.notices.add(1, {"sandlot.notice.kind": kind})
                if self.running:
                    details = {"sandlot.notice.kind": kind, **self._content({"message": payload.message})}
                    self.running.add_event("sandlot.notice", details, now)

    def _delegator(self, turn: pb.Turn) -> "Follower | None":
        return self._followers.get(self.session.parent_session_id) if turn.id == DELEGATED_TURN else None

    def _turn_span(self, turn: pb.Turn, parent: Context | None) -> Span:
        """A turn from before a restart has none yet, and gets a trace of its own."""
        if turn.id not in self._turns:
            self._turns[turn.id] = self._tracer.start_span(
                f"invoke_agent {self.session.agent}",
                parent,
                attributes={
                    **self._who(),
                    "gen_ai.conversation.id": self.session.id,
                    "sandlot.turn.id": turn.id,
                },
                start_time=turn.create_time.ToNanoseconds(),
            )
        return self._turns[turn.id]

    def _end_turn(self, turn: pb.Turn, now: int) -> None:
        span, who = self._turn_span(turn, Context()), self._who()
        outcome = {"sandlot.turn.stop_reason": pb.Turn.StopReason.Name(turn.stop_reason)}
        if turn.error.kind:
            outcome["error.type"] = pb.TurnError.Kind.Name(turn.error.kind)
            span.set_status(StatusCode.ERROR, turn.error.message if self._include_content else None)
        used = {
            _FIGURES[field.name]: value for field, value in turn.usage.ListFields() if field.name in _FIGURES
        }
        span.update_name(f"invoke_agent {self.session.agent}")  # a route or a fallback may have changed it
        span.set_attributes({**who, **outcome, **used})
        if self._include_content:
            span.set_attribute("gen_ai.input.messages", _messages("user", turn.prompt))
            reason = outcome["sandlot.turn.stop_reason"].lower()
            span.set_attribute(
                "gen_ai.output.messages", _messages("assistant", turn.output_text, finish_reason=reason)
            )
        self._turns.pop(turn.id).end(now)
        self.running = None if span is self.running else self.running

        context = trace.set_span_in_context(span)
        if turn.HasField("start_time"):
            self._instruments.turn.record(
                (now - turn.start_time.ToNanoseconds()) / 1e9, who | outcome, context
            )
            self._count_usage(turn, who, context)

    def _count_usage(self, turn: pb.Turn, who: dict[str, str], context: Context) -> None:
        """A turn's usage includes its children's, which are counted under their own agents."""
        if parent := self._delegator(turn):
            parent._delegated = usage.total(parent._delegated, turn.usage)
        children, self._delegated = self._delegated, pb.Usage()
        for field, value in turn.usage.ListFields():
            if field.name == "cost_usd":
                self._instruments.cost.add(max(0, value - children.cost_usd), who, context)
            elif (
                field.name in self._instruments.tokens and (own := value - getattr(children, field.name)) > 0
            ):
                self._instruments.tokens[field.name].add(
                    own, who | {"gen_ai.token.modality": "unknown"}, context
                )

    def _start_tool(self, item: pb.Item, now: int) -> None:
        parent = self._tools[item.parent_item_id][0] if item.parent_item_id in self._tools else self.running
        context = trace.set_span_in_context(parent) if parent else Context()
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.conversation.id": self.session.id,
            "gen_ai.tool.call.id": item.id,
        }
        span = self._tracer.start_span("execute_tool", context, attributes=attributes, start_time=now)
        self._tools[item.id] = span, now

    def _end_tool(self, item: pb.Item, now: int) -> None:
        (span, started), call = self._tools.pop(item.id), item.tool_call
        facts = {
            "gen_ai.agent.name": self.session.agent,
            "sandlot.tool.category": pb.ToolCall.Category.Name(call.category),
            "sandlot.tool.status": pb.Item.Status.Name(item.status),
        }
        content = self._content(
            {"gen_ai.tool.call.arguments": call.input_json, "gen_ai.tool.call.result": call.output}
        )
        span.update_name(f"execute_tool {call.name}")
        span.set_attributes({**facts, **content, "gen_ai.tool.name": call.name})
        if item.status == pb.Item.FAILED:
            span.set_attribute("error.type", "FAILED")
            span.set_status(StatusCode.ERROR)
        span.end(now)
        self._instruments.tool.record((now - started) / 1e9, facts, trace.set_span_in_context(span))

    def _end_wait(self, request: Any, now: int) -> None:
        seconds = (now - self._asked.pop(request.id)) / 1e9
        facts = {
            "sandlot.request.type": request.DESCRIPTOR.name,
            "sandlot.request.state": request.State.Name(request.state),
        }
        self._instruments.wait.record(seconds, facts)
        if self.running:
            self.running.add_event("sandlot.request", {**facts, "sandlot.request.seconds": seconds}, now)

    def _who(self) -> dict[str, str]:
        session = self.session
        facts = {
            "gen_ai.operation.name": "invoke_agent",
            "gen_ai.agent.name": session.agent,
            "gen_ai.provider.name": _PROVIDERS.get(session.endpoint, session.endpoint or session.agent),
            "gen_ai.request.model": session.model,
            "sandlot.profile": session.profile,
        }
        return {name: value for name, value in facts.items() if value}

    def _content(self, texts: dict[str, str]) -> dict[str, str]:
        return {name: text[:_CONTENT_CHARS] for name, text in texts.items() if self._include_content}


def _messages(role: str, text: str, **more: str) -> str:
    return json.dumps([{"role": role, "parts": [{"type": "text", "content": text[:_CONTENT_CHARS]}], **more}])
