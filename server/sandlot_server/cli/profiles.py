"""`sandlot profiles`: the profiles of a running server, and their examples."""

from collections.abc import Sequence
from typing import Annotated

from sandlot import v1 as pb
from sandlot_server.cli.options import Json, Server
from sandlot_server.cli.parsing import Argument, Group, Option
from sandlot_server.cli.screen import print_list

app = Group(help="List a server's profiles, and mark turns as examples for them.")


@app.add("list")
def list_profiles(*, as_json: Json = False, server: Server) -> None:
    """List the profiles; --json shows all their settings."""

    def row(it: pb.Profile) -> Sequence[object]:
        return it.id, it.session.agent, it.session.model, it.description

    with server.connect() as client:
        print_list(client.profiles(), ("NAME", "AGENT", "MODEL", "DESCRIPTION"), row, as_json)


@app.add()
def examples(
    *, profile: Annotated[str, Argument(metavar="PROFILE")], as_json: Json = False, server: Server
) -> None:
    """List a profile's examples, marked turns included."""

    def row(it: pb.Example) -> Sequence[object]:
        return it.session_id or "-", it.turn_id or "-", it.prompt[:80]

    with server.connect() as client:
        print_list(client.examples(profile), ("SESSION", "TURN", "PROMPT"), row, as_json)


@app.add()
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
