"""`sandlot chat` and `sandlot attach`: a conversation with a session, at a terminal."""

import sys
from pathlib import Path
from typing import Annotated

import anyio
import click

from sandlot_server.cli import options
from sandlot_server.cli.chat.chat import Chat, Habits
from sandlot_server.cli.isolation import SandboxOptions
from sandlot_server.cli.opening import Opening, Place
from sandlot_server.cli.parsing import Argument
from sandlot_server.cli.repository import RepositoryOptions
from sandlot_server.cli.screen import Screen, ago, print_table
from sandlot_server.cli.sessions.finding import listed
from sandlot_server.cli.settings import Attachments, SessionOptions, TurnOptions
from sandlot_server.errors import FailedPrecondition, first_cause


def chat(
    *,
    prompt: Annotated[str, Argument(metavar="[PROMPT]", help="The first message.")] = "",
    opening: Opening,
    attach: Attachments = None,
    turn: TurnOptions,
    yes: options.Yes = False,
    verbose: options.Verbose = False,
) -> None:
    """Talk with an agent. `/help` lists the keys and the commands.

    Unless SANDLOT_ADDRESS names a server, an embedded one is started for the chat.
    """
    opening.check()
    _need_terminal()
    _talk(opening, Habits(turn.fields(), yes, verbose), prompt, attach or [], may_join=False)


def attach(
    *,
    session_id: Annotated[str, Argument(metavar="[SESSION]")] = "",
    verbose: options.Verbose = False,
    server: options.Server,
) -> None:
    """Join a session: see it, answer it and talk to it. Leaving does not stop its work.

    With no session, pick one of those that wait.
    """
    _need_terminal()
    place = Place(RepositoryOptions(), session_id=session_id or _pick(server))
    opening = Opening(SessionOptions(), place, SandboxOptions(), server)
    _talk(opening, Habits({}, False, verbose), "", [], may_join=True)


def _talk(opening: Opening, habits: Habits, prompt: str, files: list[Path], *, may_join: bool) -> None:
    async def work() -> None:
        async with opening.open(Path.cwd(), may_join=may_join) as opened:
            session = await Chat(opened, habits, files).run(prompt)
            if opened.is_new and opened.keeper and not await anext(session.turns(page_size=1), None):
                await session.delete()  # or --continue would take it up
            else:
                Screen().note(f"To come back: sandlot attach {session.id}", "dim")

    try:
        anyio.run(work)
    except BaseExceptionGroup as group:
        raise first_cause(group) from None


def _pick(server: options.Server) -> str:
    waiting = [it for it in listed(server, state="WAITING") if it.waiting]
    if not waiting:
        raise FailedPrecondition("NONE_OPEN", "No session waits. Name one from `sandlot sessions list`.")
    rows = [
        (n, it.info.id, ago(it.info.update_time), it.title, it.waiting) for n, it in enumerate(waiting, 1)
    ]
    print_table([("", "SESSION", "SINCE", "TITLE", "WAITING"), *rows], (3, 4))
    number: int = click.prompt("Which one", default=1, type=click.IntRange(1, len(waiting)))
    return waiting[number - 1].info.id


def _need_terminal() -> None:
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise click.UsageError("this needs a terminal. In a script, use `sandlot run`.")
