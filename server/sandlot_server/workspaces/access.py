"""How the processes of a sandbox reach the outside, and what their session is told of its rules."""

import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field

import anyio

from sandlot import v1 as pb
from sandlot_server.config.schema import MIB
from sandlot_server.models.proxy import AllowListProxy
from sandlot_server.sandboxes.commands import LOOPBACK_NAMES
from sandlot_server.sandboxes.contract import Sandbox
from sandlot_server.sandboxes.hosts import HostPattern
from sandlot_server.sandboxes.tasks import in_background

Notify = Callable[[pb.Notice], None]

_MEMORY_CHECK_SECONDS = 0.5


@dataclass(frozen=True)
class Access:
    env: Mapping[str, str] = field(default_factory=dict)


@contextlib.asynccontextmanager
async def grant_access(
    sandbox: Sandbox,
    record: pb.Sandbox,
    notify: Notify,
    environ: Mapping[str, str],
) -> AsyncIterator[Access]:
    async with contextlib.AsyncExitStack() as stack:
        env = {}
        if record.network == pb.Sandbox.ALLOW_LIST:
            port = await stack.enter_async_context(sandbox.expose(_proxy(record, notify).serve))
            url = f"http://127.0.0.1:{port}"
            env = {"http_proxy": url, "https_proxy": url, "no_proxy": LOOPBACK_NAMES}
            env |= {name.upper(): value for name, value in env.items()} | {"NODE_USE_ENV_PROXY": "1"}
        if record.limits.memory_bytes:
            await stack.enter_async_context(_report_memory_kills(sandbox, record, notify))
        yield Access(env)


def login_warning(record: pb.Sandbox) -> pb.Notice:
    message = "The session has no endpoint, so any login or key that its agent uses is inside the sandbox."
    if record.network == pb.Sandbox.MODEL_ONLY:
        message += (
            " With the network rule MODEL_ONLY it can reach no model: name an endpoint, or use ALLOW_LIST."
        )
    return pb.Notice(kind=pb.Notice.WARNING, message=message)


def _proxy(record: pb.Sandbox, notify: Notify) -> AllowListProxy:
    patterns = [HostPattern.parse(host) for host in record.allowed_hosts]
    return AllowListProxy(
        lambda host, port: any(pattern.allows(host, port) for pattern in patterns),
        lambda message: notify(pb.Notice(kind=pb.Notice.NETWORK_DENIED, message=message)),
    )


@contextlib.asynccontextmanager
async def _report_memory_kills(sandbox: Sandbox, record: pb.Sandbox, notify: Notify) -> AsyncIterator[None]:
    known = await sandbox.memory_kills()
    message = (
        f"A process was killed at the sandbox's memory limit of {record.limits.memory_bytes // MIB} MiB. "
        "If it needs more, use a sandbox with a higher limits.memory_bytes."
    )

    async def check() -> None:
        nonlocal known
        if (kills := await sandbox.memory_kills()) > known:
            known = kills
            notify(pb.Notice(kind=pb.Notice.OUT_OF_MEMORY, message=message))

    async def keep_checking() -> None:
        while True:
            await anyio.sleep(_MEMORY_CHECK_SECONDS)
            await check()

    try:
        async with in_background(keep_checking):
            yield
    finally:
        with anyio.move_on_after(2, shield=True):  # it may have been the agent itself
            await check()
