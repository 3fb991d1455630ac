import contextlib
import os
import socket
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import anyio

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition, SandlotError
from sandlot_server.sandboxes import commands
from sandlot_server.sandboxes.contract import Command, Process, Site
from sandlot_server.sandboxes.docker.engine import LABEL, Engine, bind
from sandlot_server.sandboxes.docker.process import ContainerProcess
from sandlot_server.sandboxes.docker.streams import attach
from sandlot_server.sandboxes.local import mounts
from sandlot_server.sandboxes.local.launcher import python_command, receive_socket
from sandlot_server.sandboxes.local.sandbox import LocalSandbox

_HOLDER_SECONDS = 30


class DockerSandbox(LocalSandbox):
    def __init__(self, site: Site, record: pb.Sandbox, engine: Engine) -> None:
        super().__init__(site, record, mounts.private_folders(site, record.workspace))
        self._engine = engine
        self._holder_id = ""
        self._holder: socket.socket | None = None
        self._asking_holder = anyio.Lock()
        self._started = time.time()
        self._memory_events: set[tuple[str, int]] = set()
        self._memory_exits: set[str] = set()

    async def _config(self, role: str, argv: Sequence[str], **host: Any) -> dict[str, Any]:
        return {
            "Image": self.record.image,
            "Entrypoint": [argv[0]],
            "Cmd": list(argv[1:]),
            "User": await self._engine.user(),
            "Labels": {LABEL: self.record.external_id, f"{LABEL}.role": role},
            "Healthcheck": {"Test": ["NONE"]},
            "HostConfig": {
                "CapDrop": ["ALL"],
                "SecurityOpt": ["no-new-privileges", "label=disable"],  # or SELinux would refuse the mounts
                "LogConfig": {"Type": "none"},
                **host,
            },
        }

    async def start_network(self) -> None:
        meeting = self.site.folder(self.record.id) / "holder"
        meeting.mkdir(parents=True, exist_ok=True)
        script = Path(__file__).with_name("socket_maker.py")
        python = [path for name in ("usr", "lib", "lib64") if (path := Path("/", name)).exists()]
        if not (prefix := Path(sys.base_prefix).resolve()).is_relative_to("/usr"):
            python.append(prefix)
        config = await self._config(
            "holder",
            [*python_command(Path("/sandlot.py")), "/sandlot/socket"],
            NetworkMode="bridge" if self.record.network == pb.Sandbox.OPEN else "none",
            Mounts=[
                *(bind(path, path) for path in python),
                bind(script, Path("/sandlot.py")),
                bind(meeting, Path("/sandlot")),
            ],
        )
        with _listening(meeting / "socket") as listener:
            with anyio.CancelScope(shield=True):
                container = await self._engine.create(config | {"WorkingDir": "/"})
            with self._engine.asking():
                await container.start()
            with anyio.move_on_after(_HOLDER_SECONDS):
                await anyio.wait_readable(listener)
                self._holder_id, self._holder = container.id, listener.accept()[0]
                return
        raise FailedPrecondition(
            "SANDBOX_FAILED",
            "The sandbox's network did not start. The engine must run on this machine, and see its files.",
        )

    async def _new_socket(self) -> socket.socket:
        async with self._asking_holder:
            self._require_running()
            assert self._holder
            with contextlib.suppress(OSError):  # then nothing comes, which is reported
                self._holder.send(b".")
            return await receive_socket(self._holder)

    def _mounts(self, command: Command, home: str) -> list[dict[str, Any]]:
        seen = mounts.plan(self.site, self.record, Path(home), command.mounts, ())
        # An empty folder, since podman would fill a tmpfs with what it covers.
        cover = self.site.folder(self.record.id) / "cover"
        for hidden in (mount.path for mount in seen if mount.access == "hide"):
            cover.mkdir(exist_ok=True)
            for inner in (mount.path for mount in seen if hidden in mount.path.parents):
                point = cover / inner.relative_to(hidden)
                (point if inner.is_dir() else point.parent).mkdir(parents=True, exist_ok=True)
                point.touch()
        covers = {"hide": cover, "blank": Path(os.devnull)}
        return [
            bind(covers.get(how, path), Path(self.paths.inside(path)), writable=how == "write")
            for path, how in seen
        ]

    async def _start(self, command: Command, cwd: str, home: str) -> Process:
        if Path(cwd).is_relative_to(self.workspace) and not Path(self.paths.outside(cwd)).is_dir():
            raise commands.bad_cwd(cwd, "No such folder")  # the engine would make it
        limits = self.record.limits
        config = await self._config(
            "command",
            command.argv,
            Init=True,
            NetworkMode=f"container:{self._holder_id}",
            Mounts=await anyio.to_thread.run_sync(self._mounts, command, home),
            Memory=limits.memory_bytes,
            MemorySwap=limits.memory_bytes,
            CpuPeriod=100_000 if limits.cpus else 0,
            CpuQuota=round(limits.cpus * 100_000),
            PidsLimit=limits.max_processes or None,
            ConsoleSize=list(command.terminal or (0, 0)),
        )
        env = commands.environment({"LANG": "C.UTF-8"}, command, home)
        config |= dict.fromkeys(
            ("OpenStdin", "StdinOnce", "AttachStdin", "AttachStdout", "AttachStderr"), True
        )
        config |= {"Env": [f"{name}={value}" for name, value in env.items()]}
        config |= {"WorkingDir": cwd, "Tty": bool(command.terminal)}
        async with contextlib.AsyncExitStack() as on_failure:
            with anyio.CancelScope(shield=True):
                container = await self._engine.create(config)
                on_failure.push_async_callback(self._engine.remove, container)
            with self._engine.asking():
                attachment = await attach(
                    self._engine.socket_path, container.id, terminal=bool(command.terminal)
                )
                on_failure.push_async_callback(attachment.aclose)
                await container.start()
            process = ContainerProcess(
                self._engine, container, attachment, command.terminal, self._gone, self._memory_exits.add
            )
            if command.terminal:  # older engines ignore ConsoleSize
                await process.resize(command.terminal)
            on_failure.pop_all()
        return process

    async def memory_kills(self) -> int:
        if self.record.limits.memory_bytes:
            with contextlib.suppress(SandlotError):
                self._memory_events.update(
                    await self._engine.memory_events(self.record.external_id, self._started)
                )
        # podman has no such events, and tells only of a command that ended that way.
        return (
            Counter(container for container, _ in self._memory_events) | Counter(self._memory_exits)
        ).total()

    async def stop(self) -> None:
        await super().stop()
        async with self._asking_holder:
            if self._holder:
                self._holder.close()
        await self._engine.remove_all(self.record.external_id)


@contextlib.contextmanager
def _listening(path: Path) -> Iterator[socket.socket]:
    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            listener.bind(f"/proc/self/fd/{folder}/{path.name}")  # its real path may be too long for a socket
        finally:
            os.close(folder)
        listener.listen(1)
        yield listener
