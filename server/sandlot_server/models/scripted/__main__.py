"""`python -m sandlot_server.models.scripted [PORT]` serves the scripted model, and prints its URL."""

from contextlib import suppress
from typing import Annotated

import anyio
import typer

from sandlot_server.models.scripted.directives import Script
from sandlot_server.models.scripted.server import serve


def main(port: Annotated[int, typer.Argument(min=0, max=65535, help="0 picks a free one.")] = 0) -> None:
    async def run() -> None:
        async with serve(Script(), port) as url:
            print(url, flush=True)
            await anyio.sleep_forever()

    with suppress(KeyboardInterrupt):
        anyio.run(run)


if __name__ == "__main__":
    typer.run(main)
