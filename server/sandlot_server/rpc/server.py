"""The gRPC server: its listeners, health and reflection."""

import contextlib
import socket
import stat
from collections.abc import AsyncIterator
from pathlib import Path

import anyio
import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from sandlot.v1 import agent_service_pb2, environment_service_pb2, project_service_pb2, sandbox_service_pb2
from sandlot_server.config import Config, TlsConfig
from sandlot_server.config.address import Address
from sandlot_server.errors import FailedPrecondition, InvalidArgument
from sandlot_server.masking.masker import Masker
from sandlot_server.rpc.agent_service import AgentService
from sandlot_server.rpc.auth import Authenticator
from sandlot_server.rpc.core import Core, Replica
from sandlot_server.rpc.dispatch import service_handler
from sandlot_server.rpc.environment_service import EnvironmentService
from sandlot_server.rpc.project_service import ProjectService
from sandlot_server.rpc.sandbox_service import SandboxService

LIVENESS = "liveness"  # a name for health checks that is SERVING even while a replica takes no work
_LAST_REPLIES_SECONDS = 2


@contextlib.asynccontextmanager
async def run_grpc(
    core: Core,
    config: Config,
    auth: Authenticator,
    listen: Address,
    private_socket: Path | None,
    replica: Replica | None = None,
    advertise: Address | None = None,
) -> AsyncIterator[Address]:
    """Serves until it is left, and gives the address with its real port."""
    server = grpc.aio.server(
        options=[
            ("grpc.so_reuseport", 0),  # or a second server would share the port unnoticed
            ("grpc.max_receive_message_length", config.limits.max_request_bytes),
            ("grpc.max_metadata_size", 128 << 10),  # Envoy passes a whole URL on as metadata
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.http2.min_ping_interval_without_data_ms", 1000),
            ("grpc.keepalive_time_ms", 60_000),  # frees the watchers of callers that vanished
        ]
    )
    mask = Masker(core.services.known_secrets).text
    sandboxes = SandboxService(core)
    servicers = {
        agent_service_pb2.DESCRIPTOR.services_by_name["AgentService"]: AgentService(core, auth),
        environment_service_pb2.DESCRIPTOR.services_by_name["EnvironmentService"]: EnvironmentService(core),
        project_service_pb2.DESCRIPTOR.services_by_name["ProjectService"]: ProjectService(core, auth),
        sandbox_service_pb2.DESCRIPTOR.services_by_name["SandboxService"]: sandboxes,
    }
    forwarder = None
    if replica:
        from sandlot_server.rpc.forwarding import Forwarder

        forwarder = Forwarder(replica, config)
        servicers = {service: forwarder.around(service, servicer) for service, servicer in servicers.items()}
    handlers = [service_handler(*each, auth, mask, core.services) for each in servicers.items()]
    server.add_generic_rpc_handlers(
        [*handlers, forwarder.sealing.handler(handlers)] if forwarder else handlers
    )
    names = [service.full_name for service in servicers]
    health_servicer = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_servicer, server)
    reflection.enable_server_reflection([*names, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

    bound = _listen(server, listen, config.tls)
    if private_socket:
        _listen(server, Address(path=private_socket), None)

    async def set_ready(ready: bool) -> None:
        status = health_pb2.HealthCheckResponse
        for name in ("", *names):
            await health_servicer.set(name, status.SERVING if ready else status.NOT_SERVING)

    await health_servicer.set(LIVENESS, health_pb2.HealthCheckResponse.SERVING)
    await set_ready(True)
    await server.start()
    try:
        if replica:
            await replica.begin(str(advertise or bound), set_ready)
        yield bound
    finally:
        with anyio.CancelScope(shield=True):
            await health_servicer.enter_graceful_shutdown()
            await core.stop()
            await sandboxes.processes.stop_all()
            await server.stop(_LAST_REPLIES_SECONDS)
            if forwarder:
                await forwarder.aclose()


def _listen(server: grpc.aio.Server, address: Address, tls: TlsConfig | None) -> Address:
    _check_free(address)
    try:
        if tls and not address.path:
            port = server.add_secure_port(str(address), _credentials(tls))
        else:
            port = server.add_insecure_port(str(address))
    except RuntimeError:
        raise _cannot_listen(address, "it is in use, or not one of this machine's") from None
    if address.path:
        address.path.chmod(0o660)
    return address if address.path else Address(address.host, port)


def _check_free(address: Address) -> None:
    """gRPC would replace a live socket, take only one of a name's addresses, or fail without the cause."""
    try:
        if address.path is None:
            family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
            socket.create_server((address.host, address.port), family=family).close()
        elif address.path.exists():
            with socket.socket(socket.AF_UNIX) as probe:
                if not stat.S_ISSOCK(address.path.stat().st_mode) or probe.connect_ex(str(address.path)) == 0:
                    raise _cannot_listen(address, "it is already in use")
        else:
            address.path.parent.stat()
    except OSError as error:
        raise _cannot_listen(address, (error.strerror or str(error)).partition(" (")[0].lower()) from None


def _cannot_listen(address: Address, cause: str) -> FailedPrecondition:
    return FailedPrecondition(
        "CANNOT_LISTEN", f"Cannot listen on {address}: {cause}. Choose another with --listen."
    )


def _credentials(tls: TlsConfig) -> grpc.ServerCredentials:
    import ssl

    try:  # gRPC says nothing of what is wrong with a file
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(tls.cert_file, tls.key_file, password="")
        if tls.client_ca_file:
            context.load_verify_locations(tls.client_ca_file)
    except OSError as error:
        raise InvalidArgument(
            "BAD_TLS",
            f"The files under [tls] cannot be used: {error.strerror or error}. They must be PEM files, and "
            f"{tls.key_file} the unencrypted key of {tls.cert_file}.",
        ) from None
    client_ca = tls.client_ca_file.read_bytes() if tls.client_ca_file else None
    pair = tls.key_file.read_bytes(), tls.cert_file.read_bytes()
    return grpc.ssl_server_credentials([pair], client_ca, require_client_auth=client_ca is not None)
