import contextlib
import os
import shutil
import socket
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import anyio

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition, InvalidArgument, SandlotError
from sandlot_server.sandboxes import commands
from sandlot_server.sandboxes.bubblewrap import arguments, cgroups
from sandlot_server.sandboxes.contract import Command, Process, Site
from sandlot_server.sandboxes.local import mounts, seccomp
from sandlot_server.sandboxes.local.launcher import Launcher
from sandlot_server.sandboxes.local.process import Start, start_process
from sandlot_server.sandboxes.local.sandbox import LocalProvider, LocalSandbox
from sandlot_server.sandboxes.local.strays import kill_marked

_WRAPPERS = 2  # bwrap, and its init inside
_CGROUPS_FILE = "cgroups"  # the next server may live in another group, and must still find ours
_SETUP_SECONDS = 30
_NO_CGROUPS = (
    "Limits need control groups that the server may create. Run it as root, in a systemd unit with "
    "Delegate=yes and DelegateSubgroup=server, or with `systemd-run --user --scope`."
)


class BubblewrapSandbox(LocalSandbox):
    stops_setuid = True

    def __init__(
        self,
        site: Site,
        record: pb.Sandbox,
        launcher: Launcher,
        program: str,
        namespaces: Sequence[int],
        groups: cgroups.Cgroups,
    ) -> None:
        super().__init__(site, record, mounts.private_folders(site, record.workspace))
        self._launcher = launcher
        self._program = program
        self._namespaces = list(namespaces)
        self._groups = groups
        self._base = {"PATH": arguments.PATH} | commands.locale_variables(site.environ)

    async def _start(self, command: Command, cwd: str, home: str) -> Process:
        seen = await anyio.to_thread.run_sync(
            mounts.plan, self.site, self.record, Path(home), command.mounts, arguments.system_paths()
        )
        env = commands.environment(self._base, command, home)
        arguments.check_reachable(command.argv[0], env["PATH"], cwd, seen, self.paths)
        # The terminal must be the command's alone, or Ctrl-C would end bwrap.
        claim = [shutil.which("setsid", path=arguments.PATH) or "setsid", "-c"] if command.terminal else []
        with self._entry() as namespaces:
            start = Start(
                [self._program, "--args", "3", "--seccomp", "4", "--", *claim, *command.argv],
                env={},
                cwd="/",
                mark=self._new_mark(),
                terminal=command.terminal,
                namespaces=namespaces,
                cgroups=self._groups.folders,
                files=[
                    arguments.for_command(seen, self.paths, env, cwd),
                    seccomp.program(Path(self.record.workspace)),
                ],
                wrappers=_WRAPPERS,
            )
            return await start_process(self._launcher, start, self._gone)

    async def _new_socket(self) -> socket.socket:
        with self._entry() as namespaces:
            return await self._launcher.new_socket(namespaces) if namespaces else socket.socket()

    @contextlib.contextmanager
    def _entry(self) -> Iterator[Sequence[int]]:
        """Copies, which stay good if the sandbox is stopped meanwhile."""
        self._require_running()
        with contextlib.ExitStack() as opened:
            copies = []
            for namespace in self._namespaces:
                copies.append(os.dup(namespace))
                opened.callback(os.close, copies[-1])
            yield copies

    async def memory_kills(self) -> int:
        return self._groups.memory_kills()

    async def stop(self) -> None:
        await super().stop()
        while self._namespaces:
            os.close(self._namespaces.pop())
        await _remove_cgroups(self.site, self.record)


async def _remove_cgroups(site: Site, sandbox: pb.Sandbox) -> None:
    listing = site.folder(sandbox.id) / _CGROUPS_FILE
    with contextlib.suppress(FileNotFoundError), anyio.move_on_after(5):
        while not cgroups.remove(listing.read_text().splitlines()):
            await anyio.sleep(0.02)
        listing.unlink()


class BubblewrapProvider(LocalProvider):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._launcher = Launcher()
        self._program = ""  # once it is known to work
        self._parents: dict[str, cgroups.Parent] = {}

    async def describe(self) -> pb.Provider:
        described = pb.Provider(
            description="Namespaces, with the server's /usr read-only. Only the workspace and HOME last.",
            isolates=True,
            keeps_key_outside=True,
            networks=[pb.Sandbox.MODEL_ONLY, pb.Sandbox.ALLOW_LIST, pb.Sandbox.OPEN],
            local_workspace=True,
            cached_builds=True,
            suspend_keeps=pb.Provider.WORKSPACE,
        )
        try:
            await self._probe()
        except SandlotError as error:
            described.remedy = error.message
            return described
        described.available = True
        described.limits.extend(sorted(self._parents))
        described.remedy = (
            "" if len(self._parents) == len(pb.Sandbox.Limits.DESCRIPTOR.fields) else _NO_CGROUPS
        )
        return described

    async def _probe(self) -> None:
        if self._program:
            return
        if sys.platform != "linux":
            raise _unavailable("It needs Linux.")
        program = shutil.which("bwrap", path=self.site.environ.get("PATH", os.defpath))
        if program is None:
            raise _unavailable("bwrap is not on the server's PATH. Install the package `bubblewrap`.")
        for namespace in await self._new_network(program, arguments.isolation()):
            os.close(namespace)
        with contextlib.suppress(OSError):
            self._parents = cgroups.find_parents(Path("/proc/self/cgroup").read_text())
        self._program = program

    async def _new_network(self, program: str, options: Sequence[str]) -> Sequence[int]:
        """Descriptors of a user and a network namespace. They keep it alive, so no process has to."""
        argv = [program, *options, "--unshare-net", "/bin/sh", "-c", "echo $$; read _"]
        process = await start_process(self._launcher, Start(argv, {}, "/", f"probe-{os.urandom(12).hex()}"))
        try:
            complaint = b"no answer"
            with anyio.move_on_after(_SETUP_SECONDS):
                async for line in process.stdout:
                    if "--unshare-pid" in options:  # only a trial: that id means nothing out here
                        return ()
                    return [os.open(f"/proc/{int(line)}/ns/{name}", os.O_RDONLY) for name in ("user", "net")]
                complaint = b"".join([chunk async for chunk in process.stderr])
            raise _unavailable(
                f"bwrap failed ({complaint.decode(errors='replace').strip()}). It needs user namespaces: on "
                "Ubuntu 24.04 load its AppArmor profile (bwrap-userns-restrict); in a container, allow them."
            )
        finally:
            await process.aclose()

    async def _open(self, sandbox: pb.Sandbox) -> LocalSandbox:
        await self._probe()
        if any(field.name not in self._parents for field, _ in sandbox.limits.ListFields()):
            raise InvalidArgument("NOT_ENFORCEABLE", _NO_CGROUPS)
        groups = cgroups.Cgroups(self._parents, sandbox.external_id, sandbox.limits)
        if groups.folders:
            self.site.folder(sandbox.id).mkdir(parents=True, exist_ok=True)
            (self.site.folder(sandbox.id) / _CGROUPS_FILE).write_text("\n".join(groups.folders))
            try:
                groups.make()
            except OSError as error:
                await _remove_cgroups(self.site, sandbox)
                raise InvalidArgument(
                    "NOT_ENFORCEABLE",
                    f"The limits could not be set ({error}). Ask for less than the server has.",
                ) from None
        namespaces: Sequence[int] = ()
        if sandbox.network != pb.Sandbox.OPEN:
            namespaces = await self._new_network(self._program, ["--unshare-user", "--ro-bind", "/", "/"])
        return BubblewrapSandbox(self.site, sandbox, self._launcher, self._program, namespaces, groups)

    async def _clear_remains(self, sandbox: pb.Sandbox) -> None:
        await anyio.to_thread.run_sync(kill_marked, f"{sandbox.external_id}-")
        await _remove_cgroups(self.site, sandbox)

    async def aclose(self) -> None:
        self._launcher.close()


def _unavailable(message: str) -> SandlotError:
    return FailedPrecondition("PROVIDER_UNAVAILABLE", message)
