"""Which sessions are in memory. It loads one for a command, and brings back any that a failure cut off."""

import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

import anyio
import structlog
from anyio.abc import TaskGroup

from sandlot import v1 as pb
from sandlot_server.agents.contract import Json
from sandlot_server.errors import (
    Elsewhere,
    NotFound,
    ResourceExhausted,
    SandlotError,
    Unavailable,
    first_cause,
)
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.live_session import LiveSession
from sandlot_server.sessions.machine import notes
from sandlot_server.sessions.recovery import recover
from sandlot_server.sessions.state import SERVER_RESTART, Outcome, SessionState, failure

T = TypeVar("T")
Delegate = Callable[["Registry", LiveSession, Json], Awaitable[tuple[str, bool]]]

_RETRY_SECONDS = 0.5

logger = structlog.get_logger()


def shutting_down() -> Unavailable:
    return Unavailable("SHUTTING_DOWN", "The server is shutting down. Try again when it is back.")


class Registry:
    def __init__(self, services: Services, tasks: TaskGroup, delegate: Delegate) -> None:
        self.services = services
        self.stopping = False
        self._delegate = delegate
        self.draining = False  # sessions in memory take commands, and no other is loaded
        self._tasks = tasks
        self._live: dict[str, LiveSession] = {}
        self._locks: weakref.WeakValueDictionary[str, anyio.Lock] = weakref.WeakValueDictionary()
        self._cut_off: dict[str, Outcome] = {}  # how the running turn of a session that failed is to end

    def spawn(self, work: Callable[[], Awaitable[T]]) -> Callable[[], Awaitable[T]]:
        """Runs `work` to its end even if its caller leaves. Returns a function that waits for the result."""
        results: list[T] = []
        errors: list[Exception] = []
        done = anyio.Event()

        async def run() -> None:
            try:
                results.append(await work())
            except Exception as error:
                errors.append(error)
            finally:
                done.set()

        async def result() -> T:
            await done.wait()
            if not results:
                raise errors[0] if errors else shutting_down()
            return results[0]

        if self.stopping:
            raise shutting_down()
        self._tasks.start_soon(run)
        return result

    async def exclusively(self, session_id: str, work: Callable[[], Awaitable[T]]) -> T:
        """Runs one command on a session at a time."""

        async def locked() -> T:
            async with self._locks.setdefault(session_id, anyio.Lock(fast_acquire=True)):
                return await work()

        return await self.spawn(locked)()

    async def command(self, session_id: str, work: Callable[[LiveSession], Awaitable[T]]) -> T:
        """Runs `work` on the loaded session, and returns once its effects are durable."""

        async def load_and_work() -> T:
            async with self.using(await self._load(session_id)) as live:
                return await work(live)

        return await self.exclusively(session_id, load_and_work)

    @asynccontextmanager
    async def using(self, live: LiveSession) -> AsyncIterator[LiveSession]:
        live.users += 1
        try:
            yield live
            await live.state.log.committed()
        finally:
            live.users -= 1
            live.state.changed.notify()

    def start(self, state: SessionState) -> LiveSession:
        if self.stopping or self.draining:
            raise shutting_down()
        live = self._live[state.session.id] = LiveSession(state)
        state.delegate = partial(self._delegate, self, live)
        self._tasks.start_soon(self._run, live)
        return live

    def live_sessions(self) -> list[LiveSession]:
        return list(self._live.values())

    def check_capacity(self) -> None:
        limit = self.services.limits.max_live_agents
        if sum(live.is_active for live in self._live.values()) >= limit:
            raise ResourceExhausted(
                "TOO_MANY_AGENTS",
                f"{limit} agents are running (limits.max_live_agents). Suspend a session, or try later.",
            )

    async def unload(self, session_id: str, outcome: Outcome) -> None:
        if live := self._live.get(session_id):
            live.halt(outcome)
            await live.gone.wait()

    async def settle(self, session_id: str) -> None:
        """Loads a session, which closes what its log shows as open and runs its queued turns."""
        try:
            await self.command(session_id, lambda live: live.state.log.committed())
        except Elsewhere:  # the replica that has it does the same
            self._cut_off.pop(session_id, None)

    async def recover_all(self) -> None:
        async def recover_one(session_id: str) -> None:
            try:
                await self.settle(session_id)
            except Exception as error:  # a damaged session must not keep the server from starting
                logger.error("a session could not be recovered", session=session_id, error=str(error))

        async with anyio.create_task_group() as tasks:
            for session_id in await self.services.store.unsettled_sessions():
                if session_id not in self._live:
                    tasks.start_soon(recover_one, session_id)

    async def stop(self) -> None:
        self.stopping = True
        await self.abandon_all()

    async def abandon_all(self) -> None:
        async with anyio.create_task_group() as tasks:
            for session_id in list(self._live):
                tasks.start_soon(self.unload, session_id, SERVER_RESTART)
        self._cut_off.clear()

    async def _load(self, session_id: str) -> LiveSession:
        if live := self._live.get(session_id):
            if not (live.closed or (self.draining and live.state.running is None)):
                return live
            await live.gone.wait()
        store = self.services.store
        session = await store.get_session(session_id)
        if await self.services.workspaces.take_over(session):
            session = await store.get_session(session_id)
        state = SessionState(self.services, session, await notes.of_session(store, session_id))
        await recover(state, self._cut_off.get(session_id, SERVER_RESTART))
        live = self.start(state)
        live.agent.refresh()
        return live

    async def _run(self, live: LiveSession) -> None:
        session_id = live.state.session.id
        try:
            await live.run()
            self._cut_off.pop(session_id, None)
            return
        except Exception as error:
            # What is in memory is ahead of the log, so it is dropped, as in a crash.
            cause = first_cause(error)
            expected = isinstance(cause, SandlotError)
            masker = live.state.log.masker
            why = masker.text(str(cause)) if expected else masker.traceback(cause)
            logger.error("a session failed", session=session_id, exception=why)
            self._cut_off[session_id] = (
                failure(pb.TurnError.STORAGE, str(cause), retryable=True)
                if expected
                else failure(
                    pb.TurnError.SERVER_RESTART, "The server failed; its log has the cause.", retryable=True
                )
            )
        finally:
            del self._live[session_id]
            live.gone.set()
        await anyio.sleep(_RETRY_SECONDS)
        try:
            await self.settle(session_id)
        except NotFound:
            self._cut_off.pop(session_id, None)
        except Exception:
            pass  # a session that fails again comes back here, and any command loads it too
