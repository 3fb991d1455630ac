"""One session as the chat sees it: its events shown, its requests put to the person, its state kept."""

import asyncio
import time
from contextlib import aclosing, suppress

import anyio

import sandlot
from sandlot import aio
from sandlot import v1 as pb
from sandlot_server.cli.chat import history
from sandlot_server.cli.chat.page import Page
from sandlot_server.cli.chat.terminal import Terminal
from sandlot_server.cli.dialogue import how_to_answer, is_open, open_asks, read_answer
from sandlot_server.cli.display import Display
from sandlot_server.cli.screen import dollars
from sandlot_server.cli.text import one_line

_MAX_PAST_MESSAGE_CHARS = 8000
_SLICE_SECONDS = 0.005  # of work on events, before the keyboard gets its turn
_Request = pb.PermissionRequest
_DECISIONS = {"y": _Request.ALLOW_ONCE, "a": _Request.ALLOW_FOR_SESSION, "s": _Request.DENY_AND_CANCEL}


class Conversation:
    def __init__(self, session: aio.Session, page: Page, *, yes: bool, verbose: bool) -> None:
        self.session = session
        self.turns: list[str] = []  # the running one, and then those that are queued
        self._page, self._yes = page, yes
        self._display = Display(page, verbose=verbose, prompts=True)
        self._usage = pb.UsageUpdate(session=session.info.usage)
        self._open: dict[str, anyio.CancelScope] = {}
        self._asks: asyncio.Queue[pb.Event] = asyncio.Queue()

    def status(self) -> str:
        info, context = self.session.info, self._usage.context_tokens
        parts = [
            info.agent,
            info.model or "default model",
            info.sandbox.provider,
            "plan mode" if info.mode == info.PLAN else "",
            f"context {context / 1000:,.1f}k" if context else "context -",
            dollars(self._usage.session).replace("-", "cost -"),
        ]
        return one_line(" · ".join(filter(None, parts)))

    def activity(self) -> str:
        if not self.turns:
            return ""
        queued = f", with {len(self.turns) - 1} queued" if len(self.turns) > 1 else ""
        return f"The agent is {'waiting' if self._open else 'working'}{queued}. Enter steers, Esc cancels."

    async def catch_up(self) -> int:
        """Shows the recent past and what waits. Returns the sequence after which to follow."""
        events, after = await history.recent(self.session)
        if events and events[0].sequence > 1:
            self._page.note(f"For what came earlier: sandlot sessions show {self.session.id}", "dim")
        for event in events:
            message = event.item_completed.agent_message
            if len(message.text) > _MAX_PAST_MESSAGE_CHARS:
                message.text = message.text[:_MAX_PAST_MESSAGE_CHARS] + "\n\n(cut short here)"
            if not (is_open(event) or event.HasField("session_updated")):
                self._show(event)
        self.turns = [
            turn.id async for turn in self.session.turns(page_size=1000) if turn.state != turn.ENDED
        ]
        for event in await open_asks(self.session):
            self._show(event)
        return after

    async def follow(self, after: int, terminal: Terminal) -> None:
        async with anyio.create_task_group() as tasks, aclosing(self.session.watch(after=after)) as events:
            tasks.start_soon(self._put_asks, terminal)
            pause_at = 0.0
            async for event in events:
                self._show(await self.session.whole(event) if self._display.needs_whole(event) else event)
                if self._page.is_behind:
                    await self._page.drawn.wait()
                elif time.monotonic() > pause_at:
                    await asyncio.sleep(0.001)
                    pause_at = time.monotonic() + _SLICE_SECONDS

    def _show(self, event: pb.Event) -> None:
        match event.WhichOneof("payload"):
            case "permission_requested" | "question_asked" if is_open(event):
                if _asked(event) not in self._open:  # it is shown when its turn comes, right above the keys
                    self._open[_asked(event)] = anyio.CancelScope()
                    self._asks.put_nowait(event)
                return
            case "permission_resolved" | "question_resolved":
                if scope := self._open.pop(event.permission_resolved.id or event.question_resolved.id, None):
                    scope.cancel()
            case "turn_queued":
                if event.turn_id not in self.turns:
                    self.turns.append(event.turn_id)
                if self.turns[0] != event.turn_id:
                    self._page.note(f"Queued: {one_line(event.turn_queued.prompt)[:200]}", "dim")
            case "turn_started":
                self._page.note("")
            case "turn_ended":
                self.turns = [each for each in self.turns if each != event.turn_id]
            case "session_updated":
                self.session.info = event.session_updated
            case "usage_updated":
                event.usage_updated.context_tokens = (
                    event.usage_updated.context_tokens or self._usage.context_tokens
                )
                self._usage = event.usage_updated
        self._display.show(event)
        if event.item_completed.HasField("agent_message"):
            self._page.end_message()
        self._page.changed.set()

    async def _put_asks(self, terminal: Terminal) -> None:
        while event := await self._asks.get():
            if (scope := self._open.get(_asked(event))) is None:
                continue
            with scope:
                try:
                    with suppress(sandlot.FailedPrecondition):  # someone else was first
                        event = await self.session.whole(event)
                        self._display.show(event)
                        if event.HasField("question_asked"):
                            await self._answer(event.question_asked, terminal)
                        else:
                            await self._decide(event.permission_requested, terminal)
                except sandlot.SandlotError as error:
                    self._page.note(one_line(error.message), "red")

    async def _decide(self, request: pb.PermissionRequest, terminal: Terminal) -> None:
        if self._yes:
            key = "y"
        elif request.HasField("plan"):
            key = await terminal.choose("Carry it out? [y]es [n]o [r]evise it [s]top", "ynrs")
        else:
            what = one_line(request.tool_call.command.line or request.title)
            what = what if len(what) <= 200 else "what is shown above"
            key = await terminal.choose(
                f"Allow {what}? [y]es [a]lways [n]o [r]efuse with a reason [s]top", "yanrs"
            )
        reason = await terminal.read_line("What should it do instead?") if key == "r" else ""
        await self.session.resolve(request.id, _DECISIONS.get(key, _Request.DENY), reason)

    async def _answer(self, question: pb.Question, terminal: Terminal) -> None:
        answers = []
        for part in question.parts:
            self._display.question(part)
            if (answer := await self._answer_part(part, terminal)) is None:
                await self.session.decline(question)
                return
            answers.append(answer)
        await self.session.answer(question, *answers)

    async def _answer_part(self, part: pb.Question.Part, terminal: Terminal) -> pb.Question.Answer | None:
        if 0 < len(part.choices) < 10 and not part.multiple:
            numbers, own = "123456789"[: len(part.choices)], " [o]ther" * part.free_text
            key = await terminal.choose(f"Which? [1-{numbers[-1]}]{own} [d]ecline", f"{numbers}{own[2:3]}d")
            if key != "o":
                return None if key == "d" else pb.Question.Answer(choices=[part.choices[int(key) - 1].label])
        while line := await terminal.read_line(how_to_answer(part)):
            if answer := read_answer(part, line):
                return answer
        return None


def _asked(event: pb.Event) -> str:
    return event.permission_requested.id or event.question_asked.id
