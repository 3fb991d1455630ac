"""Owns one session's tasks and its timer, and carries out its effects."""

from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Protocol

import anyio

from sandlot import v1 as pb
from sandlot_server.errors import SandlotError
from sandlot_server.sessions.driver.agent.process import AgentProcess
from sandlot_server.sessions.driver.agent.snapshots import Snapshots
from sandlot_server.sessions.driver.checkout import Checkout
from sandlot_server.sessions.driver.checkpoints import Checkpoints
from sandlot_server.sessions.driver.examiner import Examiner
from sandlot_server.sessions.driver.live_session import LiveSession
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.driver.slots import Slots
from sandlot_server.sessions.driver.turn_jobs import TurnJobs
from sandlot_server.sessions.machine import effects, inputs, step
from sandlot_server.sessions.machine.state import Phase, State, Task


class Family(Protocol):
    """The commands on other sessions that delegation needs."""

    async def run_task(self, parent: "Driver", task: Task) -> inputs.Input: ...

    async def wake_parent(self, child: "Driver") -> inputs.Input | None: ...


class Driver(LiveSession):
    def __init__(self, services: Services, state: State, slots: Slots, family: Family) -> None:
        super().__init__(services, state)
        self.checkpoints = Checkpoints(self)
        self.gone = anyio.Event()  # it is closed, and its agent has ended too
        self._users = 0  # commands in progress, which keep it in memory
        self._slots = slots
        self._family = family
        self._examiner = Examiner(self)
        self._snapshots = Snapshots(self)
        self._checkout = Checkout(self)
        self._turn_jobs = TurnJobs(self, self._checkout, self.checkpoints, self._snapshots)
        self._process: AgentProcess | None = None  # the latest, which may have ended
        self._cut_turn = state.turn
        self._unstarted: deque[Callable[[], Awaitable[object]]] = deque()

    async def run(self) -> None:
        """Returns once the session is dormant and nobody needs it."""
        async with anyio.create_task_group() as tasks:
            try:
                tasks.start_soon(self.log.write_forever)
                while self._users or not (self.state.is_dormant and self.log.is_committed):
                    while self._unstarted:
                        tasks.start_soon(_call, self._unstarted.popleft())
                    await self._wait()
                    if self._failure:
                        raise self._failure
            finally:
                self.closed = True
                self._stepped.notify()
            tasks.cancel_scope.cancel()

    def add_user(self, count: int) -> None:
        self._users += count
        self._stepped.notify()

    def start_task(self, work: Callable[[], Awaitable[object]]) -> None:
        self._unstarted.append(work)
        self._stepped.notify()

    async def before_edits(self, calls: list[pb.ToolCall]) -> None:
        await (self.parent or self.checkpoints).before_edits(calls)

    async def recovered(self) -> None:
        """Waits for a rewind that a restart cut off, and for a turn that it ended."""
        state, turn = self.state, self._cut_turn
        await self.until(
            lambda: not (state.rewind or (turn and state.turn is turn and turn.phase is Phase.SAVING))
        )
        self._cut_turn = None

    async def suspend(self) -> None:
        self.submit(inputs.Suspend())
        await self.until(lambda: self.state.is_dormant)

    def hold_queue_for_rewinds(self) -> None:
        async def release() -> None:
            await self.services.rewind_locks.wait(self.state.session)
            self.submit(inputs.HoldQueue(False))

        if self.services.rewind_locks.blocking(self.state.session):
            self.submit(inputs.HoldQueue(True))
            self.start_task(release)

    async def agent_stopped(self) -> None:
        """Waits for one that has been told to stop."""
        await self.until(lambda: not (self.state.agent and self.state.agent.stopping))

    async def prompt_logged(self) -> None:
        await self.until(
            lambda: (
                not ((turn := self.state.turn) and turn.phase is Phase.PREPARING and not turn.rewind_point)
            )
        )

    async def turn_ended(self, turn_id: str) -> bool:
        """False if the session left memory first."""
        await self.until(lambda: not self.state.has_turn(turn_id))
        return not self.state.has_turn(turn_id)

    async def list_models(self) -> Sequence[pb.Model] | None:
        """None if the agent does not tell."""
        await self.until(lambda: self.state.session.state != pb.Session.STARTING)
        return await self._process.list_models() if self._process else None

    async def _wait(self) -> None:
        """For a step, a deadline, or the commit that lets it leave."""
        if self.state.is_dormant and not self._users:
            await self.log.committed()
            return
        await self._stepped.wait(step.deadline(self.state, self.services.limits))
        if anyio.current_time() >= step.deadline(self.state, self.services.limits):
            heard, has_strays = (
                (self._process.last_heard, self._process.has_strays) if self._process else (0, False)
            )
            self.submit(inputs.Tick(heard, self.items.current_step(), has_strays))
        self._slots.share_out()

    def _perform(self, effect: effects.Signal | effects.Job) -> None:
        process = self._process
        match effect:
            case effects.Reply(reply_id, value):
                self.waiters.pop(reply_id, lambda _: None)(value)
            case effects.Judge(request_id):
                self._examiner.judge(request_id)
            case effects.Audit(call):
                self._examiner.audit(call)
            case effects.Vet(choice):
                self.submit(self._turn_jobs.vet(choice))
            case effects.AbortCheck():
                self._turn_jobs.abort_check()
            case effects.ToParent(message) if self.parent:
                if isinstance(message, inputs.ChildRequest):  # the parent does not know this one's secrets
                    self.log.masker.message(message.resource)
                self.parent.submit(message)
            case effects.ToChild(child_id, message) if child_id in self.children:
                self.children[child_id].submit(message)
            case effects.TakeSlot():
                self._slots.take(self)
            case effects.ReleaseSlot():
                self._slots.release(self)
                self._start_job(self._release_sandbox)
            case effects.RunAgent():
                self._process = AgentProcess(self, self._checkout, self._examiner, self._snapshots)
                self._start_job(self._process.run)
            case effects.StopAgent() | effects.SendPrompt() | effects.SendSteering() | effects.Interrupt():
                assert process
                process.signal(effect)
            case effects.FirstCheckpoint():
                self._start_job(self.checkpoints.take_first)
            case effects.RestoreFiles():
                self._start_job(self._restore_files)
            case effects.RunTask(task):
                self._start_job(partial(self._family.run_task, self, task))
            case effects.WakeParent():
                self._start_job(partial(self._family.wake_parent, self))
            case effects.TurnJob():
                self._start_job(self._turn_jobs.plan(effect, process))

    def _start_job(self, work: Callable[[], Awaitable[inputs.Input | None]]) -> None:
        async def job() -> None:
            await self.log.committed()
            if result := await work():
                self.submit(result)

        self.start_task(job)

    async def _release_sandbox(self) -> inputs.SlotReleased:
        async with self.checkpoints.lock:
            await self.services.workspaces.release(self.state.session.sandbox_id, self.id)
        return inputs.SlotReleased()

    async def _restore_files(self) -> inputs.FilesRestored:
        assert self.state.rewind
        note = self.state.rewind.note
        try:
            await self.checkpoints.restore((note.replaced.checkpoint, note.restored))
        except SandlotError as error:
            return inputs.FilesRestored(error)
        return inputs.FilesRestored()


async def _call(work: Callable[[], Awaitable[object]]) -> None:
    await work()
