"""Starts the server's parts from the store up, and stops them in the opposite order."""

import gc
import logging
import os
import resource
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from msgspec.structs import replace

from sandlot import _locations
from sandlot import v1 as pb
from sandlot_server.agents.catalog import Catalog
from sandlot_server.app import data_folder, storage
from sandlot_server.app.core import open_core
from sandlot_server.app.environments import open_environments
from sandlot_server.app.logs import configure_logging
from sandlot_server.concurrency import in_background
from sandlot_server.config import Config
from sandlot_server.config.address import Address
from sandlot_server.config.certificates import trust_private_authorities
from sandlot_server.config.proxies import proxy_passwords
from sandlot_server.config.schema import ReplicasConfig
from sandlot_server.environments import library, remotes
from sandlot_server.errors import InvalidArgument
from sandlot_server.gateway.run_folder import run_folder
from sandlot_server.masking.masker import Masker
from sandlot_server.masking.vault import Vault
from sandlot_server.models.endpoints import Endpoints
from sandlot_server.models.prices import Prices
from sandlot_server.observability.startup import observed
from sandlot_server.projects.directory import Directory
from sandlot_server.rpc.access import MAIN
from sandlot_server.rpc.auth import Authenticator
from sandlot_server.rpc.core import Core
from sandlot_server.rpc.server import run_grpc
from sandlot_server.sandboxes.contract import OwnFiles
from sandlot_server.sessions.commands import warming
from sandlot_server.sessions.driver.services import Services
from sandlot_server.settings import projects
from sandlot_server.settings.profile_checks import check_profiles
from sandlot_server.settings.profiles.library import Profiles

if TYPE_CHECKING:
    from sandlot_server.app.replica import Replica

Issue = Callable[[pb.Token], Awaitable[pb.Token]]

_CANCEL_SECONDS = 10
_SWITCH_SECONDS = 0.0005  # the event loop waits this long for a busy thread, after each of its system calls
_MIN_MASKED_LENGTH = 12  # a shorter key of the server's is a stand-in such as "dummy", and an ordinary word

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Options:
    listen: Address
    http: Address | None
    http_required: bool
    data_dir: Path
    config: Config
    config_file: Path
    store: str | None
    advertise: Address | None
    token: str | None
    no_token: bool
    log_level: str
    exit_with_stdin: bool
    own_repository: str


async def run_server(options: Options, greet: Callable[[str | None, Issue | None], Awaitable[None]]) -> None:
    """`greet` gets the HTTP address and a way to make a token, once it is serving."""
    _check_replica_options(options)
    _raise_file_limit()
    async with AsyncExitStack() as stack:
        signals = stack.enter_context(anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM))
        stack.enter_context(data_folder.claim(options.data_dir))
        token_file = options.data_dir / _locations.TOKEN_FILE
        token = (
            None if options.no_token else (options.token or "").strip() or data_folder.kept_key(token_file)
        )
        services = await _open_services(stack, options, token)
        check_profiles(services)
        for profile in services.profiles.all() if options.own_repository else ():
            profile.warm = 0  # this server lives for one command
        auth = _authenticator(services, options, token)
        services = await observed(stack, services, options.config, options.config_file)
        core = await stack.enter_async_context(open_core(services, options.config.retention))
        replica = await _as_replica(stack, core, options.config) if storage.is_shared(options.store) else None

        # Envoy starts after gRPC, but must also stop after it, to pass on the streams' last lines.
        front = await stack.enter_async_context(AsyncExitStack())
        private_socket = None
        if options.http:
            private_socket = front.enter_context(run_folder()) / "grpc.sock"
        address = await stack.enter_async_context(
            run_grpc(core, options.config, auth, options.listen, private_socket, replica, options.advertise)
        )
        http_url = None
        if options.http and private_socket:
            from sandlot_server.gateway.supervisor import run_gateway

            http_url = await front.enter_async_context(
                run_gateway(
                    listen=options.http,
                    upstream=private_socket,
                    config=options.config,
                    run_dir=private_socket.parent,
                    required=options.http_required,
                )
            )

        _tune_collector()
        data_folder.announce(options.data_dir, str(address), http_url)
        token_source = "none" if token is None else "as given" if options.token else f"in {token_file}"
        logger.info("serving", extra={"grpc": str(address), "http": http_url or "off", "token": token_source})
        await greet(http_url, partial(auth.issue, MAIN) if token else None)
        has_successor = False
        async with anyio.create_task_group() as waiting:
            if options.exit_with_stdin:
                waiting.start_soon(_cancel_when_stdin_ends, waiting.cancel_scope)
            await anext(signals)
            if has_successor := not storage.is_in_memory(options.store):
                waiting.start_soon(_cancel_on_next, signals, waiting.cancel_scope)
                await _drain(core, replica, options.config.replicas.drain_seconds)
            waiting.cancel_scope.cancel()
        if not has_successor and not replica:
            with anyio.move_on_after(_CANCEL_SECONDS):
                await core.registry.cancel_all()
        await warming.drop_all(core.registry)
        logger.info("stopping")


async def _drain(core: Core, replica: "Replica | None", seconds: float) -> None:
    """Running tools may finish, and no other starts."""
    logger.info("draining", extra={"seconds": seconds})
    core.registry.drain()
    with anyio.move_on_after(seconds):
        await (replica.drain() if replica else core.registry.drained())


async def _open_services(stack: AsyncExitStack, options: Options, token: str | None) -> Services:
    config, folder = options.config, options.data_dir
    os.environ.update(
        trust_private_authorities(config.network.ca_file, os.environ, folder / "authorities.pem")
    )
    environ = dict(os.environ)
    endpoints = await stack.enter_async_context(Endpoints(config.endpoints, environ))
    secrets_key = environ.get("SANDLOT_SECRETS_KEY", "").strip() or data_folder.kept_key(
        folder / "secrets.key"
    )
    webhook_keys = [
        key for each in config.webhooks.values() for key in environ.get(each.secret_env, "").split()
    ]
    git = remotes.Remotes(config.git, environ, options.config_file, options.own_repository)
    configured = library.read_tables(config.environments, git, environ, options.config_file)
    keys = (
        token or "",
        secrets_key,
        *webhook_keys,
        *storage.passwords(options.store, environ),
        *endpoints.secret_values(),
        *proxy_passwords(environ),
        *remotes.tokens(config.git, environ),
    )
    known_secrets = tuple(key for key in keys if len(key) >= _MIN_MASKED_LENGTH)
    sys.setswitchinterval(_SWITCH_SECONDS)
    configure_logging(options.log_level, Masker(known_secrets).text)
    catalog = Catalog(config.agents, _locations.agents_dir(), environ)
    store, workspaces = stored = await storage.open_storage(
        stack, options.store, config, folder, environ, f"{token}\0{secrets_key}", _own_files(options)
    )
    vault, scratch = Vault(secrets_key), data_folder.fresh_scratch(folder)
    teams = projects.read_tables(config.projects, options.config_file)
    directory = Directory(store, teams, is_shared=storage.is_shared(options.store))
    await directory.refresh()
    await stack.enter_async_context(in_background(directory.keep_current))
    services = Services(
        store=store,
        directory=directory,
        environments=await stack.enter_async_context(
            open_environments(configured, git, directory, stored, vault, known_secrets, scratch)
        ),
        catalog=catalog,
        endpoints=endpoints,
        prices=Prices(config.prices),
        profiles=Profiles(config.profiles, options.config_file),
        workspaces=workspaces,
        limits=config.limits,
        checkpoints=config.checkpoints,
        vault=vault,
        environ=environ,
        known_secrets=known_secrets,
        login_home=Path("~").expanduser(),
        scratch=scratch,
    )
    projects.check_tables(services, teams, config.git, options.config_file)
    return services


def _authenticator(services: Services, options: Options, token: str | None) -> Authenticator:
    issuers = None
    if options.config.jwt:
        from sandlot_server.rpc.issuers import Issuers

        if token is None:
            raise InvalidArgument(
                "BAD_FLAG", "With --no-token, no JWT would be checked. Drop that, or [jwt]."
            )
        issuers = Issuers(options.config.jwt, options.config_file, services.environ)
    return Authenticator(token, services.store, services.directory, issuers)


def _own_files(options: Options) -> OwnFiles:
    config, usual = options.config, _locations.data_dir()
    private = [
        config.tls.key_file if config.tls else None,
        config.sandboxes.kubernetes.kubeconfig,
        *(table.ssh_key_file for table in config.git.values()),
        usual if usual.exists() else None,  # of the user's own server, if this is an embedded one
    ]
    if database := storage.sqlite_file(options.store):
        private += [Path(f"{database}{suffix}") for suffix in ("", "-wal", "-shm")]
    real = [path.resolve() for path in private if path]
    return OwnFiles(
        options.config_file.resolve() if options.config_file.name else None,
        [path for path in real if not path.is_relative_to(options.data_dir.resolve())],
    )


def _check_replica_options(options: Options) -> None:
    if not storage.is_shared(options.store):
        if options.advertise or replace(options.config.replicas, drain_seconds=0) != ReplicasConfig(
            drain_seconds=0
        ):
            raise InvalidArgument(
                "BAD_FLAG",
                "--advertise, and all of [replicas] but drain_seconds, need --store postgresql://... "
                "Add that, or drop them.",
            )
        return
    has_token = options.no_token or (options.token or "").strip()
    if not (has_token and os.environ.get("SANDLOT_SECRETS_KEY", "").strip()):
        raise InvalidArgument(
            "BAD_FLAG",
            "Replicas must share their keys, so none is made up. Set SANDLOT_TOKEN and SANDLOT_SECRETS_KEY, "
            "the same on all. `openssl rand -hex 32` makes one.",
        )
    address = options.advertise or options.listen
    if address.host in ("0.0.0.0", "::") or (options.advertise and not (address.port or address.path)):
        raise InvalidArgument(
            "BAD_FLAG", f"Other replicas cannot reach this one at {address}. Set --advertise HOST:PORT."
        )


async def _as_replica(stack: AsyncExitStack, core: Core, config: Config) -> "Replica":
    from sandlot_server.app.replica import Replica
    from sandlot_server.workspaces.shared import SharedWorkspaces

    assert isinstance(core.services.workspaces, SharedWorkspaces)
    replica = Replica(core.registry, core.services.workspaces, config.replicas)
    await stack.enter_async_context(in_background(replica.run_forever))
    return replica


def _tune_collector() -> None:
    """A burst is thousands of short-lived objects at once, which by default set off full collections."""
    gc.freeze()
    gc.set_threshold(20_000)
    gc.enable()


def _raise_file_limit() -> None:
    """Each agent and each watcher's connection takes descriptors, and the usual 1,024 run out early."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        wanted = 16_384 if hard == resource.RLIM_INFINITY else min(hard, 16_384)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


async def _cancel_on_next(signals: AsyncIterator[signal.Signals], scope: anyio.CancelScope) -> None:
    await anext(signals)
    scope.cancel()


async def _cancel_when_stdin_ends(scope: anyio.CancelScope) -> None:
    while True:
        await anyio.wait_readable(sys.stdin.fileno())
        if not os.read(sys.stdin.fileno(), 4096):
            scope.cancel()
            return
