"""Follows a turn at the terminal: shows it, answers it, and cancels it on Ctrl-C."""

import signal
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Annotated

import anyio

from sandlot import aio
from sandlot import v1 as pb
from sandlot_server.cli.dialogue import Dialogue, is_open, keyboard, open_asks
from sandlot_server.cli.display import Display
from sandlot_server.cli.main import FAILED, INTERRUPTED
from sandlot_server.cli.options import Verbose, Yes
from sandlot_server.cli.parsing import Option
from sandlot_server.cli.screen import Screen, print_json
from sandlot_server.cli.text import printable_json

_EXIT_CODES = {pb.Turn.COMPLETED: 0, pb.Turn.CANCELLED: INTERRUPTED}


@dataclass(frozen=True)
class Manner:
    yes: Yes = False
    as_json: Annotated[bool, Option("--json", help="Print the events as JSON, one a line.")] = False
    verbose: Verbose = False


async def follow(session: aio.Session, run: aio.Run, after: int, manner: Manner, *, structured: bool) -> int:
    """Returns the exit code. With `structured`, the value is the answer and the messages are not."""
    screen = Screen()
    display = Display(screen, verbose=manner.verbose, answer=not structured)
    is_behind = after and session.info.state in (pb.Session.RUNNING, pb.Session.WAITING)
    if is_behind:
        screen.note(f"Queued behind another turn. See `sandlot attach {session.id}`.", "yellow")

    async def offer(event: pb.Event) -> None:
        """What another turn waits for is for a person: neither --yes nor a missing terminal decides it."""
        if terminal is not None and is_open(event):
            screen.note("The turn ahead of this one asks:", "yellow")
            display.show(await session.whole(event))
            await Dialogue(session, screen, display, terminal, yes=False).respond(event)

    async def present(event: pb.Event) -> None:
        asks = event.permission_requested.state == pb.PermissionRequest.PENDING
        if manner.as_json:
            print_json(event)
        elif event.turn_ended.output_json:
            screen.result(printable_json((await session.whole(event.turn_ended)).output_json) + "\n")
        if not manner.as_json or (asks and not manner.yes):
            display.show(await session.whole(event) if display.needs_whole(event) else event)
            if (call := event.tool_requested).state == call.PENDING:
                reply = f"sandlot sessions reply {session.id} --request {call.id} OUTPUT"
                screen.note(f"waiting for: {reply}", "yellow", "  ")

    code = INTERRUPTED
    with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals, keyboard() as terminal:
        dialogue = Dialogue(session, screen, display, terminal, manner.yes)
        # The whole session is watched, because an install's progress belongs to no turn.
        async with anyio.create_task_group() as tasks, aclosing(session.watch(after=after)) as events:
            tasks.start_soon(_cancel_on_signal, signals, run, screen, tasks.cancel_scope)
            for event in await open_asks(session) if is_behind else ():
                event.sequence = after
                await offer(event)
            async for event in events:
                if event.turn_id in ("", run.id):
                    await present(event)
                    await dialogue.respond(event)
                else:
                    await offer(event)
                if event.turn_ended.id == run.id:
                    code = _EXIT_CODES.get(event.turn_ended.stop_reason, FAILED)
                    break
            tasks.cancel_scope.cancel()
    screen.end_line()
    return code


async def _cancel_on_signal(
    signals: AsyncIterator[signal.Signals], run: aio.Run, screen: Screen, following: anyio.CancelScope
) -> None:
    await anext(signals)
    screen.note("Cancelling the turn. Ctrl-C again leaves at once.", "yellow")
    async with anyio.create_task_group() as tasks:  # the server may be out of reach
        tasks.start_soon(run.cancel)
        await anext(signals)
        following.cancel()
