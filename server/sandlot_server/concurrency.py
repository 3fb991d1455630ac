"""The few ways of running and waiting that anyio lacks."""

import contextlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskGroup

from sandlot_server.errors import shutting_down

T = TypeVar("T")


@contextlib.asynccontextmanager
async def in_background(work: Callable[[], Coroutine[Any, Any, None]]) -> AsyncIterator[None]:
    """Runs `work` until the block ends. An error in the block comes out as it is, not in a group."""
    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(work)
            yield
            tasks.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        if len(group.exceptions) > 1:
            raise
        error = group.exceptions[0]
        raise error from error.__cause__


def start_apart(tasks: TaskGroup, work: Callable[[], Awaitable[T]]) -> Callable[[], Awaitable[T]]:
    """A task whose error is not the group's. Returns a function that waits for its result."""

    async def run() -> T | Exception:
        try:
            return await work()
        except Exception as error:
            return error

    async def result() -> T:
        try:
            value = await handle
        except anyio.TaskCancelled:
            await anyio.lowlevel.checkpoint()  # the caller may have been cancelled with it
            raise shutting_down() from None
        if isinstance(value, Exception):
            raise value
        return value

    handle = tasks.start_soon(run)
    return result


async def honouring_shields(work: Callable[[], Awaitable[T]]) -> T:
    """gRPC cancels a call's task natively, which goes through a shield and abandons a worker thread.

    In a task of its own, `work` is cancelled in anyio's way instead, and waited for.
    """
    async with anyio.create_task_group() as tasks:
        result = start_apart(tasks, work)
    return await result()


class Wakeup:
    """Lets tasks wait for a condition on state that plain functions change."""

    def __init__(self) -> None:
        self._event: anyio.Event | None = None

    def notify(self) -> None:
        if self._event is not None:
            self._event.set()
            self._event = None

    async def wait(self, deadline: float = math.inf) -> None:
        """Until the next `notify` or the deadline."""
        event = self._event = self._event or anyio.Event()
        if deadline == math.inf:
            await event.wait()
        else:
            with anyio.CancelScope(deadline=deadline):
                await event.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.wait()
