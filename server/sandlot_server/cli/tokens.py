"""`sandlot tokens`."""

from typing import Annotated

from sandlot_server.cli import options
from sandlot_server.cli.parsing import Group, Option
from sandlot_server.cli.screen import Screen, print_json

app = Group(help="Make tokens with fewer rights.")


@app.add()
def create(
    *,
    name: Annotated[str, Option("--name", metavar="NAME", help="Its decisions are logged under this.")] = "",
    read_only: Annotated[bool, Option("--read-only", help="Allow only calls that change nothing.")] = False,
    session: Annotated[
        str, Option(metavar="ID", callback=options.not_empty, help="Allow only calls about this session.")
    ] = "",
    ttl: Annotated[str, Option(metavar="DURATION", help="How long it lasts; 30d at most.")] = "1h",
    as_json: options.Json = False,
    server: options.Server,
) -> None:
    """Print a new token, to hand to a browser or another service."""
    with server.connect() as client:
        lifetime = options.duration(ttl, "--ttl")
        token = client.create_token(name, read_only=read_only, session_id=session, ttl=lifetime)
    if as_json:
        print_json(token)
        return
    print(token.secret)
    Screen().note(f"It expires at {token.expire_time.ToDatetime():%Y-%m-%d %H:%M} UTC.", "dim")
