import importlib.util
import re
import sys
from typing import TYPE_CHECKING

import anyio

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition, InvalidArgument, SandlotError
from sandlot_server.sandboxes.contract import Site
from sandlot_server.sandboxes.local.sandbox import LocalProvider, LocalSandbox

if TYPE_CHECKING:
    from sandlot_server.sandboxes.docker.engine import Engine

_IMAGE = re.compile(r"\w[\w.:@-]{0,254}(/\w[\w.:@-]{0,254}){0,9}", re.ASCII)  # it becomes part of a URL
_LIMITS = {"cpus": "CpuCfsQuota", "max_processes": "PidsLimit", "memory_bytes": "MemoryLimit"}


class DockerProvider(LocalProvider):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._connected: Engine | None = None

    @property
    def _engine(self) -> "Engine":
        if self._connected is None:
            if sys.platform != "linux":
                raise FailedPrecondition("PROVIDER_UNAVAILABLE", "The server must run on Linux.")
            if importlib.util.find_spec("aiodocker") is None:
                raise FailedPrecondition("PROVIDER_UNAVAILABLE", "Run `pip install 'sandlot[docker]'`.")
            from sandlot_server.sandboxes.docker.engine import Engine, find_socket

            self._connected = Engine(find_socket(self.site.environ))
        return self._connected

    async def describe(self) -> pb.Provider:
        described = pb.Provider(
            description="Docker or podman. Each command gets a new container, and the limits to itself. "
            "Only the workspace and HOME last.",
            isolates=True,
            keeps_key_outside=True,
            networks=[pb.Sandbox.MODEL_ONLY, pb.Sandbox.ALLOW_LIST, pb.Sandbox.OPEN],
            images=True,
            local_workspace=True,
            cached_builds=True,
            suspend_keeps=pb.Provider.WORKSPACE,
        )
        try:
            info = await self._engine.info()
        except SandlotError as error:
            described.remedy = error.message
            return described
        described.available = True
        # A rootless engine on the old cgroups claims limits, and then drops them with only a warning.
        if not (await self._engine.rootless() and str(info.get("CgroupVersion")) == "1"):
            described.limits.extend(limit for limit, flag in _LIMITS.items() if info.get(flag))
        if len(described.limits) < len(_LIMITS):
            described.remedy = (
                "For every limit, run the engine as root, or delegate cgroup v2 controllers to it."
            )
        return described

    async def _open(self, sandbox: pb.Sandbox) -> LocalSandbox:
        if not _IMAGE.fullmatch(sandbox.image):
            raise InvalidArgument("BAD_IMAGE", f"{sandbox.image[:300]!r} is not of the form NAME[:TAG].")
        engine = self._engine
        from sandlot_server.sandboxes.docker.sandbox import DockerSandbox

        await engine.ensure_image(sandbox.image)
        opened = DockerSandbox(self.site, sandbox, engine)
        try:
            await opened.start_network()
        except BaseException:
            with anyio.CancelScope(shield=True):
                await opened.stop()
            raise
        return opened

    async def _clear_remains(self, sandbox: pb.Sandbox) -> None:
        await self._engine.remove_all(sandbox.external_id)

    async def aclose(self) -> None:
        if self._connected:
            await self._connected.aclose()
