"""`sandlot profiles`: the profiles of a running server, and their examples."""

from collections.abc import Sequence
from typing import Annotated

import typer
from typer import Argument, Option

from sandlot import v1 as pb
from sandlot_server.cli.options import Json, Server, with_groups
from sandlot_server.cli.screen import print_list

app = typer.Typer(help="List a server's profiles, and mark turns as examples for them.")


@app.command("list")
@with_groups
def list_profiles(*, as_json: Json = False, server: Server) -> None:
    """List the profiles; --json shows all their settings."""

    def row(it: pb.Profile) -> Sequence[object]:
        return it.id, it.session.agent, it.session.model, it.description

    with server.connect() as client:
        print_list(client.profiles(), ("NAME", "AGENT", "MODEL", "DESCRIPTION"), row, as_json)


@app.command()
@with_groups
def examples(
    *, profile: Annotated[str, Argument(metavar="PROFILE")], as_json: Json = False, server: Server
) -> None:
    """List a profile's examples, marked turns included."""

    def row(it: pb.Example) -> Sequence[object]:
        return it.session_id or "-", it.turn_id or "-", it.prompt[:80]

    with server.connect() as client:
        print_list(client.examples(profile), ("SESSION", "TURN", "PROMPT"), row, as_json)


@app.command()
@with_groups
def mark(
    *,
    session_id: Annotated[str, Argument(metavar="SESSION")],
    turn_id: Annotated[str, Argument(metavar="TURN")],
    remove: Annotated[bool, Option("--remove", help="Take the mark back.")] = False,
    server: Server,
) -> None:
    """Make a turn an example for its session's profile."""
    with server.connect() as client:
        client.session(session_id).mark(turn_id, remove=remove)
