"""Does the I/O that comes before a verdict, in the order in which the calls came."""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio
import structlog

from sandlot import v1 as pb
from sandlot_server.errors import SandlotError
from sandlot_server.policy.gathering import gather, needs_facts
from sandlot_server.policy.policy import NO_FACTS, Facts
from sandlot_server.policy.previews import true_changes
from sandlot_server.sandboxes.contract import Sandbox
from sandlot_server.sessions.state import SessionState
from sandlot_server.sessions.wakeup import Wakeup

T = TypeVar("T")
_MAX_SECONDS = 30

logger = structlog.get_logger()


class Examiner:
    def __init__(self, state: SessionState) -> None:
        self._state = state
        self._jobs: deque[Callable[[], Awaitable[None]]] = deque()
        self._job_added = Wakeup()

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs)

    def add(self, job: Callable[[], Awaitable[None]]) -> None:
        self._jobs.append(job)
        self._job_added.notify()

    async def work_forever(self) -> None:
        while True:
            await self._job_added.until(lambda: self._jobs)
            await self._jobs[0]()
            self._jobs.popleft()
            self._state.changed.notify()

    async def facts(self, call: pb.ToolCall) -> Facts:
        """For the policies that the session has when this returns."""
        session = self._state.session
        while needs_facts(session, call):
            asked = pb.Session()
            asked.CopyFrom(session)
            facts = await self._in_sandbox(gather, asked, call)
            if _policies(asked) == _policies(session):
                return facts or Facts(failed=True)
        return NO_FACTS

    async def changes(self, call: pb.ToolCall) -> list[pb.FileChange]:
        return await self._in_sandbox(true_changes, self._state.session, call) or list(call.file_changes)

    async def _in_sandbox(
        self,
        look: Callable[[pb.Session, Sandbox, pb.ToolCall], Awaitable[T]],
        session: pb.Session,
        call: pb.ToolCall,
    ) -> T | None:
        """None if it fails, which must end neither the session nor the request."""
        try:
            with anyio.move_on_after(_MAX_SECONDS):
                async with self._state.services.workspaces.hold(session.sandbox_id) as sandbox:
                    return await look(session, sandbox, call)
        except SandlotError:
            return None
        except Exception as error:
            trace = self._state.log.masker.traceback(error)
            logger.error("a tool call's files could not be examined", session=session.id, exception=trace)
        return None


def _policies(session: pb.Session) -> list[pb.PermissionPolicy]:
    return [session.permission_policy, *session.inherited_policies]
