"""The commands that change a session or its running turn."""

from typing import Annotated

from click import BadParameter

import sandlot
from sandlot_server.cli import kept
from sandlot_server.cli.options import Server, not_empty
from sandlot_server.cli.parsing import Argument, Option
from sandlot_server.cli.screen import word
from sandlot_server.cli.sessions.finding import SessionId, only, opened
from sandlot_server.cli.settings import BudgetOptions, SessionOptions
from sandlot_server.cli.text import printable
from sandlot_server.errors import FailedPrecondition

TurnId = Annotated[
    str | None, Option("--turn", metavar="ID", callback=not_empty, help="Instead of the running turn.")
]


def steer(
    *,
    session_id: SessionId,
    prompt: Annotated[str, Argument(metavar="PROMPT")],
    turn: TurnId = None,
    server: Server,
) -> None:
    """Add a message to the running turn."""
    with opened(server, session_id) as session:
        item = session.steer(turn or _running_turn(session), prompt)
    print(f"Steered turn {item.turn_id}.")


def cancel(*, session_id: SessionId, turn: TurnId = None, server: Server) -> None:
    """Cancel the running turn."""
    with opened(server, session_id) as session:
        found = session.cancel(turn or _running_turn(session))
    over = found.state == found.ENDED
    print(
        f"Turn {found.id} has ended: {word(found, 'stop_reason')}."
        if over
        else f"Cancelling turn {found.id}."
    )


def suspend(*, session_id: SessionId, server: Server) -> None:
    """Cancel the turns and stop the agent. The next turn wakes it."""
    with opened(server, session_id) as session:
        print(f"Suspended {session.suspend().id}.")


def update(*, session_id: SessionId, settings: SessionOptions, budget: BudgetOptions, server: Server) -> None:
    """Change settings, or swap the agent. A budget here bounds all turns together."""
    changes = settings.settings()
    if bounds := budget.budget():
        changes["budget"] = bounds
    if not (changes or settings.agent):
        raise BadParameter("there is nothing to change. See `sandlot sessions update --help`.")
    with opened(server, session_id) as session:
        session.update(agent=settings.agent, join=True, **changes)
        if off := settings.turned_off(session.info):
            session.update(**off)
        print(f"Updated {session.id}.")


def compact(
    *,
    session_id: SessionId,
    instructions: Annotated[str, Argument(metavar="[INSTRUCTIONS]", help="What the summary must keep.")] = "",
    server: Server,
) -> None:
    """Replace the agent's context by its own summary, and print that."""
    with opened(server, session_id) as session:
        turn = session.compact(instructions).result()
    if turn.stop_reason != turn.COMPLETED:
        cause = f"The context stays as it was: turn {turn.id} ended as {word(turn, 'stop_reason')}."
        raise FailedPrecondition("NOT_COMPACTED", f"{cause} {turn.error.message}".rstrip())
    print(printable(turn.output_text))


def delete(*, session_ids: Annotated[list[str], Argument(metavar="SESSION")], server: Server) -> None:
    """Erase sessions. A workspace that you supplied is left as it is."""
    for session_id in session_ids[1:]:  # a wrong name among them deletes nothing
        if server.address or not kept.holding(session_id):
            with opened(server, session_id):
                pass
    for session_id in dict.fromkeys(session_ids):
        with opened(server, session_id) as session:
            session.delete()
            print(f"Deleted {session.id}.")


def _running_turn(session: sandlot.Session) -> str:
    return only(
        [turn.id for turn in session.turns() if turn.state != turn.ENDED][:1], "running turn", session
    )
