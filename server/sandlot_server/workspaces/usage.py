"""Who is using each sandbox, and when one has been idle for long enough to be suspended."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator

import anyio

from sandlot_server.errors import FailedPrecondition


class Usage:
    def __init__(self, idle_seconds: float) -> None:
        self._idle_seconds = idle_seconds
        self._claimed: dict[str, set[str]] = {}  # by live sessions
        self._holds = Counter[str]()  # by commands, processes and file calls
        self._due: dict[str, float] = {}  # earliest first
        self._nap: anyio.CancelScope | None = None
        self._commands: dict[anyio.CancelScope, tuple[str, anyio.Event]] = {}

    def claim(self, sandbox_id: str, session_id: str) -> None:
        self._claimed.setdefault(sandbox_id, set()).add(session_id)

    def unclaim(self, sandbox_id: str, session_id: str | None = None) -> None:
        """With no session, for all of them."""
        others = self._claimed.pop(sandbox_id, set()) - {session_id, ""}
        if others and session_id is not None:
            self._claimed[sandbox_id] = others

    def in_use(self, sandbox_id: str) -> bool:
        return sandbox_id in self._claimed or sandbox_id in self._holds

    @contextlib.contextmanager
    def held(self, sandbox_id: str) -> Iterator[None]:
        self._holds[sandbox_id] += 1
        self._due.pop(sandbox_id, None)
        try:
            yield
        finally:
            self._holds -= Counter([sandbox_id])
            if not self.in_use(sandbox_id):
                self._due[sandbox_id] = anyio.current_time() + self._idle_seconds
                if self._nap and self._nap.deadline == math.inf:
                    self._nap.cancel()

    async def next_idle(self) -> str:
        while True:
            sandbox_id, due = next(iter(self._due.items()), ("", math.inf))
            if due <= anyio.current_time():
                del self._due[sandbox_id]
                return sandbox_id
            with anyio.CancelScope(deadline=due) as self._nap:
                await anyio.sleep_forever()

    @contextlib.contextmanager
    def interruptible(self, sandbox_id: str) -> Iterator[None]:
        scope, left = anyio.CancelScope(), anyio.Event()
        self._commands[scope] = sandbox_id, left
        try:
            with scope:
                yield
        finally:
            del self._commands[scope]
            left.set()
        if scope.cancelled_caught:
            raise FailedPrecondition(
                "SANDBOX_SUSPENDED", "The sandbox was suspended or deleted, which ended the command."
            )

    async def interrupt(self, sandbox_id: str) -> None:
        """Ends its callers' commands, which a provider that keeps memory would only freeze."""
        ours = {scope: left for scope, (used, left) in self._commands.items() if used == sandbox_id}
        for scope in ours:
            scope.cancel()
        for left in ours.values():
            await left.wait()
