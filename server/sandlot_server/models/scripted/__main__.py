"""`python -m sandlot_server.models.scripted [PORT]` serves the scripted model, and prints its URL."""

from contextlib import suppress

import anyio
import click

from sandlot_server.models.scripted.directives import Script
from sandlot_server.models.scripted.server import serve


@click.command()
@click.argument("port", type=click.IntRange(0, 65535), default=0)
def main(port: int) -> None:
    """Serve the scripted model. Port 0 picks a free one."""

    async def run() -> None:
        async with serve(Script(), port) as url:
            print(url, flush=True)
            await anyio.sleep_forever()

    with suppress(KeyboardInterrupt):
        anyio.run(run)


if __name__ == "__main__":
    main()
