import contextlib
import signal
from collections.abc import Callable

import anyio
from aiodocker.containers import DockerContainer

from sandlot_server.errors import SandlotError
from sandlot_server.sandboxes import commands
from sandlot_server.sandboxes.contract import TerminalSize
from sandlot_server.sandboxes.docker.engine import Engine
from sandlot_server.sandboxes.docker.streams import Attachment


class ContainerProcess:
    def __init__(
        self,
        engine: Engine,
        container: DockerContainer,
        attachment: Attachment,
        terminal: TerminalSize | None,
        on_gone: Callable[["ContainerProcess"], None],
        on_memory_kill: Callable[[str], None],
    ) -> None:
        self.stdin, self.stdout, self.stderr = attachment.stdin, attachment.stdout, attachment.stderr
        self._engine, self._container, self._attachment = engine, container, attachment
        self._terminal = terminal
        self._on_gone, self._on_memory_kill = on_gone, on_memory_kill
        self._waiting = anyio.Lock()
        self._killing = anyio.Lock()
        self._sent = set[int]()
        self._code: int | None = None
        self._removed = False

    async def signal(self, number: int) -> None:
        commands.check_signal(number)
        if self._code is None:
            self._sent.add(number)
            await self._engine.kill(self._container, number)

    async def resize(self, size: TerminalSize) -> None:
        commands.check_resize(self._terminal, size)
        await self._engine.resize(self._container, *size)

    async def wait(self) -> int:
        async with self._waiting:
            if self._code is None:
                code = -signal.SIGKILL.value
                with (
                    contextlib.suppress(SandlotError),
                    self._engine.asking(),
                ):  # it may have gone with its engine
                    code = commands.exit_code((await self._container.wait())["StatusCode"], self._sent)
                    if code and await self._lacked_memory(code):
                        self._on_memory_kill(self._container.id)
                self._code = code
            return self._code

    async def _lacked_memory(self, code: int) -> bool:
        shown = await self._container.show()
        # podman 4 never says so. Under a limit, that is the likely cause of a SIGKILL that is not ours.
        likely = code == 128 + signal.SIGKILL and shown["HostConfig"]["Memory"]
        return bool(shown["State"]["OOMKilled"] or (likely and await self._engine.is_podman()))

    async def kill(self) -> None:
        with anyio.CancelScope(shield=True):
            async with self._killing:
                if self._removed:
                    return
                with contextlib.suppress(SandlotError):  # with no engine, the next suspend tries again
                    await self.signal(signal.SIGKILL)
                    with anyio.move_on_after(30):
                        await self.wait()
                    await self._engine.remove(self._container)
                self._removed = True
                self._attachment.bounded = False
                self._attachment.wake()
                self._on_gone(self)

    async def aclose(self) -> None:
        await self._attachment.aclose()  # first: the engine is slow to stop a container with unread output
        await self.kill()
