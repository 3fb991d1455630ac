"""A session's agent across its restarts. The process is disposable; the conversation is not."""

import anyio
from anyio.abc import TaskGroup

from sandlot import v1 as pb
from sandlot_server.sessions.driver.agent.process import AgentProcess
from sandlot_server.sessions.driver.agent.snapshots import Snapshots
from sandlot_server.sessions.driver.checkpoints import Checkpoints
from sandlot_server.sessions.permissions.requests import Requests
from sandlot_server.sessions.state import RunningTurn, SessionState


def handover_notice(agent: str, previous_agent: str) -> pb.Notice:
    message = (
        f"{agent} takes over from {previous_agent}. It gets a hand-over of the latest "
        "part of the conversation as text, which is not native memory."
    )
    return pb.Notice(kind=pb.Notice.HANDOVER, message=message)


class AgentSlot:
    def __init__(self, state: SessionState) -> None:
        self.process: AgentProcess | None = None
        self.wanted = False  # it should be started, even with no turn to run
        self.requests = Requests(state, self._requests_changed)
        self.snapshots = Snapshots(state)
        self.checkpoints = Checkpoints(state)
        self._state = state

    def start(self, tasks: TaskGroup) -> AgentProcess:
        self.wanted = False
        conversation = self._state.note.conversation
        if conversation.begun and not conversation.resume_token:
            self._lose_context("the agent cannot resume a conversation")
        self.process = AgentProcess(self._state, self.requests, self.snapshots)
        tasks.start_soon(self.process.run)
        self._state.session.ClearField("error")
        self.refresh()
        return self.process

    async def stop(self, error: pb.TurnError | None = None) -> pb.TurnError | None:
        """Ends the process and all its work. Returns why it ended, unless it was simply told to."""
        if (process := self.process) is None:
            return None
        state = self._state
        process.stop(error)
        self.requests.cancel(lambda _: True, reply=False)
        await state.changed.until(lambda: process.ended)
        self.process = None
        stopped = state.running.stop if state.running else None
        state.items.forget_agent(
            stopped.stop_reason if stopped else pb.Turn.FAILED if process.error else pb.Turn.CANCELLED
        )
        state.meter.forget_agent()
        if process.output.resume_refusal is not None and state.note.conversation.begun:
            self._lose_context(process.output.resume_refusal)
            self.wanted = True
            return None
        finished = state.adapter.one_turn_per_process and state.running and state.running.answer
        if process.error and not finished:
            state.session.error.CopyFrom(process.error)
        return process.error

    async def wait_for_people(self, running: RunningTurn) -> None:
        """A turn does not end over an open request, such as that of a sub-agent that goes on working."""
        pending = self.requests.pending
        while not running.stop and (
            self.requests.examiner.is_busy  # it may yet find that a call should have asked
            or any(each.resource.turn_id == running.turn.id for each in pending.values())
        ):
            if self.process and self.process.stopping:
                await self.stop()
            else:
                await self._state.changed.wait()

    def hand_over(self, previous_agent: str) -> None:
        """After a swap of the session's agent."""
        state = self._state
        conversation = state.note.conversation
        has_history = conversation.begun or conversation.needs_handover
        state.note.conversation = conversation.anew(needs_handover=has_history)
        state.save_note()
        if has_history:
            state.announce(handover_notice(state.session.agent, previous_agent))

    def _lose_context(self, reason: str) -> None:
        state = self._state
        message = (
            f"The agent's own memory could not be restored ({reason}). It gets the conversation as text."
        )
        state.log.notice(state.turn_id, pb.Notice.CONTEXT_LOST, message)
        state.note.conversation = state.note.conversation.anew(needs_handover=True)
        state.save_note()

    def refresh(self) -> None:
        """Publishes the session's state if it has changed."""
        state, process = self._state, self.process
        busy = bool(state.running or state.queue)
        if self.requests.pending:
            now = pb.Session.WAITING
        elif process and process.output.is_ready:
            now = pb.Session.RUNNING if busy else pb.Session.IDLE
        else:
            now = pb.Session.STARTING if process or self.wanted or busy else pb.Session.SUSPENDED
        state.meter.set_working(state.running is not None and now == pb.Session.RUNNING)
        if now != state.session.state:
            state.session.state = now
            state.publish()
            state.changed.notify()

    def _requests_changed(self) -> None:
        if self.process:  # waiting for a person is neither a stall nor idleness
            self.process.last_heard = anyio.current_time()
        self.refresh()
        self._state.changed.notify()
