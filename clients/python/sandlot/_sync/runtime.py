"""All that is particular to blocking calls. This folder's other files are derived from `_async`."""

import asyncio
import inspect
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeAlias, TypeVar

import grpc

from sandlot._retry import Silence

T = TypeVar("T")
Request = TypeVar("Request")
Arguments = ParamSpec("Arguments")

Unary: TypeAlias = "grpc.UnaryUnaryMultiCallable[Request, T]"
Streaming: TypeAlias = "grpc.UnaryStreamMultiCallable[Request, T]"

insecure_channel = grpc.insecure_channel
secure_channel = grpc.secure_channel
sleep = time.sleep


def blocking(function: Callable[Arguments, T], *args: Arguments.args, **kwargs: Arguments.kwargs) -> T:
    return function(*args, **kwargs)


def settle(value: T) -> T:
    return value


def outcome(value: T) -> T:
    return value


def close(channel: grpc.Channel) -> None:
    channel.close()


class Reader(Generic[T]):
    """Reads a stream, and gives up on one that is silent for `silence` seconds."""

    def __init__(self, call: "grpc._CallIterator[T]", silence: float | None) -> None:
        self._call: Any = call
        self._waiting_since: float | None = None
        self._silent = False
        self._closed = threading.Event()
        if silence is not None:
            # A blocking read takes no timeout, so a thread has to break it.
            threading.Thread(target=self._guard, args=(silence,), name="sandlot-watch", daemon=True).start()

    def read(self) -> T | None:
        self._waiting_since = time.monotonic()
        try:
            return next(self._call, None)
        except grpc.RpcError:
            if self._silent:
                raise Silence from None
            raise
        finally:
            self._waiting_since = None

    def close(self) -> None:
        self._closed.set()
        self._call.cancel()

    def _guard(self, silence: float) -> None:
        while not self._closed.wait(silence / 4):
            since = self._waiting_since
            if since is not None and time.monotonic() - since > silence:
                self._silent = True
                self.close()


def invoke(function: Callable[[str], Any], argument: str) -> Any:
    """Calls a function, blocking or async."""
    result = function(argument)
    return asyncio.run(result) if inspect.iscoroutine(result) else result


def in_background(work: Callable[[T], None], argument: T) -> None:
    threading.Thread(target=work, args=(argument,), name="sandlot-tool", daemon=True).start()
