"""Runs one turn to its one end. A turn is one prompt, and any follow-ups that the core's emulations need."""

from contextlib import suppress

import anyio
from anyio.abc import TaskGroup

from sandlot import v1 as pb
from sandlot_server.agents.contract import Feature, Image, Prompt
from sandlot_server.agents.features import support
from sandlot_server.errors import SandlotError
from sandlot_server.repository.commands import expand
from sandlot_server.repository.instructions import as_news
from sandlot_server.sessions import moving
from sandlot_server.sessions.agent.slot import AgentSlot
from sandlot_server.sessions.delegation import inheritance
from sandlot_server.sessions.driver import attachments
from sandlot_server.sessions.driver.agent.process import AgentProcess
from sandlot_server.sessions.machine import notes, prompts
from sandlot_server.sessions.permissions.requests import Pending
from sandlot_server.sessions.reading.content import whole_text
from sandlot_server.sessions.state import COMPLETED, Outcome, RunningTurn, SessionState, end_turn, failure
from sandlot_server.sessions.strategy.attempts import Attempts
from sandlot_server.sessions.turns.follow_ups import FollowUps
from sandlot_server.sessions.turns.memory import Memory
from sandlot_server.settings.profiles import examples

_HANG_UP_SECONDS = 0.5


class TurnRunner:
    def __init__(self, state: SessionState, agent: AgentSlot, tasks: TaskGroup, turn: pb.Turn) -> None:
        self._state = state
        self._agent = agent
        self._checkpoints = agent.checkpoints
        self._tasks = tasks
        self._turn = turn
        self._running = RunningTurn(turn)
        self._prompted: AgentProcess | None = None  # the latest process that got a prompt of this turn
        self._attempts = Attempts(state, agent, turn)
        self._follow_ups = FollowUps(state, agent, self._running)
        self._memory = Memory(state, agent, turn)
        self._examples = ""
        self._repository_checked = False

    async def run(self) -> None:
        state, turn = self._state, self._turn
        state.running, state.items.last_message = self._running, None
        state.meter.begin_turn(turn.id)
        turn.state = pb.Turn.RUNNING
        turn.start_time.GetCurrentTime()
        state.log.emit(turn.id, turn_started=turn)
        self._agent.refresh()
        state.check_budgets(or_reached=True)
        try:
            outcome = await self._converse()
        except SandlotError as error:
            kind = pb.TurnError.STORAGE if error.reason == "DISK_FULL" else pb.TurnError.START_FAILED
            outcome = failure(kind, error.message)
        await self._close(self._running.stop or outcome)

    async def _converse(self) -> Outcome:
        state, turn, workspaces = self._state, self._turn, self._state.services.workspaces
        await state.log.committed()
        await state.services.store.check_room()
        await moving.catch_up(state, self._agent, even_empty=turn.allow_empty_workspace)
        await inheritance.catch_up(state, self._agent.requests)
        text = await self._prompt_as_sent()
        message = pb.UserMessage(text=text, attachments=turn.attachments, generated=turn.compact)
        state.items.add_whole(turn.id, pb.Item(user_message=message))
        self._running.announced = True
        state.changed.notify()
        moment = self._checkpoints.moment()  # before a route can change the agent
        if not (self._running.stop or turn.compact):
            await self._attempts.route(text)
            self._examples = await examples.block_for(state, turn)
        self._memory.begin()
        if self._agent.process is None and not self._running.stop:
            self._agent.start(self._tasks)  # so that it starts during the checkpoint
        await self._checkpoints.before_turn(turn.id, moment)
        if not self._running.stop:
            await workspaces.watch(state.session.sandbox_id, self, state.announce)

        task, follow_up, first = text, "", True
        while True:
            await self._load_prices()
            process = await self._ready_process()
            if isinstance(process, Outcome):
                outcome = process
            else:
                outcome = await self._exchange(process, await self._compose(text, process, first))
            if outcome == COMPLETED:
                next_step = await self._follow_ups.next_step()
                if isinstance(next_step, Outcome):
                    return next_step
                text, follow_up, first = next_step, next_step, False
            elif not (await self._attempts.recover(outcome) or await self._memory.try_as_text()):
                return outcome
            elif self._prompted and not self._running.stop:
                # Like a first prompt, with its attachments and all: the agent may be another by now.
                text, first = await self._attempts.prompt_again(task, follow_up), True

    async def _load_prices(self) -> None:
        state, turn = self._state, self._turn
        cost_matters = any(budget.HasField("max_cost_usd") for budget in (turn.budget, state.session.budget))
        # An agent that gives its own costs knows the price of its default model, but not of every other.
        knows_prices = support(state.adapter)[Feature.COST] != pb.Agent.EMULATED and not state.session.model
        if cost_matters or state.session.endpoint or not knows_prices:
            await state.services.prices.load()

    async def _prompt_as_sent(self) -> str:
        state, turn, store = self._state, self._turn, self._state.services.store
        note = await notes.load(store, state.session.id, notes.turn_note(turn.id), notes.TurnNote)
        if note and note.sealed_prompt:
            return state.services.vault.unseal(note.sealed_prompt).decode()
        return await whole_text(store, state.session.id, turn.prompt, turn.truncated, "prompt")

    async def _ready_process(self) -> AgentProcess | Outcome:
        started = False
        while not self._running.stop:
            process = self._agent.process
            if process is None:
                self._agent.start(self._tasks)
                started = True
            elif process.usable and not self._repository_checked:
                self._repository_checked = True
                await process.refresh_login()
                await self._stop_if_outdated(process)
            elif process.usable:
                self._agent.refresh()
                return process
            elif process.stopping:
                error = await self._agent.stop()
                # One that had been working has merely died between turns, and gets a fresh start.
                if error and (started or not process.output.is_ready):
                    return Outcome(pb.Turn.FAILED, error)
            else:
                await self._state.changed.wait()
        return self._running.stop

    async def _stop_if_outdated(self, process: AgentProcess) -> None:
        with suppress(SandlotError):  # the next start meets it again, and reports it
            if not await process.is_outdated():
                return
        await self._agent.stop()

    async def _compose(self, text: str, process: AgentProcess, first: bool) -> Prompt:
        state, turn = self._state, self._turn
        before, after, images = [], [], list[Image]()
        if first or process is not self._prompted:
            before.append(await self._memory.missing(with_this_turn=not first))
        if Feature.SYSTEM_PROMPT not in state.adapter.native:
            before.append(as_news(state.note.conversation, process.loaded.instructions))
        if first:
            text = expand(text, process.loaded.commands)
            before.append(self._examples)
            images, paths = await attachments.deliver(state, turn, process.home)
            after += [prompts.attached_files(paths)] if paths else []
            after += [prompts.COMPACT] if turn.compact else []
            after += [prompts.PLAN_MODE] if self._follow_ups.emulating_plan_mode else []
            after += [prompts.output_request(turn.output_schema_json)] if turn.output_schema_json else []
        return Prompt("\n\n".join(filter(None, [*before, text, *after])), images)

    async def _exchange(self, process: AgentProcess, prompt: Prompt) -> Outcome:
        """Gives the agent a prompt, and waits until it has finished, died or been stopped."""
        state, running, limits = self._state, self._running, self._state.services.limits
        await process.fall_silent()
        if running.stop:
            return running.stop
        state.items.turn_id, state.note.conversation.begun = self._turn.id, True
        state.note.ahead_of_snapshot = True
        state.save_note()
        self._prompted, running.prompting, running.answer = process, True, None
        process.last_heard, calls = anyio.current_time(), process.output.calls
        calls.forget()
        process.tell(lambda translator: translator.prompt(prompt))

        while running.prompting and not running.stop and not process.stopping:
            if running.steering and Feature.STEERING in state.adapter.native:
                process.tell(lambda translator: translator.steer(Prompt(running.steering.pop(0))))
            elif self._agent.requests.pending:
                await state.changed.wait()
            elif running.delegating:  # its children have stall limits of their own
                await state.changed.wait(state.time_budget_deadline())
                state.check_budgets()
            elif anyio.current_time() < (
                stall := max(process.last_heard, calls.waiting_until) + limits.stall_seconds
            ):
                await state.changed.wait(min(stall, state.time_budget_deadline()))
                state.check_budgets()
            else:
                silence = f"{limits.stall_seconds:g} s while {state.items.current_step()}"
                message = f"The agent was silent for {silence} (limits.stall_seconds)."
                process.stop(pb.TurnError(kind=pb.TurnError.STALLED, message=message, retryable=True))

        if running.prompting and running.stop and Feature.INTERRUPT in state.adapter.native:
            self._agent.requests.cancel(self._is_ours, reply=False)
            process.tell(lambda translator: translator.interrupt())
            with anyio.move_on_after(limits.cancel_seconds):
                await state.changed.until(lambda: not running.prompting or process.stopping)
            with anyio.move_on_after(_HANG_UP_SECONDS):  # so that the call that it cut counts in this turn
                await state.changed.until(lambda: not calls.open or running.prompting)

        answer, running.prompting = running.answer, False
        if answer is None or state.adapter.one_turn_per_process:
            error = await self._agent.stop()
            answer = answer or Outcome(pb.Turn.FAILED, error)
        self._memory.answered(running.stop or answer, calls.latest.any)
        await self._agent.wait_for_people(running)
        return running.stop or answer

    async def _close(self, outcome: Outcome) -> None:
        state, turn = self._state, self._turn
        self._running.closing = True
        state.changed.notify()
        await state.changed.until(lambda: not self._running.delegating)  # its children end first, and count
        self._agent.requests.cancel(self._is_ours, reply=True)
        state.items.settle(turn.id, outcome.stop_reason)
        if self._prompted and not await self._memory.settle(outcome) and state.adapter.state_paths:
            await self._agent.snapshots.take(turn.id, self._prompted.home.files)
        await state.services.workspaces.guard.end(state.session.sandbox_id, self)
        await self._checkpoints.after_turn(turn)
        if message := state.items.last_message:
            turn.output_text = message.agent_message.text
            for mark in message.truncated:
                turn.truncated.add(
                    field="output_text", content_id=mark.content_id, size_bytes=mark.size_bytes
                )
        if outcome != COMPLETED:
            turn.ClearField("output_json")
        turn.usage.CopyFrom(state.meter.end_turn())
        state.meter.carry_over(turn, state.items.origins())
        self._attempts.finish(outcome)
        end_turn(state, turn, outcome)
        state.running = None
        self._agent.refresh()

    def _is_ours(self, pending: Pending) -> bool:
        return pending.resource.turn_id == self._turn.id
