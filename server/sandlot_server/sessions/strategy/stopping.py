from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio

from sandlot_server.errors import first_cause
from sandlot_server.sessions.state import SessionState


@asynccontextmanager
async def until_stopped(state: SessionState) -> AsyncIterator[None]:
    """Cuts the block short if the running turn is cancelled, or uses up its time."""

    async def watch() -> None:
        while state.running and not state.running.stop:
            await state.changed.wait(state.time_budget_deadline())
            state.check_budgets()
        tasks.cancel_scope.cancel()

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(watch)
            yield
            tasks.cancel_scope.cancel()
    except ExceptionGroup as group:
        raise first_cause(group) from None
