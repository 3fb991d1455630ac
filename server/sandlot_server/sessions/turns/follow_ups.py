"""What follows an agent's answer within a turn: a plan's review, a correction, a check, or steering."""

import anyio

from sandlot import v1 as pb
from sandlot_server.agents.contract import Feature
from sandlot_server.sessions.agent.slot import AgentSlot
from sandlot_server.sessions.machine import prompts
from sandlot_server.sessions.permissions.requests import ALLOWING
from sandlot_server.sessions.reading.content import whole_text
from sandlot_server.sessions.state import COMPLETED, Outcome, RunningTurn, SessionState, failure
from sandlot_server.sessions.strategy.checking import Checker
from sandlot_server.settings import structured_output


class FollowUps:
    def __init__(self, state: SessionState, agent: AgentSlot, running: RunningTurn) -> None:
        self._state = state
        self._agent = agent
        self._running = running
        self._turn = running.turn
        self._checker = Checker(state, running.turn)
        self._corrections = 0

    @property
    def emulating_plan_mode(self) -> bool:
        return (
            self._state.session.mode == pb.Session.PLAN
            and not self._turn.compact
            and Feature.PLAN_MODE not in self._state.adapter.native
        )

    async def next_step(self) -> str | Outcome:
        """What to say next within this turn, or how it ends."""
        running = self._running
        next_step: str | Outcome = COMPLETED
        if running.steering:
            pass
        elif self._turn.compact:
            if not (await self._last_text()).strip():
                next_step = failure(pb.TurnError.AGENT_ERROR, "The agent gave no summary.", retryable=True)
        elif self.emulating_plan_mode:
            next_step = await self._review_plan()
        elif self._turn.output_schema_json:
            next_step = await self._check_output()
        planning = self._state.session.mode == pb.Session.PLAN  # nothing has been carried out yet
        if next_step == COMPLETED and self._turn.HasField("check") and not (planning or running.steering):
            next_step = await self._checker.objection() or COMPLETED
        if running.stop:
            return running.stop
        if isinstance(next_step, str):
            message = pb.UserMessage(text=next_step, generated=True)
            self._state.items.add_whole(self._turn.id, pb.Item(user_message=message))
        elif running.steering:
            next_step, running.steering = "\n\n".join(running.steering), []
        return next_step

    async def _review_plan(self) -> str | Outcome:
        if (message := self._state.items.last_message) is None:
            return COMPLETED
        answers: list[pb.PermissionRequest] = []
        self._agent.requests.propose_plan("", message.id, await self._last_text(), answers.append)
        await self._agent.wait_for_people(self._running)
        match answers:
            case [request] if request.decision in ALLOWING:
                return prompts.PLAN_APPROVED
            case [request] if request.message and request.decider == pb.PermissionRequest.CALLER:
                return prompts.plan_feedback(request.message)
        return COMPLETED

    async def _check_output(self) -> str | Outcome:
        turn, text = self._turn, await self._last_text()
        try:
            turn.output_json = await anyio.to_thread.run_sync(
                structured_output.extract, text, turn.output_schema_json
            )
        except structured_output.Mismatch as mismatch:
            self._corrections += 1
            if self._corrections <= turn.max_output_retries:
                return prompts.output_correction(str(mismatch))
            message = f"The agent's answer does not meet output_schema_json: {mismatch}"
            return failure(pb.TurnError.INVALID_OUTPUT, message, retryable=True)
        return COMPLETED

    async def _last_text(self) -> str:
        state, item = self._state, self._state.items.last_message or pb.Item()
        await state.log.committed()
        return await whole_text(
            state.services.store,
            state.session.id,
            item.agent_message.text,
            item.truncated,
            "agent_message.text",
        )
