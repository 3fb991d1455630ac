"""A turn that is under way."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from sandlot import _inputs
from sandlot import v1 as pb
from sandlot._async import runtime
from sandlot._errors import FailedPrecondition

if TYPE_CHECKING:
    from sandlot._async.session import Session

Asked = TypeVar("Asked", pb.PermissionRequest, pb.Question)
Verdict: TypeAlias = "bool | pb.PermissionRequest.Decision.ValueType"
Answers = Sequence[_inputs.Answerable] | None
OnPermission = Callable[[pb.PermissionRequest], runtime.MaybeAwaitable[Verdict]]
OnQuestion = Callable[[pb.Question], runtime.MaybeAwaitable[Answers]]


class Run:
    """Iterate for the turn's events. Leaving cancels nothing, and reading again goes on from there."""

    def __init__(
        self,
        session: "Session",
        turn: pb.Turn,
        on_permission: OnPermission | None,
        on_question: OnQuestion | None,
    ) -> None:
        self.id = turn.id
        self._session = session
        self._on_permission = on_permission
        self._on_question = on_question
        self._cursor = 0
        self._unanswered: pb.Event | None = None
        self._messages: set[str] = set()
        self._ended: pb.Turn | None = None

    def __aiter__(self) -> AsyncIterator[pb.Event]:
        return self._events(skip_deltas=False)

    async def text(self) -> AsyncIterator[str]:
        """What the agent says, as it comes, with a blank line between messages. Sub-agents are left out."""
        speaking = ""
        async for event in self:
            delta = event.item_delta
            if delta.item_id in self._messages:
                yield delta.text if speaking in ("", delta.item_id) else "\n\n" + delta.text
                speaking = delta.item_id

    async def result(self) -> pb.Turn:
        """Waits for the turn's end. A failed turn is returned, not raised: see its `stop_reason`."""
        async for _ in self._events(skip_deltas=True):
            pass
        return await self._session.whole(self._ended or await self._session.turn(self.id))

    async def steer(self, prompt: str) -> pb.Item:
        return await self._session.steer(self.id, prompt)

    async def cancel(self) -> pb.Turn:
        return await self._session.cancel(self.id)

    async def _events(self, *, skip_deltas: bool) -> AsyncGenerator[pb.Event, None]:
        if self._ended:
            return
        await self._call_back()
        watch = self._session.watch(after=self._cursor, turn_id=self.id, skip_deltas=skip_deltas)
        async with aclosing(watch) as events:
            async for event in events:
                self._cursor = event.sequence
                match event.WhichOneof("payload"):
                    case "item_started":
                        item = event.item_started
                        if item.HasField("agent_message") and not item.parent_item_id:
                            self._messages.add(item.id)
                    case "permission_requested" | "question_asked":
                        self._unanswered = event
                    case "tool_requested":
                        runtime.in_background(self._session.call_tool, event.tool_requested)
                    case "turn_ended":
                        self._ended = event.turn_ended
                yield event
                if self._ended:
                    return
                await self._call_back()

    async def _call_back(self) -> None:
        """Is repeated if the reader left, or a callback raised, before the answer was sent."""
        if self._unanswered is None:
            return
        session = self._session
        request, question = self._unanswered.permission_requested, self._unanswered.question_asked
        if (
            self._on_permission
            and request.state == request.PENDING
            and await _is_among(request, session.permission_requests(pending=True))
        ):
            verdict: Verdict = await runtime.settle(self._on_permission(await session.whole(request)))
            decision = request.ALLOW_ONCE if verdict is True else verdict or request.DENY
            with suppress(FailedPrecondition):  # it was closed meanwhile, as the next events show
                await session.resolve(request.id, decision)
        elif (
            self._on_question
            and question.state == question.PENDING
            and await _is_among(question, session.questions(pending=True))
        ):
            question = await session.whole(question)
            answers: Answers = await runtime.settle(self._on_question(question))
            answers = [answers] if isinstance(answers, str) else answers
            with suppress(FailedPrecondition):
                await (session.answer(question, *answers) if answers else session.decline(question))
        self._unanswered = None


async def _is_among(asked: Asked, pending: AsyncIterator[Asked]) -> bool:
    """A run that is read late, or taken up again, replays what was answered long ago."""
    return asked.id in [each.id async for each in pending]
