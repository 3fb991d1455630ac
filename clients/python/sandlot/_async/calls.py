"""Calls over one channel, with the token, typed errors, retries and paging."""

import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, closing
from typing import IO, Any, Protocol, TypeVar

import grpc

from sandlot._async import runtime
from sandlot._errors import FailedPrecondition, NotFound, SandlotError
from sandlot._retry import Backoff, Silence, typed
from sandlot._target import Target
from sandlot.v1.agent_service_pb2_grpc import AgentServiceStub
from sandlot.v1.environment_service_pb2_grpc import EnvironmentServiceStub
from sandlot.v1.project_service_pb2_grpc import ProjectServiceStub
from sandlot.v1.sandbox_service_pb2_grpc import SandboxServiceStub

ATTEMPT_SECONDS = 120
RETRY_SECONDS = 30
WATCHING_RETRY_SECONDS = 3600  # as long as a turn waits for a server, by default


class _PageRequest(Protocol):
    page_token: str


class _Page(Protocol):
    next_page_token: str


T = TypeVar("T")
Request = TypeVar("Request")
PageRequest = TypeVar("PageRequest", bound=_PageRequest)
Page = TypeVar("Page", bound=_Page)


class Calls:
    def __init__(
        self, target: Target, retry_for: float | None, silence: float, max_request_bytes: int
    ) -> None:
        self.target = target
        self.retry_for = retry_for
        self.silence = silence
        self.max_request_bytes = max_request_bytes
        headers = {
            "authorization": target.token and f"Bearer {target.token}",
            "sandlot-project": target.project,
        }
        self.metadata = tuple((name, value) for name, value in headers.items() if value)
        self._closed = False
        self._readers: weakref.WeakSet[runtime.Reader[Any]] = weakref.WeakSet()
        self._watches = 0  # that have reached the server

        options: list[tuple[str, Any]] = [
            ("grpc.max_send_message_length", max_request_bytes),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 2000),
            ("grpc.use_local_subchannel_pool", 1),
            # Missing heartbeats end a stream. Pings end the dead connection, which the next would reuse.
            ("grpc.keepalive_time_ms", int(silence * 500)),
            ("grpc.keepalive_timeout_ms", int(silence * 500)),
            ("grpc.http2.ping_timeout_ms", int(silence * 500)),
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.enable_http_proxy", int(not target.is_local)),
        ]
        if target.address.startswith("unix:"):
            options.append(("grpc.default_authority", "localhost"))
        if credentials := target.credentials():
            self.channel = runtime.secure_channel(target.address, credentials, options)
        else:
            self.channel = runtime.insecure_channel(target.address, options)
        self.agents = AgentServiceStub(self.channel)
        self.environments = EnvironmentServiceStub(self.channel)
        self.projects = ProjectServiceStub(self.channel)
        self.sandboxes = SandboxServiceStub(self.channel)

    @property
    def patience(self) -> float:
        if self.retry_for is not None:
            return self.retry_for
        return WATCHING_RETRY_SECONDS if self._watches else RETRY_SECONDS

    async def close(self) -> None:
        self._closed = True
        for reader in list(self._readers):
            reader.close()
        await runtime.close(self.channel)

    async def retrying(self, attempt: Callable[[], Awaitable[T]], backoff: Backoff | None = None) -> T:
        """Repeats `attempt`, which must be safe to repeat, while the server is out of reach."""
        backoff = backoff or Backoff(self.patience)
        while True:
            self._check_open()
            try:
                return await runtime.outcome(attempt())
            except grpc.RpcError as failure:
                error = typed(failure, self.target.address)
            except SandlotError as failure:
                error = failure
            await runtime.sleep(backoff.pause_after(error))

    async def unary(
        self,
        method: "runtime.Unary[Request, T]",
        request: Request,
        *,
        timeout: float | None = ATTEMPT_SECONDS,
        backoff: Backoff | None = None,
    ) -> T:
        return await self.retrying(lambda: method(request, metadata=self.metadata, timeout=timeout), backoff)

    async def once(self, method: "runtime.Unary[Request, T]", request: Request) -> T:
        """For a call that is not safe to repeat. A read just before it sits out a restart."""
        return await self.unary(method, request, timeout=None, backoff=Backoff(0))

    async def delete(self, method: "runtime.Unary[Request, T]", request: Request) -> None:
        backoff = Backoff(self.patience)
        try:
            await self.unary(method, request, backoff=backoff)
        except NotFound:
            if not backoff.retried:  # else an earlier attempt arrived, and its reply was lost
                raise

    async def pages(
        self,
        method: "runtime.Unary[PageRequest, Page]",
        request: PageRequest,
        *,
        timeout: float | None = ATTEMPT_SECONDS,
    ) -> AsyncIterator[Page]:
        while True:
            page = await self.unary(method, request, timeout=timeout)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    async def stream(
        self, method: "runtime.Streaming[Request, T]", request: Request, *, heartbeats: bool = False
    ) -> AsyncGenerator[T, None]:
        """One attempt at a stream."""
        self._check_open()
        call = method(request, metadata=self.metadata)
        with closing(runtime.Reader(call, self.silence if heartbeats else None)) as reader:
            self._readers.add(reader)
            try:
                while (response := await reader.read()) is not None:
                    yield response
            except (grpc.RpcError, Silence) as failure:
                raise typed(failure, self.target.address) from None

    async def resuming(
        self, method: "runtime.Streaming[Request, T]", request: Request, *, heartbeats: bool = False
    ) -> AsyncGenerator[T, None]:
        """A stream that is opened again if it breaks. The caller keeps the cursor in `request` up to date."""
        backoff, is_watching = Backoff(self.patience), False
        try:
            while True:
                try:
                    async with aclosing(self.stream(method, request, heartbeats=heartbeats)) as responses:
                        async for response in responses:
                            if heartbeats and not is_watching:
                                is_watching, self._watches = True, self._watches + 1
                            backoff = Backoff(self.patience)
                            yield response
                    return
                except SandlotError as error:
                    await runtime.sleep(backoff.pause_after(error))
        finally:
            self._watches -= is_watching

    async def download(
        self,
        method: "runtime.Streaming[Request, Any]",
        request: Request,
        file: IO[bytes],
        on_progress: Callable[[int], object] = lambda _: None,
    ) -> None:
        """Fills a file, from its start, with a stream of `HttpBody`."""

        async def attempt() -> None:
            file.seek(0)
            file.truncate()
            async for body in self.stream(method, request):
                file.write(body.data)
                on_progress(file.tell())

        await self.retrying(attempt)

    def _check_open(self) -> None:
        if self._closed:
            raise FailedPrecondition("CLIENT_CLOSED", "The client is closed. Use it inside its `with` block.")
