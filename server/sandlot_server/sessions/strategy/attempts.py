"""Who works on a turn: the route that it starts with, and the retries and fallbacks after a failure."""

import random

import anyio

from sandlot import v1 as pb
from sandlot_server.errors import SandlotError
from sandlot_server.sessions.agent.slot import AgentSlot
from sandlot_server.sessions.driver import attachments
from sandlot_server.sessions.machine import prompts
from sandlot_server.sessions.state import Outcome, SessionState
from sandlot_server.sessions.strategy.stopping import until_stopped
from sandlot_server.settings import choices, routing, validation


def backoff_seconds(policy: pb.RetryPolicy, retries_so_far: int) -> float:
    doubled = policy.initial_backoff.ToNanoseconds() << retries_so_far
    return min(doubled, policy.max_backoff.ToNanoseconds()) / 1e9 * random.uniform(0.5, 1)


class Attempts:
    def __init__(self, state: SessionState, agent: AgentSlot, turn: pb.Turn) -> None:
        self._state = state
        self._agent = agent
        self._turn = turn
        self._number = 1
        self._retries = 0  # with the present agent and model
        self._fallbacks = list(state.session.retry_policy.fallbacks)
        self._routed_to = ""

    async def route(self, prompt: str) -> None:
        """Takes the first route that holds, or else returns to the session's own agent and model."""
        state, profiles = self._state, self._state.services.profiles
        profile = profiles.find(state.session.profile)
        if state.session.profile and not profile:
            self._warn(
                f"The profile {state.session.profile} is gone, with its template, examples and routes."
            )
        for at, route in enumerate(profile.routes if profile else ()):
            choice = choices.of(profiles.get(route.profile).session)
            if routing.holds(route, state, prompt) and (target := self._usable(choice)):
                self._routed_to = route.profile
                message = f"routes[{at}] chose the profile {route.profile}: {choices.describe(target)}."
                return await self._switch(
                    target, pb.Notice.ROUTE, message, pb.Notice.Detail(profile=route.profile)
                )
        if state.session.HasField("own_choice") and (target := self._usable(pb.AgentChoice())):
            await self._switch(
                target, pb.Notice.ROUTE, f"Back to {choices.describe(target)}.", pb.Notice.Detail()
            )
        return None

    async def recover(self, outcome: Outcome) -> bool:
        """Gets ready for another attempt, if this is a failure and the policy has a step left."""
        policy, error, running = self._state.session.retry_policy, outcome.error, self._state.running
        if outcome.stop_reason != pb.Turn.FAILED or not error or not running or running.stop:
            return False
        self._number += 1
        detail = pb.Notice.Detail(attempt=self._number, error=error)
        failed = f"Attempt {self._number - 1} failed as {pb.TurnError.Kind.Name(error.kind)}."
        asked = error.retry_after.ToNanoseconds()
        worth_a_wait = error.retryable and asked <= policy.max_backoff.ToNanoseconds()
        if worth_a_wait and self._retries < policy.max_retries:
            seconds = max(backoff_seconds(policy, self._retries), asked / 1e9)
            self._retries += 1
            detail.delay.FromNanoseconds(round(seconds * 1e9))
            self._tell(pb.Notice.BACKOFF, f"{failed} The next starts in {seconds:.1f} s.", detail)
            async with until_stopped(self._state):
                await anyio.sleep(seconds)
            return True
        while self._fallbacks:
            target = self._usable(self._fallbacks.pop(0))
            if target and target != choices.of(self._state.session):  # a route may have chosen it already
                self._retries = 0
                message = f"{failed} Falling back to {choices.describe(target)}."
                await self._switch(target, pb.Notice.FALLBACK, message, detail)
                return True
        return False

    async def prompt_again(self, task: str, follow_up: str) -> str:
        """What the next attempt is told. `follow_up` is what the last was answering, if not the task."""
        state = self._state
        await state.log.committed()
        entries = await prompts.record_of_turn(state.services.store, state.session.id, self._turn.id)
        steered = any(entry.startswith("User:") for entry in entries[1:])
        if follow_up or steered or state.meter.turn.tool_calls:
            text = prompts.continuation(self._number, task, entries[1:])
            state.items.add_whole(
                self._turn.id, pb.Item(user_message=pb.UserMessage(text=text, generated=True))
            )
            return f"{text}\n\n{follow_up}".rstrip()
        return f"{prompts.repetition(self._number)}\n\n{task}"

    def finish(self, outcome: Outcome) -> None:
        if self._routed_to and outcome.stop_reason != pb.Turn.CANCELLED:
            seconds = self._turn.usage.working_time.ToNanoseconds() / 1e9
            self._state.services.latencies.add(self._routed_to, seconds)

    def _usable(self, choice: pb.AgentChoice) -> pb.AgentChoice | None:
        """With its defaults filled in; None if, say, its key has gone since the session was made."""
        session = choices.applied(self._state.session, choice)
        session.ClearField("retry_policy")
        try:
            validation.settle_session(self._state.services, session, self._state.secrets())
            adapter = self._state.services.catalog.get(session.agent)
            validation.check_budget(adapter, self._turn.budget)
            attachments.check_fit(adapter, self._turn)
        except SandlotError as error:
            self._warn(f"{choices.describe(choices.of(session))} is passed over. {error.message}")
            return None
        return choices.of(session)

    async def _switch(
        self, target: pb.AgentChoice, kind: pb.Notice.Kind.ValueType, message: str, detail: pb.Notice.Detail
    ) -> None:
        session = self._state.session
        detail.choice.CopyFrom(target)
        self._tell(kind, message, detail)
        if target == choices.of(session):
            return
        await self._agent.stop()
        previous_agent = session.agent
        choices.put_in_effect(session, target)
        self._state.publish()
        if session.agent != previous_agent:
            self._agent.hand_over(previous_agent)

    def _tell(self, kind: pb.Notice.Kind.ValueType, message: str, detail: pb.Notice.Detail) -> None:
        self._state.log.emit(self._turn.id, notice=pb.Notice(kind=kind, message=message, detail=detail))

    def _warn(self, message: str) -> None:
        self._state.log.notice(self._turn.id, pb.Notice.WARNING, message)
