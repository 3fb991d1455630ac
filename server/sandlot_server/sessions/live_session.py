"""A session while it is in use: one task that runs its turns in order, and starts and stops its agent."""

import anyio
from anyio.abc import TaskGroup

from sandlot import v1 as pb
from sandlot_server.sessions.agent.slot import AgentSlot
from sandlot_server.sessions.state import Outcome, SessionState
from sandlot_server.sessions.turns.runner import TurnRunner


class LiveSession:
    def __init__(self, state: SessionState) -> None:
        self.state = state
        self.agent = AgentSlot(state)
        self.users = 0  # commands in progress, which keep it in memory
        self.closed = False  # it takes no more commands
        self.gone = anyio.Event()  # and its agent has ended too
        self._halting = False

    @property
    def is_active(self) -> bool:
        return self.state.session.state != pb.Session.SUSPENDED

    def halt(self, outcome: Outcome) -> None:
        """Ends the running turn and the agent, and starts nothing more. Queued turns stay in the log."""
        self._halting = True
        self.state.stop_turn(outcome)
        self._stop_agent()

    def wind_down(self) -> None:
        """Like `halt`, once the running turn has ended by itself."""
        self._halting = True
        self.state.changed.notify()

    async def dismiss_agent(self) -> None:
        """Stops the agent, between turns."""
        self._stop_agent()
        while self.agent.process and not self.closed:
            await self.state.changed.wait()
            self._stop_agent()  # one that could not resume its conversation is started again

    async def run(self) -> None:
        """Returns once the session is suspended and nobody needs it."""
        async with anyio.create_task_group() as tasks:
            try:
                tasks.start_soon(self.state.log.write_forever)
                tasks.start_soon(self.agent.requests.expire_forever)
                tasks.start_soon(self.agent.requests.examiner.work_forever)
                await self._serve(tasks)
            finally:
                self.closed = True
                self.state.changed.notify()
            tasks.cancel_scope.cancel()

    async def _serve(self, tasks: TaskGroup) -> None:
        state, agent = self.state, self.agent
        sandbox_in_use = False
        # A new session can still lose its id to another replica, and then its sandbox is removed at once.
        await state.log.committed()
        while True:
            if self._halting:
                state.queue.clear()
                agent.wanted = False
            if not agent.process or state.queue:
                state.background_stop = ""
            sandbox_in_use |= bool(agent.process or state.queue)
            if state.queue and (rewound := state.services.rewind_locks.blocking(state.session)):
                await rewound.wait()
            elif state.queue:
                await TurnRunner(state, agent, tasks, state.queue.popleft()).run()
                state.changed.notify()
            elif agent.process and (agent.process.stopping or self._halting):
                await agent.stop()
                state.changed.notify()
            elif agent.process:
                agent.refresh()
                await self._idle()
            elif agent.wanted:
                agent.start(tasks)
                await agent.checkpoints.get_ahead()
            elif sandbox_in_use:
                sandbox_in_use = False
                await state.services.workspaces.release(state.session.sandbox_id, state.session.id)
            else:
                agent.refresh()
                if not state.log.is_committed:
                    await state.log.committed()
                elif self.users:
                    await state.changed.wait()
                else:
                    return

    def _stop_agent(self) -> None:
        self.agent.wanted = False
        if self.agent.process:
            self.agent.process.stop()
        self.state.changed.notify()

    async def _idle(self) -> None:
        process = self.agent.process
        assert process
        if reason := self.state.background_stop:
            self.state.log.notice("", pb.Notice.WARNING, f"The agent's background work is stopped. {reason}")
            process.stop()
        elif not process.usable or self.agent.requests.pending:
            await self.state.changed.wait()
        elif anyio.current_time() < (
            deadline := process.last_heard + self.state.services.limits.idle_seconds
        ):
            await self.state.changed.wait(deadline)
        else:
            process.stop()
