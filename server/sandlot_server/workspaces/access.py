"""How the processes of a sandbox reach the outside, and what their session is told of its rules."""

import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass

import anyio

from sandlot import v1 as pb
from sandlot_server.concurrency import in_background
from sandlot_server.config.certificates import CA_VARIABLES, bundle_of
from sandlot_server.config.proxies import has_proxy, not_proxied, proxy_for, proxy_passwords
from sandlot_server.config.schema import MIB
from sandlot_server.models.proxy import AllowListProxy
from sandlot_server.sandboxes.contract import Sandbox
from sandlot_server.sandboxes.hosts import HostPattern

Notify = Callable[[pb.Notice], None]

_MEMORY_CHECK_SECONDS = 0.5
_AUTHORITIES = ".sandlot-ca.pem"  # under HOME


@dataclass(frozen=True)
class Access:
    defaults: Mapping[str, str]
    enforced: Mapping[str, str]

    def variables(self, own: Mapping[str, str]) -> dict[str, str]:
        """For a command that comes with these."""
        return {**self.defaults, **own, **self.enforced}


@contextlib.asynccontextmanager
async def grant_access(
    sandbox: Sandbox,
    record: pb.Sandbox,
    session_id: str,
    notify: Notify,
    environ: Mapping[str, str],
    *,
    any_name: bool = False,
) -> AsyncIterator[Access]:
    """`any_name` opens a sandbox that is closed to the web, through the proxy."""
    async with contextlib.AsyncExitStack() as stack:
        defaults, enforced = await _share_authorities(sandbox, session_id, environ), {}
        if any_name or record.network == pb.Sandbox.ALLOW_LIST:
            rules = (
                [_is_on_the_web]
                if any_name
                else [HostPattern.parse(it).allows for it in record.allowed_hosts]
            )
            proxy = _proxy(lambda *to: any(allows(*to) for allows in rules), notify, environ)
            enforced = _proxy_variables(await stack.enter_async_context(sandbox.expose(proxy.serve)), {})
        elif record.network == pb.Sandbox.OPEN and _needs_our_proxy(record.provider, environ):
            # By way of the server, since the proxy's address may mean nothing inside, and has a password.
            proxy = _proxy(lambda host, port: _is_proxied(host, port, environ), notify, environ)
            defaults |= _proxy_variables(
                await stack.enter_async_context(sandbox.expose(proxy.serve)), environ
            )
        if record.limits.memory_bytes:
            await stack.enter_async_context(_report_memory_kills(sandbox, record, notify))
        yield Access(defaults, enforced)


async def _share_authorities(sandbox: Sandbox, session_id: str, environ: Mapping[str, str]) -> dict[str, str]:
    if not (bundle := bundle_of(environ)):
        return {}
    home = await sandbox.home(session_id)
    await home.files.write(_AUTHORITIES, await anyio.Path(bundle).read_bytes())
    return dict.fromkeys(CA_VARIABLES, f"{home.path}/{_AUTHORITIES}")


def _needs_our_proxy(provider: str, environ: Mapping[str, str]) -> bool:
    """`host` has the server's own variables, and a vendor's sandbox is on the vendor's network."""
    if provider == "landlock":  # those variables serve it too, unless they hold a password
        return bool(proxy_passwords(environ))
    return provider in ("bubblewrap", "docker", "kubernetes") and has_proxy(environ)


def _is_on_the_web(host: str, port: int) -> bool:
    """By a name, since the proxy then refuses one that leads to the server's own machine."""
    return port in (80, 443) and host != "localhost" and host[-1:].isalpha() and ":" not in host


def _is_proxied(host: str, port: int, environ: Mapping[str, str]) -> bool:
    return any(proxy_for(scheme, host, port, environ) for scheme in ("http", "https"))


def _proxy_variables(port: int, environ: Mapping[str, str]) -> dict[str, str]:
    url = f"http://127.0.0.1:{port}"
    env = {"http_proxy": url, "https_proxy": url, "all_proxy": url, "no_proxy": not_proxied(environ)}
    return env | {name.upper(): value for name, value in env.items()} | {"NODE_USE_ENV_PROXY": "1"}


def login_warning(record: pb.Sandbox) -> pb.Notice:
    message = "The session has no endpoint, so any login or key that its agent uses is inside the sandbox."
    if record.network == pb.Sandbox.MODEL_ONLY:
        message += (
            " With the network rule MODEL_ONLY it can reach no model: name an endpoint, or use ALLOW_LIST."
        )
    return pb.Notice(kind=pb.Notice.WARNING, message=message)


def _proxy(allows: Callable[[str, int], bool], notify: Notify, environ: Mapping[str, str]) -> AllowListProxy:
    return AllowListProxy(
        allows, lambda message: notify(pb.Notice(kind=pb.Notice.NETWORK_DENIED, message=message)), environ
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
