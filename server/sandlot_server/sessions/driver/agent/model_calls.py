"""Passes a session what the relay and the agent report of model calls, with their prices."""

import importlib
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import anyio

from sandlot import v1 as pb
from sandlot_server.models.endpoint import Endpoint
from sandlot_server.models.relay.calls import Call, Ending, Replying, Report, Tokens, Waiting
from sandlot_server.sandboxes.contract import Sandbox
from sandlot_server.sessions.driver.inheritance import reload_spend
from sandlot_server.sessions.driver.live_session import LiveSession
from sandlot_server.sessions.machine import inputs, model_calls, usage
from sandlot_server.sessions.machine.state import Sent

_STATUSES = {Ending.WHOLE: pb.Item.COMPLETED, Ending.ABANDONED: pb.Item.CANCELLED}


class ModelCalls:
    """The relay's listener, for one run of the agent."""

    def __init__(self, live: LiveSession) -> None:
        self._live = live
        self._unlisted: set[str] = set()  # the relay's models that no price list has
        self._reported = 0  # calls, since the agent's latest total

    async def admit(self, body: bytes | bytearray) -> bool:
        state = self._live.state
        await reload_spend(self._live)
        sent = [each for each in state.turn.steering if each.sent is not Sent.NO] if state.turn else []
        self._live.submit(inputs.CallWanted([each.item_id for each in sent if _holds(body, each.text)]))
        if state.agent and state.agent.draining:  # the next server makes this call
            await anyio.sleep_forever()
        return model_calls.may_call(state)

    def hear(self, report: Report) -> None:
        live = self._live
        match report:
            case Waiting(attempt, seconds, error):
                message = f"Attempt {attempt} of the model call follows in {seconds:.1f} s. {error.message}"
                detail = pb.Notice.Detail(attempt=attempt, error=error)
                detail.delay.FromNanoseconds(round(seconds * 1e9))
                live.announce(pb.Notice(kind=pb.Notice.RETRY, message=message, detail=detail))
                live.submit(inputs.CallDelayed(seconds))
            case Replying(aside):
                live.submit(inputs.ReplyBegan())
                if not aside:
                    live.items.reply_begins()
            case Call(model, ending, aside, answered_by, tokens):
                cost = live.services.prices.cost(tokens, [model, answered_by]) if tokens else None
                if tokens and cost is None:
                    self._unlisted.add(model)
                if ending is not Ending.REFUSED and not aside:
                    live.items.reply_ends(_STATUSES.get(ending, pb.Item.FAILED))
                live.submit(inputs.CallEnded(report, cost))

    def report(self, reported: pb.Usage, model: str, *, is_total: bool) -> None:
        """Behind the relay, only the agent's cost of a model that is newer than the price list counts."""
        session, services, used = self._live.state.session, self._live.services, usage.total(reported)
        cost = used.cost_usd if used.HasField("cost_usd") else None
        if session.endpoint:
            knows_prices = services.machine_config.abilities(session.agent).knows_prices
            if not (knows_prices and any(name in model for name in self._unlisted)):
                return
            used = pb.Usage(cost_usd=cost)
        elif used.HasField("input_tokens") or used.HasField("output_tokens"):
            tokens = Tokens(used.input_tokens, used.output_tokens, used.cached_input_tokens, cost_usd=cost)
            calls = max(self._reported, 1) if is_total else 1
            used.MergeFrom(pb.Usage(cost_usd=services.prices.cost(tokens, [model], calls)))
        self._reported = 0 if is_total else self._reported + 1
        self._live.submit(inputs.UsageReported(used, model, is_total))
        if self._live.state.meter.project:
            self._live.start_task(partial(reload_spend, self._live))


def _holds(body: bytes | bytearray, text: str) -> bool:
    return any(json.dumps(text.strip(), ensure_ascii=way)[1:-1].encode() in body for way in (True, False))


@asynccontextmanager
async def relayed(
    live: LiveSession, endpoint: Endpoint | None, place: Sandbox, calls: ModelCalls
) -> AsyncIterator[Endpoint | None]:
    """Serves the endpoint where the agent runs, and gives it as the agent is to see it."""
    if endpoint is None:
        yield None
        return
    # Importing aiohttp would hold up every stream.
    await anyio.to_thread.run_sync(importlib.import_module, "sandlot_server.models.relay.server")
    from sandlot_server.models.relay.server import Relay

    services = live.services
    # A route's or a fallback's endpoint may be another than the one that the session's usage came from.
    reached = live.state.meter.session.input_tokens > 0 and not live.state.session.HasField("own_choice")
    async with (
        Relay(
            endpoint,
            services.environ,
            calls,
            services.limits.model_retry_seconds,
            reached=reached,
            candid=live.adapter.handles_refusals,
        ) as relay,
        place.expose(relay.serve) as port,
    ):
        yield relay.seen_from_inside(port)
