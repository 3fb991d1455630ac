"""What a session makes of the relay's reports: spend, notices, and how a prompt really ended."""

import importlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio

from sandlot import v1 as pb
from sandlot_server.agents.contract import Adapter, Feature
from sandlot_server.models.endpoint import Endpoint
from sandlot_server.models.relay.calls import Call, Ending, Replying, Report, Waiting
from sandlot_server.sandboxes.contract import Sandbox
from sandlot_server.sessions.state import COMPLETED, Outcome, SessionState

_MAX_BROKEN_REPLIES = 4  # each is paid for, and some agents would try for ever
_STATUSES = {Ending.WHOLE: pb.Item.COMPLETED, Ending.ABANDONED: pb.Item.CANCELLED}


@dataclass
class LatestCalls:
    """Since the agent got its latest prompt."""

    step: Call | None = None  # the latest that was not an aside
    any: Call | None = None
    broken: int = 0  # replies in a row


def knows_prices(adapter: Adapter) -> bool:
    return adapter.verified and Feature.COST in adapter.native


def outcome_after(said: Outcome, latest: LatestCalls, adapter: Adapter) -> Outcome:
    """Agents pass off a failed or unfinished reply as an answer, or blur its cause. The relay saw it."""
    calls = {pb.Turn.COMPLETED: [latest.step], pb.Turn.FAILED: [latest.any, latest.step]}
    for call in filter(None, calls.get(said.stop_reason, [])):
        if call.ending is Ending.FILTERED:
            return Outcome(pb.Turn.REFUSED)
        is_handled = adapter.handles_refusals and call.ending is Ending.REFUSED and said == COMPLETED
        if call.error and not is_handled:
            truncated = call.ending is Ending.TRUNCATED
            return Outcome(pb.Turn.LIMIT_REACHED if truncated else pb.Turn.FAILED, call.error)
    return said


class ModelCalls:
    """The relay's listener, for one run of the agent."""

    def __init__(self, state: SessionState) -> None:
        self.latest = LatestCalls()
        self.open = 0  # replies that have begun and not ended
        self.waiting_until = 0.0  # the end of the relay's latest pause, in the event loop's time
        self._state = state
        self._endpoint = state.session.endpoint

    def forget(self) -> None:
        """A new prompt begins."""
        self.latest, self.waiting_until = LatestCalls(), 0.0

    def admit(self) -> bool:
        return self.latest.broken < _MAX_BROKEN_REPLIES and self._state.may_call_model()

    def hear(self, report: Report) -> None:
        state = self._state
        match report:
            case Waiting(attempt, seconds, error):
                self.waiting_until = max(self.waiting_until, anyio.current_time() + seconds)
                message = f"Attempt {attempt} of the model call follows in {seconds:.1f} s. {error.message}"
                detail = pb.Notice.Detail(attempt=attempt, error=error)
                detail.delay.FromNanoseconds(round(seconds * 1e9))
                state.announce(pb.Notice(kind=pb.Notice.RETRY, message=message, detail=detail))
            case Replying(aside):
                self.open += 1
                if not aside:
                    state.items.reply_begins()
            case Call():
                self._ended(report)

    def _ended(self, call: Call) -> None:
        state = self._state
        if call.ending is not Ending.REFUSED:
            self.open -= 1
            state.meter.add_call(call, self._endpoint, agent_may_price=knows_prices(state.adapter))
            if not call.aside:
                state.items.reply_ends(_STATUSES.get(call.ending, pb.Item.FAILED))
        elif call.error and (call.aside or state.running is None):  # no turn may come to tell of it
            state.announce(pb.Notice(kind=pb.Notice.WARNING, message=call.error.message))
        if call.ending is not Ending.ABANDONED:
            broken = self.latest.broken + 1 if call.ending is Ending.BROKEN else 0
            self.latest = LatestCalls(self.latest.step if call.aside else call, call, broken)
        if state.running and state.running.stop:
            state.changed.notify()


@asynccontextmanager
async def relayed(
    state: SessionState, endpoint: Endpoint | None, place: Sandbox, calls: ModelCalls
) -> AsyncIterator[Endpoint | None]:
    """Serves the endpoint where the agent runs, and gives it as the agent is to see it."""
    if endpoint is None:
        yield None
        return
    # Importing aiohttp would hold up every stream.
    await anyio.to_thread.run_sync(importlib.import_module, "sandlot_server.models.relay.server")
    from sandlot_server.models.relay.server import Relay

    services = state.services
    # A route's or a fallback's endpoint may be another than the one that the session's usage came from.
    reached = state.meter.session.input_tokens > 0 and not state.session.HasField("own_choice")
    async with (
        Relay(
            endpoint,
            services.environ,
            calls,
            services.limits.model_retry_seconds,
            reached=reached,
            candid=state.adapter.handles_refusals,
        ) as relay,
        place.expose(relay.serve) as port,
    ):
        yield relay.seen_from_inside(port)
