"""Daytona, by its version 2 API. The SDK reads DAYTONA_V2_API_URL by itself."""

import contextlib
from collections.abc import Sequence

import anyio
import daytona
from daytona import v2

from sandlot import v1 as pb
from sandlot_server.config.schema import MIB
from sandlot_server.sandboxes.contract import Site
from sandlot_server.sandboxes.remote import vendor
from sandlot_server.sandboxes.remote.vendor import Failure, Stdio

_STDIN_BYTES = 256 * 1024
_WAIT_SECONDS = 300
_STREAM_RETRIES = 3


class Vendor:
    def __init__(self, site: Site) -> None:
        self._lifetime = site.config.lifetime_seconds
        self._client = daytona.AsyncDaytona(
            daytona.DaytonaConfig(
                api_key=site.environ["DAYTONA_API_KEY"].strip(),
                otel_enabled=False,
                connection_pool_maxsize=10_000,  # each running sandbox holds one
                shared_hub=False,
                events=v2.SandboxEventsConfig(enabled=False),
            )
        )

    async def _get(self, sandbox: pb.Sandbox) -> v2.AsyncSandbox:
        found = await self._client.v2.get(sandbox.external_id)
        if found.state in ("destroying", "destroyed"):
            raise vendor.Gone
        return found

    async def _when_stable(self, sandbox: pb.Sandbox) -> v2.AsyncSandbox:
        found = await self._get(sandbox)
        if found.state not in ("started", "stopped", "paused"):
            await found.wait(until=["started", "stopped", "paused"], timeout=_WAIT_SECONDS)
        return found

    async def create(self, sandbox: pb.Sandbox) -> str:
        try:
            return await self._create(sandbox)
        except v2.SandboxTerminalStateError as error:  # a search may not show it yet
            with contextlib.suppress(v2.DaytonaError, vendor.Gone):
                await self.destroy(pb.Sandbox(external_id=error.sandbox_id))
            raise

    async def find(self, name: str) -> Sequence[str]:
        try:
            found = list((await self._client.v2.search(labels={vendor.NAME_LABEL: name})).items)
        except v2.SearchNotConfiguredError:
            found = [each async for each in self._client.v2.iter()]
        return [each.id for each in found if (each.labels or {}).get(vendor.NAME_LABEL) == name]

    async def _create(self, sandbox: pb.Sandbox) -> str:
        cpus, memory = sandbox.limits.cpus or None, sandbox.limits.memory_bytes // MIB or None
        created = await self._client.v2.create(
            sandbox.image or None,
            persistent=True,
            labels=vendor.labels(sandbox) | {vendor.NAME_LABEL: sandbox.external_id},
            resources=v2.Resources(cpu=cpus, cpu_max=cpus, memory_mib=memory, memory_max_mib=memory),
            network_policy={"block_all": vendor.is_offline(sandbox)},
            lifecycle_policy={
                "timeout_seconds": self._lifetime,
                "on_timeout": "stop",
                "idle_expiry_seconds": v2.DISABLED,  # a project's default could strike in a quiet turn
            },
        )
        return created.id

    async def wake(self, sandbox: pb.Sandbox) -> None:
        if (found := await self._when_stable(sandbox)).state != "started":
            await found.start(timeout=_WAIT_SECONDS)

    async def run(self, sandbox: pb.Sandbox, argv: Sequence[str], stdio: Stdio) -> None:
        process = await (await self._get(sandbox)).process.start(argv=argv, stdin="open")
        async with stdio.feeding(process.write_stdin, _STDIN_BYTES, kill=lambda: process.kill(signal="KILL")):
            await _follow(process, stdio)
        with contextlib.suppress(v2.DaytonaError):
            await process.delete()  # its log holds all that was said

    async def renew(self, sandbox: pb.Sandbox) -> None:
        await (await self._get(sandbox)).update_lifecycle_policy(timeout_seconds=self._lifetime)

    async def suspend(self, sandbox: pb.Sandbox) -> None:
        if (found := await self._when_stable(sandbox)).state == "started":
            await found.stop(timeout=_WAIT_SECONDS)

    async def destroy(self, sandbox: pb.Sandbox) -> None:
        await (await self._get(sandbox)).delete(timeout=_WAIT_SECONDS)

    def classify(self, error: BaseException) -> Failure:
        if isinstance(error, v2.ProcessNotFoundError):
            return "other"
        return vendor.failure_of(getattr(error, "status_code", None))

    async def aclose(self) -> None:
        await self._client.close()


async def _follow(process: v2.AsyncProcessHandle, stdio: Stdio) -> None:
    """A stream that is cut goes on from its cursor."""
    cursor, failures = None, 0
    while True:
        try:
            async for event in process.stream_logs(cursor=cursor):
                cursor, failures = event.cursor, 0
                if event.type == "warning":
                    raise OSError(f"output was dropped ({event.message})")
                if event.type == "log":
                    (stdio.stderr if event.frame.channel == "stderr" else stdio.stdout)(
                        event.frame.data.encode()
                    )
            return
        except v2.ConnectionError:
            if (failures := failures + 1) > _STREAM_RETRIES:
                raise
            await anyio.sleep(0.2 * failures)
