"""Vercel Sandbox. A persistent sandbox runs in sessions, and its files go into a snapshot when one ends."""

import subprocess
import time
from collections.abc import Callable, Sequence

import anyio
from vercel import sandbox as sdk

from sandlot import v1 as pb
from sandlot_server.config.schema import MIB
from sandlot_server.sandboxes.contract import Site
from sandlot_server.sandboxes.remote import vendor
from sandlot_server.sandboxes.remote.vendor import Failure, Stdio

_STDIN_BYTES = 512 * 1024
_WAIT_SECONDS = 300
_POLL_SECONDS = 0.5
_CHANGING = ("pending", "stopping", "snapshotting")


class Vendor:
    def __init__(self, site: Site) -> None:
        async def credentials() -> sdk.SandboxCredentials:
            names = ("VERCEL_TOKEN", "VERCEL_TEAM_ID", "VERCEL_PROJECT_ID")
            return sdk.SandboxCredentials(*(site.environ[name].strip() for name in names))

        self._lifetime = site.config.lifetime_seconds
        self._client = sdk.SandboxClient.create(
            options=sdk.SandboxServiceOptions(
                base_url=site.environ.get("VERCEL_SANDBOX_API_URL"), credentials_factory=credentials
            )
        )

    async def _when_stable(self, sandbox: pb.Sandbox) -> sdk.Sandbox:
        with anyio.fail_after(_WAIT_SECONDS):
            while True:
                found = await self._client.get_sandbox(name=sandbox.external_id)
                if (found.current_session or found).status not in _CHANGING:
                    return found
                await anyio.sleep(_POLL_SECONDS)

    async def _running(self, sandbox: pb.Sandbox) -> sdk.SandboxRuntimeSession | None:
        """Calls on the session, unlike those on the sandbox, never wake it."""
        session = (await self._when_stable(sandbox)).current_session
        return session if session and session.status == "running" else None

    async def create(self, sandbox: pb.Sandbox) -> str:
        cpus, memory = int(sandbox.limits.cpus) or None, sandbox.limits.memory_bytes // MIB or None
        created = await self._client.create_sandbox(
            name=sandbox.external_id,
            image=sandbox.image or None,
            persistent=True,
            execution_time_limit=self._lifetime,
            tags=vendor.labels(sandbox),
            resources=sdk.SandboxResources(vcpus=cpus, memory=memory) if cpus or memory else None,
            network_policy=sdk.NetworkPolicy.deny_all() if vendor.is_offline(sandbox) else None,
            snapshot_expiration=0,  # never
            snapshot_retention=sdk.SnapshotRetention(count=1),
        )
        return created.name

    async def find(self, name: str) -> Sequence[str]:
        return [name]

    async def wake(self, sandbox: pb.Sandbox) -> None:
        if not await self._running(sandbox):
            await self._client.resume_sandbox(name=sandbox.external_id)

    async def run(self, sandbox: pb.Sandbox, argv: Sequence[str], stdio: Stdio) -> None:
        if not (session := await self._running(sandbox)):
            raise OSError("the sandbox stopped as soon as it had started")
        process = await session.create_process(argv[0], argv[1:], stdin=subprocess.PIPE)
        assert process.stdin and process.stdout and process.stderr
        async with (
            stdio.feeding(process.stdin.send, _STDIN_BYTES, kill=process.kill),
            anyio.create_task_group() as tasks,
        ):
            tasks.start_soon(_pass_on, process.stdout, stdio.stdout)
            tasks.start_soon(_pass_on, process.stderr, stdio.stderr)

    async def renew(self, sandbox: pb.Sandbox) -> None:
        """Time can only be added, so this adds what has been used."""
        session = await self._running(sandbox)
        if session and session.execution_time_limit:
            began = (session.started_at or session.requested_at or 0) / 1000
            left = began + session.execution_time_limit.total_seconds() - time.time()
            if (used := min(self._lifetime - left, self._lifetime)) >= 1:
                await session.extend_execution_time_limit(used)

    async def suspend(self, sandbox: pb.Sandbox) -> None:
        if session := await self._running(sandbox):
            await session.stop()

    async def destroy(self, sandbox: pb.Sandbox) -> None:
        await (await self._client.get_sandbox(name=sandbox.external_id)).destroy(delete_orphan_snapshots=True)

    def classify(self, error: BaseException) -> Failure:
        status = getattr(error, "status_code", None)
        return "key" if status == 403 else vendor.failure_of(status)

    async def aclose(self) -> None:
        await self._client.aclose()


async def _pass_on(reader: sdk.TextReader, deliver: Callable[[bytes], None]) -> None:
    async for line in reader:
        deliver(line.encode())
