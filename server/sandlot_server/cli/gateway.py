"""`sandlot gateway`: the HTTP front by itself, as a sidecar of a server that has `--http off`."""

import logging
import signal
from pathlib import Path
from typing import Annotated

import anyio

from sandlot import _locations
from sandlot_server.app.logs import configure_logging
from sandlot_server.cli.parsing import Option
from sandlot_server.config import Config, load_config
from sandlot_server.config.address import Address
from sandlot_server.errors import InvalidArgument
from sandlot_server.gateway.run_folder import run_folder
from sandlot_server.gateway.supervisor import run_gateway

_ADDRESS = "HOST:PORT|unix:PATH"


def gateway(
    http: Annotated[
        str, Option(metavar=_ADDRESS, help="Where to serve HTTP.")
    ] = _locations.DEFAULT_HTTP_ADDRESS,
    upstream: Annotated[
        str, Option(metavar=_ADDRESS, help="The server's --listen.")
    ] = _locations.DEFAULT_ADDRESS,
    config: Annotated[
        Path | None,
        Option(envvar="SANDLOT_CONFIG", metavar="FILE", help="The server's config file."),
    ] = None,
) -> None:
    """Run only the HTTP front, for a server with --http off."""
    listen, server, settings = Address.parse(http), Address.parse(upstream), load_config(config)
    if settings.tls and not server.path:
        raise InvalidArgument(
            "BAD_FLAG", "With [tls], the front reaches the server only by a socket. Use --upstream unix:PATH."
        )
    configure_logging("info", str)
    anyio.run(_run, listen, server, settings)


async def _run(listen: Address, server: Address, config: Config) -> None:
    with (
        anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals,
        run_folder() as folder,
    ):
        async with run_gateway(
            listen=listen, upstream=server.path or server, config=config, run_dir=folder, required=True
        ) as url:
            logging.getLogger(__name__).info("serving", extra={"http": url, "upstream": str(server)})
            await anext(signals)
