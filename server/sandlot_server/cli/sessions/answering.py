"""The commands that answer what an agent waits for."""

from typing import Annotated

from click import BadParameter

import sandlot
from sandlot import v1 as pb
from sandlot_server.cli.options import Server, not_empty
from sandlot_server.cli.parsing import Argument, Option
from sandlot_server.cli.sessions.finding import SessionId, only, opened
from sandlot_server.cli.text import one_line

RequestId = Annotated[
    str | None, Argument(metavar="REQUEST", callback=not_empty, help="If missing, the only one pending.")
]
OnBehalfOf = Annotated[str, Option("--on-behalf-of", metavar="NAME", help="For whom you answer.")]


def approve(
    *,
    session_id: SessionId,
    request_id: RequestId = None,
    for_session: Annotated[
        bool, Option("--for-session", help="Allow the same for the rest of the session.")
    ] = False,
    updated_input: Annotated[
        str | None, Option("--input", metavar="JSON", help="Run the call with this input instead.")
    ] = None,
    on_behalf_of: OnBehalfOf = "",
    server: Server,
) -> None:
    """Allow what the agent asks to do."""
    with opened(server, session_id) as session:
        request = session.approve(
            request_id or _pending_request(session),
            for_session=for_session,
            updated_input=updated_input,
            on_behalf_of=on_behalf_of,
        )
    print(f"Allowed: {one_line(request.title)}")


def deny(
    *,
    session_id: SessionId,
    request_id: RequestId = None,
    message: Annotated[
        str, Option("--message", "-m", metavar="TEXT", help="The reason, for the model.")
    ] = "",
    cancel: Annotated[bool, Option("--cancel", help="Cancel the turn too.")] = False,
    on_behalf_of: OnBehalfOf = "",
    server: Server,
) -> None:
    """Refuse what the agent asks to do."""
    with opened(server, session_id) as session:
        request = session.deny(
            request_id or _pending_request(session), message, cancel=cancel, on_behalf_of=on_behalf_of
        )
    print(f"Denied: {one_line(request.title)}")


def answer(
    *,
    session_id: SessionId,
    answers: Annotated[
        list[str] | None,
        Argument(metavar="ANSWER", help="One a part: a choice, choices with commas, or your own words."),
    ] = None,
    question_id: Annotated[
        str | None, Option("--question", metavar="ID", help="If several are pending.")
    ] = None,
    decline: Annotated[bool, Option("--decline", help="Let the agent go on without an answer.")] = False,
    server: Server,
) -> None:
    """Answer the agent's question."""
    if bool(answers) == decline:
        raise BadParameter("give either the answers or --decline.")
    with opened(server, session_id) as session:
        questions = {q.id: q for q in session.questions(pending=not question_id)}
        question_id = question_id or only(list(questions), "pending question", session)
        question = questions.get(question_id) or pb.Question(id=question_id)
        if answers:
            parts = dict(enumerate(question.parts))
            session.answer(question, *(_choices(text, parts.get(at)) for at, text in enumerate(answers)))
        else:
            session.decline(question)
    print("Declined." if decline else "Answered.")


def reply(
    *,
    session_id: SessionId,
    output: Annotated[str, Argument(metavar="OUTPUT", help="What the model is given.")],
    request_id: Annotated[
        str | None, Option("--request", metavar="ID", help="If several are pending.")
    ] = None,
    error: Annotated[bool, Option("--error", help="The tool failed, and OUTPUT says why.")] = False,
    server: Server,
) -> None:
    """Give the result of a call to one of your own tools."""
    with opened(server, session_id) as session:
        pending = [call.id for call in session.tool_requests(pending=True)]
        call = session.answer_tool(
            request_id or only(pending, "pending call", session), output, is_error=error
        )
    print(f"Answered: {call.name}")


def _choices(text: str, part: pb.Question.Part | None) -> str | list[str]:
    """A comma parts choices, unless it is a label's own."""
    if part and part.multiple and all(text.casefold() != each.label.casefold() for each in part.choices):
        return [word.strip() for word in text.split(",")]
    return text


def _pending_request(session: sandlot.Session) -> str:
    return only([r.id for r in session.permission_requests(pending=True)], "pending request", session)
