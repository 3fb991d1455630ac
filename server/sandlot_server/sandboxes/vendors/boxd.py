"""boxd. It has no lifetime that keeps the disk, so a machine hibernates once it is idle."""

import shlex
from collections.abc import Sequence

import boxd
from boxd.spec import MachineSpec

from sandlot import v1 as pb
from sandlot_server.config.schema import MIB
from sandlot_server.sandboxes.contract import Site
from sandlot_server.sandboxes.remote import vendor
from sandlot_server.sandboxes.remote.vendor import Failure, Stdio

_STDIN_BYTES = 256 * 1024
_WAIT_SECONDS = 300


class Vendor:
    def __init__(self, site: Site) -> None:
        self._lifetime = site.config.lifetime_seconds
        self._client = boxd.AsyncBoxd(
            api_key=site.environ["BOXD_API_KEY"].strip(), base_url=site.environ.get("BOXD_BASE_URL")
        )
        self._machines = self._client.machines

    async def _status(self, sandbox: pb.Sandbox) -> str:
        status = (await self._machines.get(sandbox.external_id)).status
        if status == "destroyed":
            raise vendor.Gone
        return status

    async def create(self, sandbox: pb.Sandbox) -> str:
        # A machine that is not isolated holds a credential for the rest of its organisation.
        spec = MachineSpec(labels=vendor.labels(sandbox), isolated=True)
        if sandbox.image:
            spec["base"] = {"snapshot": sandbox.image}
        if sandbox.limits.cpus:
            spec["size"] = f"{int(sandbox.limits.cpus)}x{sandbox.limits.memory_bytes // (1024 * MIB)}"
        if vendor.is_offline(sandbox):
            spec["egress"] = ["none"]
        created = await self._machines.create(
            sandbox.external_id,
            spec=spec,
            ssh=False,
            auto_suspend_timeout=0,
            auto_destroy_timeout=0,
            idle_ignore_outbound=False,
        )
        return created.id

    async def find(self, name: str) -> Sequence[str]:
        return [(await self._machines.get(name)).id]

    async def wake(self, sandbox: pb.Sandbox) -> None:
        machines = self._machines
        ways = {"stopped": machines.start, "hibernated": machines.wake, "suspended": machines.resume}
        if way := ways.get(await self._status(sandbox)):
            await way(sandbox.external_id)
        await machines.set_auto_hibernate_timeout(sandbox.external_id, self._lifetime)
        await machines.wait_until_ready(sandbox.external_id, timeout=_WAIT_SECONDS)

    async def run(self, sandbox: pb.Sandbox, argv: Sequence[str], stdio: Stdio) -> None:
        async with (
            self._machines.stream_exec(sandbox.external_id, command=f"exec {shlex.join(argv)}") as stream,
            stdio.feeding(stream.write, _STDIN_BYTES, kill=stream.close),
        ):
            async for chunk in stream.iter_chunks():  # type: ignore[no-untyped-call]
                (stdio.stderr if chunk.is_stderr else stdio.stdout)(chunk.data)

    async def renew(self, sandbox: pb.Sandbox) -> None:
        await self._machines.exec(sandbox.external_id, "true")

    async def suspend(self, sandbox: pb.Sandbox) -> None:
        status = await self._status(sandbox)
        if status == "suspended":
            await self._machines.hibernate(sandbox.external_id)
        elif status not in ("stopped", "hibernated", "failed"):
            await self._machines.stop(sandbox.external_id)

    async def destroy(self, sandbox: pb.Sandbox) -> None:
        await self._machines.delete(sandbox.external_id)

    def classify(self, error: BaseException) -> Failure:
        if isinstance(error, boxd.AuthenticationError):
            return "key"
        if isinstance(error, boxd.NotFoundError):
            return "gone"
        refusals = ("invalid_argument", "failed_precondition", "permission_denied")
        return "refused" if getattr(error, "code", None) in refusals else "other"

    async def aclose(self) -> None:
        await self._client.close()
