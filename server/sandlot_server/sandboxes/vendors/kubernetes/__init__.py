"""Kubernetes. A sandbox is a volume claim; while it runs, it also has a pod."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import anyio
from kubernetes_asyncio import client, config
from kubernetes_asyncio.stream import WsApiClient

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition
from sandlot_server.sandboxes.contract import Site
from sandlot_server.sandboxes.remote import vendor
from sandlot_server.sandboxes.remote.vendor import Failure, Stdio
from sandlot_server.sandboxes.vendors.kubernetes import objects

_STDIN_BYTES = 256 * 1024
_REQUEST_SECONDS = 60
_WAIT_SECONDS = 600
_POLL_SECONDS = 0.25
_CREATE_ATTEMPTS = 5
_RENEW_SECONDS = 60  # for a token that does not say when it expires
_STDIN, _STDOUT, _STDERR, _STATUS = (bytes([channel]) for channel in range(4))
_HOPELESS = ("ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "CreateContainerConfigError")


class _Cluster:
    def __init__(self, settings: client.Configuration) -> None:
        self.rest, self.sockets = client.ApiClient(settings), WsApiClient(settings)
        self.core: Any = client.CoreV1Api(self.rest)
        self.network: Any = client.NetworkingV1Api(self.rest)
        self.exec: Any = client.CoreV1Api(self.sockets).connect_get_namespaced_pod_exec


class Vendor:
    def __init__(self, site: Site) -> None:
        self._site, self._config = site, site.config
        self._where = {"namespace": site.config.kubernetes.namespace, "_request_timeout": _REQUEST_SECONDS}
        self._connected: _Cluster | None = None

    async def _cluster(self) -> _Cluster:
        if self._connected is None:
            settings = client.Configuration()
            settings.connection_pool_maxsize = 0  # no limit: each running sandbox holds one
            try:
                if path := self._config.kubernetes.kubeconfig:
                    loader = await config.load_kube_config(
                        str(path), client_configuration=settings, persist_config=False
                    )
                    settings.refresh_api_key_hook = _renewing(loader)
                else:
                    config.load_incluster_config(settings, environ=self._site.environ)
            except (config.ConfigException, OSError) as error:
                raise FailedPrecondition(
                    "PROVIDER_UNAVAILABLE",
                    f"Cannot find the cluster: {error}. Check sandboxes.kubernetes.kubeconfig, or give the "
                    "server's pod its service account's token.",
                ) from None
            self._connected = self._connected or _Cluster(settings)
        return self._connected

    async def create(self, sandbox: pb.Sandbox) -> str:
        claim = objects.claim(sandbox, sandbox.external_id, self._config)
        with _explained():
            await self._create((await self._cluster()).core.create_namespaced_persistent_volume_claim, claim)
        return sandbox.external_id

    async def _create(self, create: Any, body: objects.Json) -> None:
        """Unless it exists. Any other conflict, as over a quota's count, usually passes."""
        for attempts_left in reversed(range(_CREATE_ATTEMPTS)):
            try:
                await create(body=body, **self._where)
                return
            except client.ApiException as error:
                if error.status == 409 and _status(error).get("reason") == "AlreadyExists":
                    return
                if error.status != 409 or not attempts_left:
                    raise
            await anyio.sleep(_POLL_SECONDS)

    async def _pod(self, sandbox: pb.Sandbox) -> Any:
        with _explained(), _unless(404):
            return await (await self._cluster()).core.read_namespaced_pod(sandbox.external_id, **self._where)
        return None

    async def find(self, name: str) -> Sequence[str]:
        return [name]

    async def wake(self, sandbox: pb.Sandbox) -> None:
        cluster = await self._cluster()
        with _explained():
            claim = await cluster.core.read_namespaced_persistent_volume_claim(
                sandbox.external_id, **self._where
            )
            if claim.metadata.deletion_timestamp:
                raise vendor.Gone
            pod = await self._pod(sandbox)
            if pod and (pod.metadata.deletion_timestamp or pod.status.phase in ("Succeeded", "Failed")):
                await self.suspend(sandbox)
            policy = objects.network_policy(sandbox, claim.metadata.uid)  # the pod never runs without it
            await self._create(cluster.network.create_namespaced_network_policy, policy)
            body = objects.pod(sandbox, claim.metadata.uid, self._config)
            await self._create(cluster.core.create_namespaced_pod, body)
        if problem := await self._why_not_running(sandbox):
            await self.suspend(sandbox)  # or it could start later, for nobody
            raise FailedPrecondition(
                "SANDBOX_FAILED",
                f"The pod {sandbox.external_id} did not start: {problem[:500]}. Check that its image exists "
                "and has `python3`, and that the cluster has room and storage for it.",
            )

    async def _why_not_running(self, sandbox: pb.Sandbox) -> str:
        deadline = anyio.current_time() + _WAIT_SECONDS
        while pod := await self._pod(sandbox):
            if pod.status.phase == "Running":
                return ""
            statuses = [*(pod.status.init_container_statuses or ()), *(pod.status.container_statuses or ())]
            states = [status.state for status in statuses if not (status.ready or status.state.running)]
            causes = [state.waiting or state.terminated for state in states]
            causes += [each for each in pod.status.conditions or () if each.status == "False"]
            hopeless = pod.status.phase != "Pending" or any(cause.reason in _HOPELESS for cause in causes)
            if hopeless or anyio.current_time() > deadline:
                return f"{causes[0].reason} ({causes[0].message})" if causes else str(pod.status.phase)
            await anyio.sleep(_POLL_SECONDS)
        return "it was deleted"

    async def _exec(self, sandbox: pb.Sandbox, argv: Sequence[str], *, stdin: bool) -> Any:
        return await (await self._cluster()).exec(
            sandbox.external_id,
            self._config.kubernetes.namespace,
            container=objects.CONTAINER,
            command=list(argv),
            stdin=stdin,
            stdout=True,
            stderr=True,
            _preload_content=False,
        )

    async def run(self, sandbox: pb.Sandbox, argv: Sequence[str], stdio: Stdio) -> None:
        async with (
            await self._exec(sandbox, argv, stdin=True) as socket,
            stdio.feeding(lambda data: socket.send_bytes(_STDIN + data), _STDIN_BYTES, kill=socket.close),
        ):
            async for message in socket:
                if isinstance(message.data, BaseException):
                    raise message.data
                channel, data = message.data[:1], message.data[1:]
                if channel == _STDOUT:
                    stdio.stdout(data)
                elif channel == _STDERR:
                    stdio.stderr(data)

    async def renew(self, sandbox: pb.Sandbox) -> None:
        argv = ["touch", objects.lease(sandbox, self._config)]
        async with await self._exec(sandbox, argv, stdin=False) as socket:
            async for message in socket:
                if message.data[:1] == _STATUS and len(message.data) > 1:
                    status = json.loads(message.data[1:])
                    if status["status"] != "Success":
                        raise OSError(status.get("message"))

    async def suspend(self, sandbox: pb.Sandbox) -> None:
        with _explained(), _unless(404):
            await (await self._cluster()).core.delete_namespaced_pod(sandbox.external_id, **self._where)
        with anyio.fail_after(_WAIT_SECONDS):
            while await self._pod(sandbox):
                await anyio.sleep(_POLL_SECONDS)

    async def destroy(self, sandbox: pb.Sandbox) -> None:
        await self.suspend(sandbox)
        cluster = await self._cluster()
        with _explained():
            with _unless(404):
                await cluster.network.delete_namespaced_network_policy(sandbox.external_id, **self._where)
            await cluster.core.delete_namespaced_persistent_volume_claim(sandbox.external_id, **self._where)

    def classify(self, error: BaseException) -> Failure:
        status = getattr(error, "status", None)
        if status == 404 and not isinstance(error, _Refusal):  # of a pod, which is no loss
            return "other"
        return vendor.failure_of(status)

    async def aclose(self) -> None:
        if self._connected:
            await self._connected.rest.close()
            await self._connected.sockets.close()


class _Refusal(Exception):
    def __init__(self, status: int | None, message: str) -> None:
        super().__init__(message)
        self.status = status


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """The client's own message starts with all of the headers."""
    try:
        yield
    except client.ApiException as error:
        raise _Refusal(error.status, _status(error).get("message") or str(error.reason)) from None


def _status(error: client.ApiException) -> objects.Json:
    with contextlib.suppress(ValueError, TypeError):
        return dict(json.loads(error.body or ""))
    return {}


def _renewing(loader: Any) -> Any:
    """The client runs an exec plug-in, as for EKS and GKE, only once. Its loader knows the expiry."""
    due = anyio.current_time() + _RENEW_SECONDS

    async def renew(settings: client.Configuration) -> None:
        nonlocal due
        if hasattr(loader, "exec_plugin_expiry") or anyio.current_time() > due:
            due = anyio.current_time() + _RENEW_SECONDS
            await loader.load_and_set(settings)

    return renew


@contextlib.contextmanager
def _unless(status: int) -> Iterator[None]:
    try:
        yield
    except client.ApiException as error:
        if error.status != status:
            raise
