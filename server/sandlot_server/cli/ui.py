"""`sandlot ui`."""

import json
from typing import Annotated

from click import BadParameter

import sandlot
from sandlot import _locations, _target
from sandlot_server.cli import options, sign_in
from sandlot_server.cli.parsing import Option
from sandlot_server.cli.screen import Screen


def ui(
    *,
    url: Annotated[
        str, Option("--url", metavar="URL", help="The server's HTTP front. [default: the local server's]")
    ] = "",
    read_only: Annotated[bool, Option("--read-only", help="Allow looking only.")] = False,
    admin: Annotated[bool, Option("--admin", help="Allow managing environments and keys too.")] = False,
    session: Annotated[
        str, Option(metavar="ID", callback=options.not_empty, help="Allow only this session.")
    ] = "",
    ttl: Annotated[
        str, Option(metavar="DURATION", help="How long it lasts; 30d at most.")
    ] = f"{sign_in.DEFAULT_HOURS}h",
    server: options.Server,
) -> None:
    """Print a link that signs in to the Inspector."""
    lifetime = options.duration(ttl, "--ttl")
    with server.connect() as client:
        try:
            token = client.create_token(
                sign_in.TOKEN_NAME, read_only=read_only, admin=admin, session_id=session, ttl=lifetime
            )
        except sandlot.FailedPrecondition as error:
            if error.reason != "TOKENS_OFF" or read_only or session:
                raise
            token = None
        url = url.strip() or _local_url(client.address)
    if not url.lower().startswith(("http://", "https://")):
        raise BadParameter(
            "give the address of the server's HTTP front, as http://HOST:PORT. It is known only for a server "
            "that uses this data folder and serves HTTP on a port.",
            param_hint="--url",
        )
    print(sign_in.link(url, token))
    if token:
        Screen().note(f"It expires at {token.expire_time.ToDatetime():%Y-%m-%d %H:%M} UTC.", "dim")


def _local_url(address: str) -> str:
    folder = _locations.data_dir()
    if address != _target.local_address(folder):
        return ""
    return json.loads((folder / _locations.READY_FILE).read_bytes())["http_url"] or ""
