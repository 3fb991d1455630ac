"""Gets a person's answer to a permission request or a question, or does without one."""

import os
import sys
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import anyio

import sandlot
from sandlot import v1 as pb
from sandlot.aio import Session
from sandlot_server.cli.display import Display
from sandlot_server.cli.screen import Screen

_Request = pb.PermissionRequest
_DECISIONS = {
    "yes": _Request.ALLOW_ONCE,
    "always": _Request.ALLOW_FOR_SESSION,
    "no": _Request.DENY,
    "stop": _Request.DENY_AND_CANCEL,
}


@contextmanager
def keyboard() -> Iterator[int | None]:
    """The terminal, if a person is there to read the questions. Stdin may have held the prompt."""
    try:
        terminal = os.open(os.ttyname(sys.stderr.fileno()), os.O_RDONLY | os.O_NOCTTY)
    except OSError:
        yield None
        return
    try:
        yield terminal
    finally:
        os.close(terminal)


def confirmed(question: str) -> bool:
    """False if nobody is there. `--yes` does not answer it."""
    with keyboard() as terminal:
        if terminal is None:
            return False
        termios.tcflush(terminal, termios.TCIFLUSH)  # what was typed ahead is no answer
        print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
        return os.read(terminal, 1024).strip().lower() in (b"y", b"yes")


def is_open(event: pb.Event) -> bool:
    return event.permission_requested.state == _Request.PENDING or event.HasField("question_asked")


async def open_asks(session: Session) -> list[pb.Event]:
    """The requests and questions that wait, as the events that asked them."""
    requests = [pb.Event(permission_requested=it) async for it in session.permission_requests(pending=True)]
    return requests + [pb.Event(question_asked=it) async for it in session.questions(pending=True)]


def how_to_answer(part: pb.Question.Part) -> str:
    ways = ["Numbers" if part.multiple else "A number"] if part.choices else []
    ways += ["your own words"] if part.free_text else []
    return f"{' or '.join(ways).capitalize()} (Enter declines): "


def read_answer(part: pb.Question.Part, line: str) -> pb.Question.Answer | None:
    labels = {choice.label.casefold(): choice.label for choice in part.choices}
    labels |= {str(number): choice.label for number, choice in enumerate(part.choices, 1)}
    words = [line.casefold()] if line.casefold() in labels else line.casefold().replace(",", " ").split()
    if not (words and all(word in labels for word in words)):
        return pb.Question.Answer(text=line) if part.free_text else None
    if part.multiple or len(words) == 1:
        return pb.Question.Answer(choices=dict.fromkeys(labels[word] for word in words))
    return None


class Dialogue:
    def __init__(
        self, session: Session, screen: Screen, display: Display, terminal: int | None, yes: bool
    ) -> None:
        self._session = session
        self._screen = screen
        self._display = display
        self._terminal = terminal
        self._yes = yes

    async def respond(self, event: pb.Event) -> None:
        """Returns once the event's request or question is closed, here or elsewhere."""
        request, question = event.permission_requested, event.question_asked
        if not is_open(event):
            return
        async with anyio.create_task_group() as tasks:

            async def stop_when_closed() -> None:
                async for later in self._session.watch(after=event.sequence, skip_deltas=True):
                    if (later.permission_resolved.id, later.question_resolved.id) == (
                        request.id,
                        question.id,
                    ):
                        tasks.cancel_scope.cancel()

            if self._terminal is not None:
                tasks.start_soon(stop_when_closed)
            with suppress(sandlot.FailedPrecondition):  # someone else was first
                await (self._decide(request) if request.id else self._answer(question))
            tasks.cancel_scope.cancel()

    async def _decide(self, request: pb.PermissionRequest) -> None:
        if self._yes:
            await self._session.approve(request.id)
            return
        if request.HasField("plan"):
            ask = "Carry it out? [y]es, [n]o WHAT TO CHANGE, [s]top: "
        else:
            ask = "Allow? [y]es, [a]lways, [n]o [REASON], [s]top: "
        while (line := await self._read(ask)) is not None:
            first, _, reason = line.partition(" ")
            first = first.lower().rstrip(",.")
            decision = next((value for name, value in _DECISIONS.items() if first in (name, name[0])), None)
            # A sentence that only starts like consent, such as "a bad idea", is none.
            if decision and not (reason and decision in (_Request.ALLOW_ONCE, _Request.ALLOW_FOR_SESSION)):
                await self._session.resolve(request.id, decision, reason.strip())
                return
        if self._terminal is None:
            self._screen.note("There is no terminal to ask at. Pass --yes, or --allow RULE.", "yellow", "  ")
        await self._session.deny(request.id)

    async def _answer(self, question: pb.Question) -> None:
        answers = []
        for part in (await self._session.whole(question)).parts:
            self._display.question(part)
            if (answer := await self._answer_part(part)) is None:
                if self._terminal is None:
                    self._screen.note(
                        "There is no terminal to ask at, so the agent must decide.", "yellow", "  "
                    )
                await self._session.decline(question)
                return
            answers.append(answer)
        await self._session.answer(question, *answers)

    async def _answer_part(self, part: pb.Question.Part) -> pb.Question.Answer | None:
        while line := await self._read(how_to_answer(part)):
            if answer := read_answer(part, line):
                return answer
        return None

    async def _read(self, prompt: str) -> str | None:
        if self._terminal is None:
            return None
        with suppress(termios.error):
            termios.tcflush(self._terminal, termios.TCIFLUSH)  # what was typed earlier is not an answer
        self._screen.end_line()
        self._screen.fragment(prompt, "yellow")
        await anyio.wait_readable(self._terminal)
        line = os.read(self._terminal, 1 << 16).decode(errors="replace")
        if line.endswith("\n"):
            self._screen.line_was_typed()
        return line.strip() if line else None
