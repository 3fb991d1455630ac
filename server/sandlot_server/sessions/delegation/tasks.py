"""Carries out one call of the delegate tool: a child session for each task, and its one turn."""

import json
from collections.abc import Iterator
from contextlib import AsyncExitStack, suppress

import anyio

from sandlot import v1 as pb
from sandlot_server.agents.contract import Json
from sandlot_server.errors import SandlotError, first_cause
from sandlot_server.sessions.commands import lifecycle, turns
from sandlot_server.sessions.delegation.bond import Bond
from sandlot_server.sessions.driver.agent.tools import Result
from sandlot_server.sessions.driver.registry import Registry
from sandlot_server.sessions.live_session import LiveSession
from sandlot_server.sessions.log.ids import new_id
from sandlot_server.sessions.machine import prompts
from sandlot_server.sessions.reading.queries import get_turn
from sandlot_server.sessions.state import DELEGATED_TURN, RunningTurn, SessionState
from sandlot_server.settings import delegation
from sandlot_server.settings.tools import DELEGATE

_MAX_ANSWER_CHARS = 20_000


async def delegate(registry: Registry, parent: LiveSession, arguments: Json) -> Result:
    state, running, count = parent.state, parent.state.running, len(arguments["tasks"])
    if running is None or not running.prompting or running.stop:
        return Result("Tasks can be delegated only during a turn.", True)
    if state.session.mode == pb.Session.PLAN:
        return Result("Nothing can be delegated in plan mode. Propose a plan instead.", True)
    room = min(above.session.delegation.max_children - turn.children for above, turn in _lineage(state))
    if count > room:
        return Result(
            f"Only {room} more task(s) may be delegated in this turn (delegation.max_children).", True
        )
    call = _Call(registry, parent, running)
    # A task of its own, since the children must be seen to their end even if the agent hangs up.
    result = registry.spawn(lambda: call.run(arguments["tasks"], arguments.get("parallel", False)))
    running.delegating += 1
    for _, turn in _lineage(state):
        turn.children += count
    try:
        return await result()
    finally:
        call.abandoned = True
        state.changed.notify()


def _lineage(state: SessionState | None) -> Iterator[tuple[SessionState, RunningTurn]]:
    while state and state.running:
        yield state, state.running
        state = state.parent


class _Call:
    def __init__(self, registry: Registry, parent: LiveSession, running: RunningTurn) -> None:
        self.abandoned = False
        self._registry = registry
        self._parent = parent
        self._running = running

    @property
    def _is_wanted(self) -> bool:
        return self._running.prompting and not (self.abandoned or self._running.stop or self._parent.closed)

    async def run(self, tasks: list[Json], parallel: bool) -> Result:
        reports = [{"profile": task["profile"], "outcome": "SKIPPED"} for task in tasks]
        try:
            async with anyio.create_task_group() as children:
                for task, report in zip(tasks, reports, strict=True):
                    if parallel:
                        children.start_soon(self._do, task, report)
                    elif not await self._do(task, report):
                        break
        finally:
            self._running.delegating -= 1
            if process := self._parent.agent.process:
                process.last_heard = anyio.current_time()
            self._parent.state.changed.notify()
        failed = any(report["outcome"] != "COMPLETED" for report in reports)
        return Result(json.dumps(reports, ensure_ascii=False), failed)

    async def _do(self, task: Json, report: Json) -> bool:
        """Fills in the report. Returns whether the task was completed."""
        if not self._is_wanted:
            return False
        items, key = self._parent.state.items, new_id("task")
        title = f"{task['profile']}: {task['prompt'].strip().partition(chr(10))[0][:200]}"
        call = pb.ToolCall(name=DELEGATE, category=pb.ToolCall.SUBAGENT, title=title)
        call.input_json = json.dumps(task, ensure_ascii=False)
        entry = items.put(key, pb.Item(tool_call=call))
        assert entry
        try:
            call.child_session_id = report["session_id"] = await self._create(task["profile"])
            if items.get(key):
                items.put(key, pb.Item(tool_call=call))
            turn = await self._see_through(call.child_session_id, task["prompt"], entry.item.id)
        except Exception as error:
            if not isinstance(cause := first_cause(error), SandlotError):
                raise
            turn = pb.Turn(stop_reason=pb.Turn.FAILED, error=pb.TurnError(message=cause.message))
        if call.child_session_id:
            with suppress(SandlotError):  # it was deleted, or the server is stopping it anyway
                await self._registry.command(call.child_session_id, _suspend_if_idle)

        outcome = pb.Turn.StopReason.Name(turn.stop_reason or pb.Turn.CANCELLED)
        report.update(outcome=outcome, answer=prompts.shorten(turn.output_text, _MAX_ANSWER_CHARS))
        if turn.error.message:
            report["error"] = turn.error.message
        if items.get(key):  # or the end of the parent's turn has closed it
            call.output = turn.error.message or turn.output_text
            status = outcome if outcome in ("COMPLETED", "CANCELLED") else "FAILED"
            items.complete(key, pb.Item(tool_call=call, status=pb.Item.Status.Value(status)))
        return outcome == "COMPLETED"

    async def _create(self, profile: str) -> str:
        state, registry = self._parent.state, self._registry
        child = delegation.child_of(state.session, profile, state.services.profiles)
        child.id = new_id("ses")
        child.secrets.update(state.secrets())
        left = [
            delegation.remaining(self._running.turn.budget, state.meter.turn),
            delegation.remaining(state.session.budget, state.meter.session),
        ]
        child.budget.CopyFrom(delegation.tightest([child.budget, *left]))
        state.note.children.append(child.id)
        state.save_note()
        await state.log.committed()  # so that deleting the parent finds it, whatever happens next
        await registry.exclusively(child.id, lambda: lifecycle.start_session(registry, child, as_child=True))
        return child.id

    async def _see_through(self, child_id: str, prompt: str, item_id: str) -> pb.Turn:
        registry = self._registry
        async with AsyncExitStack() as stack:

            async def begin(child: LiveSession) -> tuple[LiveSession, Bond]:
                await stack.enter_async_context(registry.using(child))
                bond = stack.enter_context(Bond(self._parent, child, item_id))
                bond.pass_policy_down()
                await turns.create_turn(registry, child, pb.Turn(id=DELEGATED_TURN, prompt=prompt))
                return child, bond

            child, bond = await registry.command(child_id, begin)
            state = child.state
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._follow_parent, child, bond)
                while not child.closed and DELEGATED_TURN in (state.turn_id, *(t.id for t in state.queue)):
                    if self._is_wanted:
                        bond.pass_requests_up()
                    await state.changed.wait()
                tasks.cancel_scope.cancel()
            bond.pass_requests_up()
        return await get_turn(registry.services.store, child_id, DELEGATED_TURN)

    async def _follow_parent(self, child: LiveSession, bond: Bond) -> None:
        while self._is_wanted:
            bond.pass_policy_down()
            await self._parent.state.changed.wait()
        await turns.cancel_turn(child, DELEGATED_TURN)
        child.state.changed.notify()


async def _suspend_if_idle(child: LiveSession) -> None:
    if not (child.state.running or child.state.queue):  # a caller may have given it a turn of its own
        await lifecycle.suspend_session(child)
