"""All that is particular to asyncio. `derive_sync.py` makes the blocking client from the other files."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, Generic, TypeAlias, TypeVar

from grpc import ChannelConnectivity, RpcError, aio

from sandlot._retry import Silence

T = TypeVar("T")
Request = TypeVar("Request")

MaybeAwaitable: TypeAlias = T | Awaitable[T]
Unary: TypeAlias = "aio.UnaryUnaryMultiCallable[Request, T]"
Streaming: TypeAlias = "aio.UnaryStreamMultiCallable[Request, T]"

insecure_channel = aio.insecure_channel
secure_channel = aio.secure_channel
sleep = asyncio.sleep
blocking = asyncio.to_thread
_tasks: set[asyncio.Task[None]] = set()  # the event loop does not keep them alive


async def settle(value: MaybeAwaitable[T]) -> T:
    return await value if inspect.isawaitable(value) else value


async def outcome(call: Awaitable[T]) -> T:
    """gRPC swaps a cancellation for one of its own, which an anyio scope would not know, and let through."""
    if not isinstance(call, aio.Call):
        return await call
    waiting = asyncio.ensure_future(call)
    waiting.add_done_callback(lambda done: done.cancelled() or done.exception())  # nobody may be left to ask
    try:
        return await asyncio.shield(waiting)
    finally:
        call.cancel()


async def close(channel: aio.Channel) -> None:
    """gRPC reports the end of a cancelled call a moment later, and fails if its loop has closed by then.

    One more round trip on the connection comes back after those reports.
    """
    with suppress(RpcError, aio.UsageError):
        if channel.get_state() is ChannelConnectivity.READY:
            check: Any = channel.unary_unary("/grpc.health.v1.Health/Check")
            await check(b"", timeout=1)
    await channel.close()


class Reader(Generic[T]):
    """Reads a stream, and gives up on one that is silent for `silence` seconds."""

    def __init__(self, call: "aio.UnaryStreamCall[Any, T]", silence: float | None) -> None:
        self._call = call
        self._silence = silence

    async def read(self) -> T | None:
        try:
            async with asyncio.timeout(self._silence):
                response: Any = await self._call.read()
        except TimeoutError:
            raise Silence from None
        return None if response is aio.EOF else response

    def close(self) -> None:
        self._call.cancel()


async def invoke(function: Callable[[str], Any], argument: str) -> Any:
    """Calls a function, blocking or async, without holding up the event loop."""
    return await settle(await asyncio.to_thread(function, argument))


def in_background(work: Callable[[T], Coroutine[Any, Any, None]], argument: T) -> None:
    _tasks.add(task := asyncio.create_task(work(argument)))
    task.add_done_callback(_tasks.discard)
