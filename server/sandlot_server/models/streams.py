import asyncio
import contextlib
import socket
from collections.abc import Callable

import anyio
from anyio.abc import ByteStream, SocketStream

HUNG_UP = (anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.EndOfStream, OSError)


async def splice(client: ByteStream, server: ByteStream) -> None:
    """Copies both ways, until the server has said all or either side breaks."""

    async def upload() -> None:
        with contextlib.suppress(*HUNG_UP):  # the server may have answered without reading it all
            try:
                async for chunk in client:
                    await server.send(chunk)
            finally:
                with contextlib.suppress(RuntimeError):  # TLS cannot close one way only
                    await server.send_eof()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(upload)
        with contextlib.suppress(*HUNG_UP):
            async for chunk in server:
                await client.send(chunk)
        tasks.cancel_scope.cancel()


async def serve_http(server: Callable[[], asyncio.BaseProtocol], client: ByteStream) -> None:
    ours, theirs = socket.socketpair()  # aiohttp serves only sockets
    # Not a UNIXSocketStream, whose wait for data raises in the event loop if it is cancelled as data comes.
    async with await SocketStream.from_socket(ours) as stream:
        await asyncio.get_running_loop().connect_accepted_socket(server, theirs)
        await splice(client, stream)
