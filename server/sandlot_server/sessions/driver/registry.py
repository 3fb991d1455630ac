"""Which sessions are in memory. It loads one for a command, and brings back any that a failure cut off."""

import logging
import time
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import NamedTuple, TypeVar

import anyio
from anyio.abc import TaskGroup

from sandlot import v1 as pb
from sandlot_server.concurrency import start_apart
from sandlot_server.errors import Elsewhere, NotFound, SandlotError, Unavailable, first_cause, shutting_down
from sandlot_server.scoping import project_of
from sandlot_server.sessions.driver.driver import Driver, Family
from sandlot_server.sessions.driver.inheritance import reload_policies
from sandlot_server.sessions.driver.loading import load_items, load_state
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.driver.slots import Slots
from sandlot_server.sessions.driver.warm_pool import WarmPool
from sandlot_server.sessions.machine import inputs
from sandlot_server.sessions.machine.state import Outcome, State, failure
from sandlot_server.sessions.machine.turn.pausing import NEVER
from sandlot_server.sessions.reading.content import scan

T = TypeVar("T")

_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 60

logger = logging.getLogger(__name__)


class _Failure(NamedTuple):
    cause: Outcome | None  # with which the turn that it cut off is to end; with None, that goes on
    pause: float
    retry_time: float


class Registry:
    def __init__(self, services: Services, tasks: TaskGroup, family: Callable[["Registry"], Family]) -> None:
        self.services = services
        self.slots = Slots(services.limits.max_live_agents, services.directory, services.workspaces.leases)
        self.warm = WarmPool(services)
        self.stopping = False
        self.draining = False  # commands are taken, but they start no work
        self._family = family(self)
        self._wake_time_set = anyio.Event()
        self._tasks = tasks
        self._drivers: dict[str, Driver] = {}
        self._locks: weakref.WeakValueDictionary[str, anyio.Lock] = weakref.WeakValueDictionary()
        self._failures: dict[str, _Failure] = {}
        self._projects = services.directory.projects
        services.directory.on_change.append(self._projects_changed)

    def spawn(self, work: Callable[[], Awaitable[T]]) -> Callable[[], Awaitable[T]]:
        """Runs `work` to its end even if its caller leaves. Returns a function that waits for the result."""
        if self.stopping:
            raise shutting_down()
        return start_apart(self._tasks, work)

    async def exclusively(self, session_id: str, work: Callable[[], Awaitable[T]]) -> T:
        """Runs one command on a session at a time."""

        async def locked() -> T:
            async with self._locks.setdefault(session_id, anyio.Lock(fast_acquire=True)):
                return await work()

        return await self.spawn(locked)()

    async def command(self, session_id: str, work: Callable[[Driver], Awaitable[T]]) -> T:
        """Runs `work` on the loaded session, and returns once its effects are durable."""

        async def load_and_work() -> T:
            async with self._using(await self._load(session_id)) as driver:
                await driver.recovered()
                return await work(driver)

        return await self.exclusively(session_id, load_and_work)

    async def create(self, state: State) -> Driver:
        if self.draining:
            raise shutting_down()
        await self.slots.require_free(state.session.id)
        async with self._using(self._start(self._new_driver(state))) as driver:
            driver.submit(inputs.Create())
        return driver

    async def adopt(self, driver: Driver, session: pb.Session, fingerprint: bytes) -> None:
        """Makes a new session of a driver from the warm pool."""
        store, draft_id = self.services.store, driver.id
        async with self._using(driver):
            driver.add_user(-1)  # the pool's hold
            await self.services.workspaces.give(driver.state.session.sandbox_id, draft_id, session.id)
            events = scan(store, draft_id, 0, driver.log.last_sequence)
            told = [pb.Event.FromString(event.data) async for event in events]
            while not driver.log.is_committed:
                await driver.log.committed()
            if driver.closed or self.draining:
                raise shutting_down()
            self._drivers[session.id] = self._drivers.pop(draft_id)
            driver.become(session, fingerprint, (event.notice for event in told if event.HasField("notice")))
            self.warm.spent.append(draft_id)

    def drivers(self) -> list[Driver]:
        return list(self._drivers.values())

    async def unload(self, session_id: str, *, cancel: bool) -> None:
        if driver := self._drivers.get(session_id):
            driver.submit(inputs.Unload(cancel))
            await driver.gone.wait()

    async def recover(self, session_id: str) -> None:
        """Loads a session, which takes up what its log shows as open."""
        try:
            await self.command(session_id, lambda driver: driver.log.committed())
        except Elsewhere:  # the replica that has it does the same
            self._failures.pop(session_id, None)

    async def recover_all(self) -> None:
        async with anyio.create_task_group() as tasks:
            for session_id in await self.services.store.unfinished_sessions(time.time_ns()):
                if session_id not in self._drivers and session_id not in self._failures:
                    tasks.start_soon(self._try_to_recover, session_id)

    async def wake_forever(self) -> None:
        """Loads each parked session when its time has come."""
        while not self.draining:
            self._wake_time_set, seconds = anyio.Event(), float(_LONGEST_PAUSE_SECONDS)
            with suppress(SandlotError):  # the store may be away for a while
                wake_ns = await self.services.store.next_wake_time()
                await self.recover_all()
                seconds = (wake_ns - time.time_ns()) / 1e9 if wake_ns else seconds
            with anyio.move_on_after(min(seconds, _LONGEST_PAUSE_SECONDS)):  # the clock can be set meanwhile
                await self._wake_time_set.wait()

    def drain(self) -> None:
        self.draining = True
        for driver in self.drivers():
            driver.submit(inputs.Drain())

    async def drained(self) -> None:
        while self._drivers:
            await next(iter(self._drivers.values())).gone.wait()

    async def cancel_all(self) -> None:
        """For a server that has no successor. Parked turns are cancelled too."""

        async def cancel(session_id: str) -> None:
            with suppress(SandlotError):
                await self.command(session_id, Driver.suspend)

        async with anyio.create_task_group() as tasks:
            for session_id in await self.services.store.unfinished_sessions(NEVER):
                tasks.start_soon(cancel, session_id)

    async def stop(self) -> None:
        self.stopping = True
        await self.abandon_all()

    async def abandon_all(self) -> None:
        async with anyio.create_task_group() as tasks:
            for session_id in list(self._drivers):
                tasks.start_soon(partial(self.unload, session_id, cancel=False))
        self._failures.clear()

    def _projects_changed(self) -> None:
        """Sessions that are not in memory look at their next turn."""
        before, self._projects = self._projects, self.services.directory.projects
        for driver in self.drivers():
            if before.get(project := project_of(driver.id)) != self._projects.get(project):
                driver.start_task(partial(reload_policies, driver))
        self.slots.limits_changed()

    @asynccontextmanager
    async def _using(self, driver: Driver) -> AsyncIterator[Driver]:
        driver.add_user(1)
        try:
            yield driver
            await driver.log.committed()
        finally:
            driver.add_user(-1)

    async def _load(self, session_id: str) -> Driver:
        if driver := self._drivers.get(session_id):
            if not driver.closed:
                return driver
            await driver.gone.wait()
        store = self.services.store
        session = await store.get_session(session_id)
        if await self.services.workspaces.take_over(session):
            session = await store.get_session(session_id)
        driver = self._new_driver(await load_state(self.services, session))
        await load_items(store, driver.state, driver.items)
        failed = self._failures.get(session_id)
        last_seen_ns = max(session.update_time.ToNanoseconds(), driver.state.wall_ns)
        self._start(driver).submit(inputs.Restarted(last_seen_ns, failed and failed.cause, self.draining))
        return driver

    def _new_driver(self, state: State) -> Driver:
        return Driver(self.services, state, self.slots, self._family)

    def _start(self, driver: Driver) -> Driver:
        # Another replica can take the session at once, but a server on its own has only the next.
        if self.stopping or (self.draining and self.services.workspaces.replica):
            raise shutting_down()
        self._drivers[driver.id] = driver
        self._tasks.start_soon(self._run, driver)
        return driver

    async def _run(self, driver: Driver) -> None:
        try:
            await driver.run()
            self._failures.pop(driver.id, None)
            if driver.wake_ns not in (None, NEVER):
                self._wake_time_set.set()
        except Exception as error:  # what is in memory is ahead of the log, so it is dropped, as in a crash
            cause, masker = first_cause(error), driver.log.masker
            if isinstance(cause, SandlotError):
                why, kind, message = masker.text(cause.message), pb.TurnError.STORAGE, cause.message
            else:
                why, kind = masker.traceback(cause), pb.TurnError.SERVER_RESTART
                message = "The server failed; its log has the cause."
            logger.error("a session failed", extra={"session": driver.id, "exception": why})
            is_transient = (
                isinstance(cause, Unavailable) and cause.reason != "STORE_FAILED"
            )  # such as a failover
            self._retry_later(driver.id, None if is_transient else failure(kind, message, retryable=True))
        finally:
            del self._drivers[driver.id]
            self.slots.release(driver)
            driver.gone.set()

    async def _try_to_recover(self, session_id: str) -> None:
        """A damaged session must hold up neither the server's start nor the others."""
        known = self._failures.get(session_id)
        try:
            await self.recover(session_id)
        except NotFound:
            self._failures.pop(session_id, None)
        except Exception as error:
            if not (self.stopping or self.draining) and self._failures.get(session_id) is known:
                logger.error(
                    "a session could not be recovered", extra={"session": session_id, "error": str(error)}
                )
                self._retry_later(session_id, known and known.cause)

    def _retry_later(self, session_id: str, cause: Outcome | None) -> None:
        """The pause doubles while it keeps failing. A command loads it at once."""

        async def retry() -> None:
            await anyio.sleep_until(failed.retry_time)
            if self._failures.get(session_id) is failed:
                await self._try_to_recover(session_id)

        now, earlier, pause = anyio.current_time(), self._failures.get(session_id), _FIRST_PAUSE_SECONDS
        if earlier and now < earlier.retry_time + _LONGEST_PAUSE_SECONDS:
            pause = min(2 * earlier.pause, _LONGEST_PAUSE_SECONDS)
        failed = self._failures[session_id] = _Failure(cause, pause, now + pause)
        self._tasks.start_soon(retry)
