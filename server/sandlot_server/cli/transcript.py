"""A session as seen by someone who did not start its turns."""

import sys

import sandlot
from sandlot import v1 as pb
from sandlot_server.cli.display import Display
from sandlot_server.cli.screen import Screen


class Transcript:
    """Shows events on stdout, with the command that answers each open request."""

    def __init__(self, session: sandlot.Session, verbose: bool) -> None:
        self._session = session
        self._screen = Screen(notes=sys.stdout)
        self._display = Display(self._screen, verbose=verbose, prompts=True)
        self._history_end = session.info.last_sequence
        self._pending = {request.id for request in session.permission_requests(pending=True)}
        self._pending |= {question.id for question in session.questions(pending=True)}
        self._pending |= {call.id for call in session.tool_requests(pending=True)}

    def show(self, event: pb.Event) -> None:
        if self._display.needs_whole(event):
            event = self._session.whole(event)
        request, question, call = event.permission_requested, event.question_asked, event.tool_requested
        if event.HasField("turn_started"):
            self._screen.note(f"\nTurn {event.turn_id}", "dim")
        self._display.show(event)
        for part in question.parts:
            self._display.question(part)
        if event.sequence > self._history_end or (request.id or question.id or call.id) in self._pending:
            if request.state == request.PENDING:
                self._hint(f"approve|deny {event.session_id} {request.id}")
            elif question.state == question.PENDING:
                self._hint(f"answer {event.session_id} --question {question.id} ANSWER")
            elif call.state == call.PENDING:
                self._hint(f"reply {event.session_id} --request {call.id} OUTPUT")

    def _hint(self, arguments: str) -> None:
        self._screen.note(f"waiting for: sandlot sessions {arguments}", "yellow", "  ")
        self._screen.note(f"or, to answer by a key: sandlot attach {self._session.id}", "dim", "  ")
