"""`sandlot run`: one prompt, followed to its end."""

import json
import sys
from pathlib import Path
from typing import Annotated, Literal

import anyio
import click
from click import BadParameter

import sandlot
from sandlot import v1 as pb
from sandlot_server.cli import options
from sandlot_server.cli.extensions import read_json
from sandlot_server.cli.follow import Manner, follow
from sandlot_server.cli.opening import Opening
from sandlot_server.cli.parsing import Argument, Option
from sandlot_server.cli.screen import Screen, print_json, push_summary
from sandlot_server.cli.settings import Attachments, TurnOptions
from sandlot_server.errors import InvalidArgument, first_cause

MAX_PROMPT_BYTES = 32 << 20


def run(
    *,
    prompt: Annotated[
        str | None, Argument(metavar="PROMPT", help="Read from stdin if it is - or missing.")
    ] = None,
    opening: Opening,
    attach: Attachments = None,
    output_schema: Annotated[
        str | None, Option(metavar="FILE|JSON", help="Print a value that meets this JSON Schema.")
    ] = None,
    output_format: Annotated[
        Literal["json", "yaml"] | None, Option(help="What the agent writes that value in.")
    ] = None,
    push: Annotated[
        str,
        Option(
            metavar="BRANCH",
            callback=options.not_empty,
            help="Push the work, if the turn and its check succeed.",
        ),
    ] = "",
    turn: TurnOptions,
    manner: Manner,
) -> None:
    """Give an agent a prompt, and follow its work.

    The answer goes to stdout and all else to stderr. The exit code is 0 only if the turn completed. Ctrl-C
    cancels the turn. Unless SANDLOT_ADDRESS names a server, an embedded one is started for the run.
    """
    opening.check()
    for path in attach or ():
        path.open("rb").close()  # fails before there is a session to leave behind
    text = _prompt(prompt)
    fields = {"attachments": attach or (), "output_schema": _schema(output_schema), **turn.fields()}
    fields["output_format"] = output_format and output_format.upper()

    async def work() -> int:
        async with opening.open(Path.cwd()) as opened:
            session = opened.session
            after = 0 if opened.is_new else session.info.last_sequence
            try:
                if push:  # before any work is spent on it
                    await session.push(push, validate_only=True)
                started = await session.run(text, **fields)
            except sandlot.SandlotError as error:
                if opened.is_new and not isinstance(error, sandlot.Unavailable):
                    await session.delete()  # made a moment ago, for a turn that was refused
                raise
            opened.introduce(Screen())
            code = await follow(session, started, after, manner, structured=bool(output_schema))
            if push and code:
                Screen().note("Nothing was pushed.", "yellow")
            elif push:
                pushed = await session.push(push)
                if manner.as_json:
                    print_json(pb.Event(session_id=session.id, session_pushed=pushed))
                Screen().note(push_summary(pushed), "green")
            return code

    try:
        raise click.exceptions.Exit(anyio.run(work))
    except BaseExceptionGroup as group:
        raise first_cause(group) from None


def _prompt(argument: str | None) -> str:
    if argument is None and (sys.stdin is None or sys.stdin.isatty()):
        raise BadParameter("give it as an argument, or on stdin.", param_hint="PROMPT")
    if argument not in (None, "-"):
        return argument or ""
    data = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
    if len(data) > MAX_PROMPT_BYTES:
        raise InvalidArgument("BAD_PROMPT", "The prompt is over 32 MiB. Put it in a file in the workspace.")
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise InvalidArgument(
            "BAD_PROMPT", "The prompt on stdin is not UTF-8. For a file, use --attach."
        ) from None


def _schema(argument: str | None) -> str | None:
    if argument is None or argument.lstrip().startswith("{"):
        return argument
    return json.dumps(read_json(Path(argument)))
