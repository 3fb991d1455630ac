"""`sandlot keys`."""

from collections.abc import Sequence
from typing import Annotated, Literal

from sandlot import v1 as pb
from sandlot_server.cli.options import Json, Server, duration, not_empty
from sandlot_server.cli.parsing import Argument, Group, Option
from sandlot_server.cli.screen import Screen, ago, print_json, print_list, word

app = Group(help="Make and revoke a project's keys.")


@app.add()
def create(
    *,
    role: Annotated[Literal["viewer", "approver", "developer", "admin"], Option(help="What it may do.")],
    key_id: Annotated[
        str | None, Option("--id", metavar="ID", help="Its spend is reported under this.")
    ] = None,
    name: Annotated[str, Option("--name", metavar="NAME", help="Its decisions are logged under this.")] = "",
    ttl: Annotated[str, Option(metavar="DURATION", callback=not_empty, help="How long it lasts.")] = "",
    as_json: Json = False,
    server: Server,
) -> None:
    """Print a new key's secret, which cannot be shown again."""
    with server.connect() as client:
        key = client.create_key(
            role.upper(), id=key_id, name=name, ttl=duration(ttl, "--ttl") if ttl else None
        )
    if as_json:
        print_json(key)
        return
    print(key.secret)
    Screen().note(f"That is the key {key.id} of the project {key.project}.", "dim")


@app.add("list")
def list_keys(*, as_json: Json = False, server: Server) -> None:
    """List keys."""

    def row(it: pb.Key) -> Sequence[object]:
        expires = f"{it.expire_time.ToDatetime():%Y-%m-%d}" if it.HasField("expire_time") else "never"
        return it.project, it.id, it.name, word(it, "role"), ago(it.last_use_time), expires

    with server.connect() as client:
        print_list(client.keys(), ("PROJECT", "ID", "NAME", "ROLE", "LAST USE", "EXPIRES"), row, as_json)


@app.add()
def delete(*, key_id: Annotated[str, Argument(metavar="KEY")], server: Server) -> None:
    """Revoke a key, with its open streams and the tokens that were made from it."""
    with server.connect() as client:
        client.delete_key(key_id)
