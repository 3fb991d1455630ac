"""The connection to the engine."""

import contextlib
import json
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import aiodocker
import aiohttp
import anyio
from aiodocker.containers import DockerContainer
from aiodocker.events import DockerEvents

from sandlot_server.errors import FailedPrecondition, Unavailable

LABEL = "dev.sandlot.sandbox"

_ANSWER_SECONDS = 10
_REMOVE_SECONDS = 60
_GONE = (404,)
_NOT_RUNNING = (404, 409, 500)  # podman says 500 where Docker says 409


def find_socket(environ: Mapping[str, str]) -> str:
    """Raises FailedPrecondition with the remedy if there is none."""
    if host := environ.get("DOCKER_HOST"):
        if not host.startswith("unix://"):
            raise FailedPrecondition(
                "PROVIDER_UNAVAILABLE", "The engine must be on this machine. Set DOCKER_HOST to unix://PATH."
            )
        return host.removeprefix("unix://")
    user = environ.get("XDG_RUNTIME_DIR", "/run")
    for path in ("/var/run/docker.sock", f"{user}/docker.sock", f"{user}/podman/podman.sock"):
        if os.access(path, os.F_OK):
            return path
    raise FailedPrecondition(
        "PROVIDER_UNAVAILABLE",
        "No engine was found. Start Docker or `podman system service`, or set DOCKER_HOST to unix://PATH.",
    )


class Engine:
    def __init__(self, socket_path: str) -> None:
        self.socket_path = socket_path
        # Each live command keeps a connection waiting for its end, so there can be no cap on them.
        self._connector = aiohttp.UnixConnector(socket_path, limit=0)
        self._docker = aiodocker.Docker("unix://localhost", connector=self._connector)
        self._info: Mapping[str, Any] = {}

    @contextlib.contextmanager
    def asking(self, *harmless: int) -> Iterator[None]:
        try:
            yield
        except (aiodocker.DockerError, aiohttp.ClientError, OSError) as error:
            status = error.status if isinstance(error, aiodocker.DockerError) else None
            if status in harmless:
                return
            if isinstance(error, aiodocker.DockerError) and error.status < 600:
                raise FailedPrecondition("SANDBOX_FAILED", f"The engine refused: {error.message}") from None
            raise Unavailable(
                "PROVIDER_FAILED",
                f"The engine at {self.socket_path} does not answer. Start it, or check its permissions.",
            ) from None

    async def info(self) -> Mapping[str, Any]:
        if not self._info:
            with self.asking(), anyio.fail_after(_ANSWER_SECONDS):
                self._info = await self._docker.system.info()
        return self._info

    async def rootless(self) -> bool:
        return any("rootless" in option for option in (await self.info()).get("SecurityOptions") or ())

    async def is_podman(self) -> bool:
        return "BuildahVersion" in await self.info()

    async def user(self) -> str:
        """Who must run inside for files to belong to the server's user outside."""
        return "0:0" if await self.rootless() else f"{os.geteuid()}:{os.getegid()}"

    async def ensure_image(self, image: str) -> None:
        with self.asking(*_GONE):
            await self._docker.images.inspect(image)
            return
        try:
            named = ":" in image.rpartition("/")[2]  # with no tag, the engine would pull every one
            await self._docker.images.pull(image if named else f"{image}:latest")
        except aiodocker.DockerError as error:
            raise FailedPrecondition(
                "IMAGE_NOT_FOUND",
                f"The image {image!r} could not be pulled ({error.message}). Pull it, or fix its name.",
            ) from None

    async def create(self, config: Mapping[str, Any]) -> DockerContainer:
        with self.asking():
            return await self._docker.containers.create(dict(config))

    async def kill(self, container: DockerContainer, number: int) -> None:
        with self.asking(*_NOT_RUNNING):
            await container.kill(signal=str(number))

    async def resize(self, container: DockerContainer, rows: int, columns: int) -> None:
        with self.asking(*_NOT_RUNNING):
            await container.resize(h=rows, w=columns)

    async def remove(self, container: DockerContainer) -> None:
        with anyio.CancelScope(shield=True), self.asking(*_GONE, 409):  # 409: it is being removed
            await container.delete(force=True, v=True)

    async def remove_all(self, label: str) -> None:
        """podman fails any call on one that is just ending, and keeps a network's holder in use."""
        deadline = anyio.current_time() + _REMOVE_SECONDS
        while True:
            try:
                with self.asking():
                    found = await self._docker.containers.list(all=True, filters=_filter(label))
                if not found:
                    return
                for container in sorted(found, key=lambda each: each["Labels"][f"{LABEL}.role"] == "holder"):
                    with contextlib.suppress(FailedPrecondition):
                        await self.kill(container, 9)
                    await self.remove(container)
                cause = f"It keeps {found[0].id}. See its log."
            except FailedPrecondition as error:
                cause = error.message
                await anyio.sleep(0.1)
            if anyio.current_time() > deadline:
                raise FailedPrecondition("SANDBOX_FAILED", f"The engine does not remove a container. {cause}")

    async def memory_events(self, label: str, since: float) -> list[tuple[str, int]]:
        """The container and the time of each kill for lack of memory."""
        events = DockerEvents(self._docker)  # type: ignore[no-untyped-call]
        subscriber = events.subscribe(create_task=False)  # type: ignore[no-untyped-call]
        with self.asking():
            await events.run(
                since=f"{since:.6f}", until=f"{time.time():.6f}", filters=_filter(label, event=["oom"])
            )
        found = []
        while event := await subscriber.get():
            found.append((event["Actor"]["ID"], event["timeNano"]))
        return found

    async def aclose(self) -> None:
        await self._docker.close()
        await self._connector.close()


def _filter(label: str, **more: list[str]) -> str:
    return json.dumps({"label": [f"{LABEL}={label}"], **more})


def bind(source: Path, target: Path, *, writable: bool = False) -> dict[str, Any]:
    return {"Type": "bind", "Source": str(source.resolve()), "Target": str(target), "ReadOnly": not writable}
