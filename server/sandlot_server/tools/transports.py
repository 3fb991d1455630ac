"""The two ways to a session's MCP server. Both start from the sandbox, and reach only what it can."""

import dataclasses
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import anyio
import httpcore2
import httpx2
import mcp_types as types
from anyio.abc import ByteStream
from anyio.streams.stapled import StapledByteStream
from httpcore2._backends.anyio import AnyIOStream
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage

from sandlot import v1 as pb
from sandlot_server.agents.contract import Garbage
from sandlot_server.agents.json_lines import JsonLines
from sandlot_server.config.certificates import tls_context
from sandlot_server.config.proxies import proxy_for
from sandlot_server.errors import SandlotError
from sandlot_server.models.streams import HUNG_UP
from sandlot_server.sandboxes.contract import Command, Process, Sandbox
from sandlot_server.sandboxes.hosts import HostPattern

_STDERR_TAIL = 500
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_TUNNEL = (
    'command -v bash >/dev/null || exec nc "$0" "$1"; '
    """exec bash -c 'exec 3<>"/dev/tcp/$0/$1" || exit; cat <&0 >&3 & exec cat <&3' "$0" "$1\""""
)


class Unreachable(Exception):
    """Its text is the cause, for a notice."""


@dataclasses.dataclass(frozen=True)
class Surroundings:
    sandbox: Sandbox
    record: pb.Sandbox
    provider: pb.Provider
    command: Command  # with the session's variables and HOME
    max_line_bytes: int
    environ: Mapping[str, str]  # the server's
    mask: Callable[[str], str]

    @property
    def has_our_network(self) -> bool:
        provider = self.provider
        is_a_process_here = provider.local_workspace and not provider.images
        return self.record.network == pb.Sandbox.OPEN and (is_a_process_here or provider.no_native_programs)


@asynccontextmanager
async def _running(place: Surroundings, **changes: Any) -> AsyncIterator[Process]:
    with anyio.CancelScope(shield=True):  # or a stop could lose sight of it
        process = await place.sandbox.spawn(dataclasses.replace(place.command, **changes))
    try:
        yield process
    finally:
        with anyio.CancelScope(shield=True):
            await process.aclose()


@asynccontextmanager
async def over_stdio(server: pb.McpServer, place: Surroundings) -> AsyncIterator[Any]:
    """Gives the streams that the MCP package takes. Raises Unreachable when the program ends."""
    to_client, incoming = anyio.create_memory_object_stream[SessionMessage | Exception]()
    outgoing, from_client = anyio.create_memory_object_stream[SessionMessage]()
    stderr, stderr_ended = bytearray(), anyio.Event()

    async def read_stderr() -> None:
        async for data in process.stderr:
            stderr[:] = (stderr + data)[-16 * _STDERR_TAIL :]  # so that a secret at the edge is masked whole
        stderr_ended.set()

    async def watch_exit() -> None:
        await process.wait()
        await process.kill()  # children that hold its pipes would keep its output from ending

    async def read() -> None:
        with suppress(*HUNG_UP):
            while True:
                for message in await lines.receive():
                    with suppress(ValueError):  # many servers also print text for people
                        if not isinstance(message, Garbage):
                            parsed = types.jsonrpc_message_adapter.validate_python(message)
                            await to_client.send(SessionMessage(parsed))
        how = "it closed its output"
        with anyio.move_on_after(2):
            how = f"it exited with code {await process.wait()}"
            await stderr_ended.wait()
        said = place.mask(stderr.decode(errors="replace")).strip()[-_STDERR_TAIL:]
        raise Unreachable(f"{how}: {said}" if said else how)

    async def write() -> None:
        async for each in from_client:
            with suppress(*HUNG_UP):  # `read` reports its end
                await lines.send(each.message.model_dump(mode="json", by_alias=True, exclude_unset=True))

    env = {**place.command.env, **server.env}
    with to_client, incoming, outgoing, from_client:
        async with (
            _running(place, argv=server.command, env=env) as process,
            anyio.create_task_group() as tasks,
        ):
            lines = JsonLines(process, place.max_line_bytes)
            for work in (read_stderr, watch_exit, read, write):
                tasks.start_soon(work)
            yield incoming, outgoing
            tasks.cancel_scope.cancel()


@asynccontextmanager
async def over_http(server: pb.McpServer, place: Surroundings) -> AsyncIterator[Any]:
    async def refuse_failure(response: httpx2.Response) -> None:
        """The MCP package would not say which status it was."""
        status = response.status_code
        if response.request.method == "POST" and (status in (401, 403, 405, 407) or status > 500):
            raise Unreachable(f"it answered {status} {response.reason_phrase}")

    tls = await anyio.to_thread.run_sync(tls_context, place.environ)
    async with AsyncExitStack() as stack:
        client = httpx2.AsyncClient(
            transport=_Transport(tls, _proxy_for(server.url, place), _Network(place)),
            headers={name.encode(): value.encode() for name, value in server.headers.items()},
            timeout=None,
            trust_env=False,
            event_hooks={"response": [refuse_failure]},
        )
        await stack.enter_async_context(client)
        limit = place.max_line_bytes
        yield await stack.enter_async_context(
            streamable_http_client(server.url, http_client=client, max_sse_event_size=limit)
        )


def _proxy_for(url: str, place: Surroundings) -> httpx2.Proxy | None:
    """The one that a program in the sandbox would use."""
    parts, env = urlsplit(url), {**(place.environ if place.has_our_network else {}), **place.command.env}
    host, port = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
    # A loopback address is the sandbox's own, unless its allow-list names it.
    is_listed = any(HostPattern.parse(each).allows(host, port) for each in place.record.allowed_hosts)
    proxy = env["http_proxy"] if is_listed else proxy_for(parts.scheme, host, port, env)
    return httpx2.Proxy(proxy) if proxy else None


class _Transport(httpx2.AsyncHTTPTransport):
    def __init__(self, tls: ssl.SSLContext, proxy: httpx2.Proxy | None, network: "_Network") -> None:
        super().__init__(verify=tls, proxy=proxy, trust_env=False)
        self._pool._network_backend = network  # for which httpx has no argument


class _Network(httpcore2.AsyncNetworkBackend):
    def __init__(self, place: Surroundings) -> None:
        self._place = place

    async def connect_tcp(self, host: str, port: int, *_: Any, **__: Any) -> httpcore2.AsyncNetworkStream:
        place = self._place
        try:
            return AnyIOStream(await self._connect(host, port))
        except (OSError, SandlotError) as error:
            cause = f"no connection to {host}:{port}: {error.__cause__ or error}"
            if place.record.network != pb.Sandbox.OPEN:
                cause += ". Under the sandbox's network rule, that address is inside the sandbox"
            raise Unreachable(cause) from None

    async def _connect(self, host: str, port: int) -> ByteStream:
        place = self._place
        if place.has_our_network:
            return await anyio.connect_tcp(host, port)
        if host in _LOOPBACK:
            return await place.sandbox.dial(port)
        command = dataclasses.replace(place.command, argv=["sh", "-c", _TUNNEL, host, str(port)])
        with anyio.CancelScope(shield=True):
            process = await place.sandbox.spawn(command)
        return _Tunnel(process)


class _Tunnel(StapledByteStream):
    """A connection that a program in the sandbox makes for us."""

    def __init__(self, process: Process) -> None:
        super().__init__(process.stdin, process.stdout)
        self._process = process

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._process.aclose()
