"""Each test runs on the blocking client, and on the asyncio one behind a blocking front."""

import inspect
from collections.abc import AsyncIterable
from contextlib import ExitStack

import pytest
from anyio.from_thread import start_blocking_portal

import sandlot
from sandlot import aio

_END = object()


class Blocking:
    def __init__(self, portal, inner):
        self._portal, self._inner = portal, inner

    def _run(self, function, *args, **kwargs):
        async def call():
            result = function(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        result = self._portal.call(call)
        handles = AsyncIterable, aio.Client, aio.Session, aio.Sandbox, aio.Process
        return Blocking(self._portal, result) if isinstance(result, handles) else result

    def __getattr__(self, name):
        value = getattr(self._inner, name)
        return (lambda *args, **kwargs: self._run(value, *args, **kwargs)) if callable(value) else value

    def __iter__(self):
        return self._run(aiter, self._inner)

    def __next__(self):
        if (value := self._run(anext, self._inner, _END)) is _END:
            raise StopIteration
        return value


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request):
    with ExitStack() as stack:
        module = sandlot
        if request.param == "asyncio":
            module = Blocking(stack.enter_context(start_blocking_portal()), aio)

        def connect(server, **options):
            client = module.connect(**{"address": server.address, "token": server.token, **options})
            stack.callback(client.close)
            return client

        yield connect


@pytest.fixture
def client(connect, server):
    return connect(server)
