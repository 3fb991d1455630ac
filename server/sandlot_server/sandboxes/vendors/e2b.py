"""E2B. A sandbox whose time runs out is paused, not killed."""

import shlex
from collections.abc import Sequence
from functools import partial

import e2b
from e2b.connection_config import ApiParams

from sandlot import v1 as pb
from sandlot_server.config.schema import MIB
from sandlot_server.sandboxes.contract import Site
from sandlot_server.sandboxes.remote import vendor
from sandlot_server.sandboxes.remote.vendor import Failure, Stdio

_STDIN_BYTES = 512 * 1024


class Vendor:
    def __init__(self, site: Site) -> None:
        self._lifetime = site.config.lifetime_seconds
        self._awake: dict[str, e2b.AsyncSandbox] = {}
        self._api = ApiParams(
            api_key=site.environ["E2B_API_KEY"].strip(),
            api_url=site.environ.get("E2B_API_URL"),
            sandbox_url=site.environ.get("E2B_SANDBOX_URL"),
            debug=False,  # or the SDK would run commands on this machine
        )

    async def create(self, sandbox: pb.Sandbox) -> str:
        created = await e2b.AsyncSandbox.create(
            sandbox.image or None,
            timeout=self._lifetime,
            lifecycle={"on_timeout": "pause", "auto_resume": False},
            metadata=vendor.labels(sandbox) | {vendor.NAME_LABEL: sandbox.external_id},
            allow_internet_access=not vendor.is_offline(sandbox),
            network={"allow_public_traffic": False},
            cpu_count=int(sandbox.limits.cpus) or None,
            memory_mb=sandbox.limits.memory_bytes // MIB or None,
            **self._api,
        )
        return created.sandbox_id

    async def find(self, name: str) -> Sequence[str]:
        query = e2b.SandboxQuery(metadata={vendor.NAME_LABEL: name})
        return [each.sandbox_id for each in await e2b.AsyncSandbox.list(query, **self._api).next_items()]

    async def wake(self, sandbox: pb.Sandbox) -> None:
        connect = partial(e2b.AsyncSandbox.connect, sandbox.external_id, timeout=self._lifetime, **self._api)
        try:
            self._awake[sandbox.id] = await connect()
        except e2b.GuestUnresponsiveException:  # when it was paused, so only its disk is of use
            self._awake[sandbox.id] = await connect(on_resume="reboot")

    async def run(self, sandbox: pb.Sandbox, argv: Sequence[str], stdio: Stdio) -> None:
        command = await self._awake.pop(sandbox.id).commands.run(
            f"exec {shlex.join(argv)}",
            background=True,
            stdin=True,
            timeout=0,
            retain_output=False,
            on_stdout=lambda text: stdio.stdout(text.encode()),
            on_stderr=lambda text: stdio.stderr(text.encode()),
        )
        try:
            async with stdio.feeding(command.send_stdin, _STDIN_BYTES, kill=command.kill):
                await command.wait()
        except e2b.CommandExitException:
            return

    async def renew(self, sandbox: pb.Sandbox) -> None:
        await e2b.AsyncSandbox.set_timeout(sandbox.external_id, self._lifetime, **self._api)

    async def suspend(self, sandbox: pb.Sandbox) -> None:
        try:
            await e2b.AsyncSandbox.pause(sandbox.external_id, mode="filesystem", **self._api)
        except (e2b.SandboxException, e2b.ServiceBusyException):  # not every team has that mode
            await e2b.AsyncSandbox.pause(sandbox.external_id, strict=True, **self._api)

    async def destroy(self, sandbox: pb.Sandbox) -> None:
        await e2b.AsyncSandbox.kill(sandbox.external_id, **self._api)

    def classify(self, error: BaseException) -> Failure:
        if isinstance(error, e2b.AuthenticationException):
            return "key"
        if isinstance(error, e2b.SandboxNotFoundException):
            return "gone"
        status = getattr(error, "status_code", None)
        return "refused" if status == 404 else vendor.failure_of(status)

    async def aclose(self) -> None:
        """The SDK keeps one pool of connections for the whole process."""
