"""Gets the policy's verdicts, with the I/O that comes before one, in the order in which the calls came."""

import logging
import posixpath
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

import anyio

from sandlot import v1 as pb
from sandlot_server.agents.mapping import workspace_path
from sandlot_server.errors import SandlotError
from sandlot_server.policy.decision import Judgement, judge
from sandlot_server.policy.gathering import gather, needs_facts
from sandlot_server.policy.policy import NO_FACTS, Facts, policies_of
from sandlot_server.policy.previews import true_changes
from sandlot_server.policy.uses import is_command, paths_of
from sandlot_server.sandboxes.contract import Sandbox
from sandlot_server.sessions.driver.live_session import LiveSession
from sandlot_server.sessions.machine import inputs

T = TypeVar("T")

_MAX_SECONDS = 30
_DENY = pb.PermissionRequest.DENY

logger = logging.getLogger(__name__)


class Examiner:
    def __init__(self, live: LiveSession) -> None:
        self._live = live
        self._state = live.state
        self._lock = anyio.Lock()
        self._queued = 0
        self._facts: dict[str, Facts] = {}  # by request

    def judge(self, request_id: str) -> None:
        self._facts = {key: each for key, each in self._facts.items() if key in self._state.requests}
        if (request := self._state.requests.get(request_id)) is None:
            return
        call, must_look = (
            request.resource.tool_call,
            needs_facts(self._state.session, request.resource.tool_call),
        )
        if request.logged or not (must_look or self._queued):
            verdict = self.verdict(call, self._facts.get(request_id, NO_FACTS))
            if (
                verdict.answer.decision == _DENY or not must_look
            ):  # old facts are enough to deny, not to allow
                self._live.submit(_judged(request_id, verdict))
                return
        self._queue(partial(self._examine, request.resource))

    def audit(self, call: pb.ToolCall) -> None:
        async def examine() -> None:
            self._live.submit(inputs.Audited(call, self.verdict(call, await self.facts(call)).restriction))

        if needs_facts(self._state.session, call):
            self._queue(examine)
        else:
            self._live.submit(inputs.Audited(call, self.verdict(call, NO_FACTS).restriction))

    def verdict(self, call: pb.ToolCall, facts: Facts) -> Judgement:
        return judge(self._state.session, self._state.note.grants, call, facts)

    async def facts(self, call: pb.ToolCall) -> Facts:
        """For the policies that the session has when this returns."""
        session = self._state.session
        while needs_facts(session, call):
            asked = pb.Session()
            asked.CopyFrom(session)
            facts = await self._in_sandbox(gather, asked, call)
            if policies_of(asked) == policies_of(session):
                return facts or Facts(failed=True)
        return NO_FACTS

    def _queue(self, work: Callable[[], Awaitable[None]]) -> None:
        async def in_turn() -> None:
            async with self._lock:
                await work()
            self._queued -= 1

        self._queued += 1
        self._live.start_task(in_turn)

    async def _examine(self, resource: pb.PermissionRequest) -> None:
        if (request := self._state.requests.get(resource.id)) is None:
            return
        call, session = resource.tool_call, self._state.session
        stated = changes = list(call.file_changes)
        if call.category == pb.ToolCall.EDIT and not request.logged:
            changes = await self._in_sandbox(true_changes, session, call) or stated
        facts = self._facts[resource.id] = await self.facts(call)
        judged = _judged(resource.id, self.verdict(call, facts), _links(call, session.cwd, facts))
        # The request of an edit that the policy denies must not show what the file holds.
        if changes != stated and judged.answer.decision != _DENY:
            judged.changes = changes
            if entry := self._live.items.find(resource.item_id):
                entry.correction = stated, changes
        self._live.submit(judged)

    async def _in_sandbox(
        self,
        look: Callable[[pb.Session, Sandbox, pb.ToolCall], Awaitable[T]],
        session: pb.Session,
        call: pb.ToolCall,
    ) -> T | None:
        """None if it fails, which must end neither the session nor the request."""
        try:
            with anyio.move_on_after(_MAX_SECONDS):
                async with self._live.services.workspaces.hold(session.sandbox_id) as sandbox:
                    return await look(session, sandbox, call)
        except SandlotError:
            return None
        except Exception as error:
            trace = self._live.log.masker.traceback(error)
            logger.error(
                "a tool call's files could not be examined", extra={"session": session.id, "exception": trace}
            )
        return None


def _judged(request_id: str, verdict: Judgement, links: str = "") -> inputs.Judged:
    remarks = links + (f" ({verdict.warning})" if verdict.warning else "")
    return inputs.Judged(request_id, verdict.answer, verdict.grant_keys, remarks)


def _links(call: pb.ToolCall, cwd: str, facts: Facts) -> str:
    remarks = ""
    for path in [] if is_command(call) else paths_of(call):
        real = facts.names(posixpath.join(cwd, path))[-1].encode(errors="replace").decode()
        if (real := workspace_path(real, facts.names(cwd)[-1])) != workspace_path(path, cwd):
            remarks += f" ({path} leads to {real})"
    return remarks
