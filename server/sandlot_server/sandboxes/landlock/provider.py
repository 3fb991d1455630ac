import functools
import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import anyio

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition, PermissionDenied
from sandlot_server.sandboxes import commands
from sandlot_server.sandboxes.contract import Command, Process, Site
from sandlot_server.sandboxes.host import HostProvider, inherited_variables
from sandlot_server.sandboxes.landlock import kernel, rules
from sandlot_server.sandboxes.landlock.toolchains import VERSION_FILES, Toolchains
from sandlot_server.sandboxes.local import git_layout, mounts, seccomp
from sandlot_server.sandboxes.local.launcher import Launcher
from sandlot_server.sandboxes.local.paths import remove_folder
from sandlot_server.sandboxes.local.process import Start, start_process
from sandlot_server.sandboxes.local.sandbox import LocalSandbox

_MISSING = (
    "This kernel has no Landlock. It needs Linux 5.13 or later with `landlock` in its `lsm=` list, and a "
    "container must allow its system calls."
)
_GAPS = {
    kernel.SINCE[kernel.REFER]: "renaming a file into another folder fails (works from Linux 5.19)",
    kernel.SCOPES_SINCE: "signals and abstract sockets reach outside (stopped from Linux 6.12)",
    kernel.SINCE[kernel.RESOLVE_UNIX]: "a Docker or D-Bus socket is a way out (stopped from Linux 7.1)",
}
_OVERRIDE_PERMISSIONS = 1 << 1  # CAP_DAC_OVERRIDE


class Machine(NamedTuple):
    """What is the same for every sandbox."""

    rules: Sequence[rules.Rule]
    env: Mapping[str, str]


class LandlockSandbox(LocalSandbox):
    stops_setuid = True

    def __init__(self, site: Site, record: pb.Sandbox, launcher: Launcher, machine: Machine) -> None:
        super().__init__(site, record)
        self._launcher = launcher
        self._machine = machine
        self._base = {**inherited_variables(site.environ), **machine.env}

    async def _start(self, command: Command, cwd: str, home: str) -> Process:
        workspace = Path(self.workspace)
        mounts.require_real(workspace)
        # Not in HOME, whose path is too long for the sockets that programs make here.
        temporary = _temporary(self.site, self.record) / hashlib.sha256(home.encode()).hexdigest()[:8]
        temporary.mkdir(mode=0o700, parents=True, exist_ok=True)
        granted = await anyio.to_thread.run_sync(lambda: list(self._rules(command, Path(home), temporary)))
        with kernel.ruleset([*self._machine.rules, *granted]) as ruleset:
            start = Start(
                command.argv,
                commands.environment(self._base | {"TMPDIR": str(temporary)}, command, home),
                cwd,
                self._new_mark(),
                command.terminal,
                ruleset=ruleset,
                # Root keeps what it needs to work in a folder of another user's. Landlock still confines it.
                capabilities=_OVERRIDE_PERMISSIONS if os.geteuid() == 0 != workspace.stat().st_uid else 0,
                seccomp=seccomp.program(workspace, truncation=kernel.abi() < kernel.SINCE[kernel.TRUNCATE]),
            )
            return await start_process(self._launcher, start, self._gone)

    def _rules(self, command: Command, home: Path, temporary: Path) -> Iterator[rules.Rule]:
        site, workspace = self.site, Path(self.workspace)
        repository = git_layout.around(site, workspace)
        programs = Toolchains(site.user_home)
        programs.add_programs(command.mounts)
        yield from ((folder, kernel.WRITE) for folder in (workspace, home, temporary))
        yield from rules.around(site.config.writable, kernel.WRITE, [*site.hidden, site.agents_dir])
        readable = [*site.config.readable, *command.mounts, *programs.outermost()]
        yield from rules.around(readable, kernel.READ, [*site.hidden, *programs.credentials])
        # The repository of a workspace that the server made lies in the data folder.
        holes = [path for path in site.hidden if not workspace.is_relative_to(path)]
        yield from rules.around(repository.git_folders, kernel.WRITE, holes)
        yield from rules.around(repository.checkouts, kernel.READ, holes)
        # An installed agent may lie in the data folder.
        yield from ((path, kernel.READ) for path in command.mounts if path.is_relative_to(site.agents_dir))
        yield from ((above / name, kernel.READ_FILE) for above in workspace.parents for name in VERSION_FILES)

    async def stop(self) -> None:
        await super().stop()
        await anyio.to_thread.run_sync(remove_folder, _temporary(self.site, self.record))


def _temporary(site: Site, sandbox: pb.Sandbox) -> Path:
    return site.data_dir / "tmp" / sandbox.external_id[-10:]


class LandlockProvider(HostProvider):
    async def describe(self) -> pb.Provider:
        version = kernel.abi()
        description = (
            "The machine's programs and network. Only the workspace, HOME and TMPDIR are writable, and the "
            "server's and the user's other files are out of reach."
        )
        if version:
            gaps = "; ".join(gap for since, gap in _GAPS.items() if version < since)
            enforced = f"files, but {gaps}" if gaps else "files, signals and Unix sockets"
            description += f" This kernel (Landlock ABI {version}) confines {enforced}."
        return pb.Provider(
            description=description,
            available=version > 0,
            remedy="" if version else _MISSING,
            isolates=True,
            keeps_key_outside=True,
            networks=[pb.Sandbox.OPEN],
            local_workspace=True,
            suspend_keeps=pb.Provider.WORKSPACE,
        )

    def check_workspace(self, sandbox: pb.Sandbox) -> None:
        """Landlock cannot hide anything inside a folder that it grants."""
        if private := mounts.private_folders(self.site, sandbox.workspace):
            raise PermissionDenied(
                "CWD_NOT_ALLOWED",
                f"The workspace {sandbox.workspace} holds the server's {private[0]}, which `landlock` cannot "
                "protect there. Use a project's folder, keep the server's files elsewhere, or choose the "
                "provider `bubblewrap`.",
            )

    @functools.cached_property
    def _machine(self) -> Machine:
        tools = Toolchains(self.site.user_home)
        tools.add_environment(self.site.environ)
        granted = rules.around(tools.outermost(), kernel.READ, [*self.site.hidden, *tools.credentials])
        return Machine([*rules.system(self.site.hidden), *granted], tools.env)

    async def _open(self, sandbox: pb.Sandbox) -> LocalSandbox:
        if not kernel.abi():
            raise FailedPrecondition("PROVIDER_UNAVAILABLE", _MISSING)
        self.check_workspace(sandbox)  # again, since the server's folders may have moved
        machine = await anyio.to_thread.run_sync(lambda: self._machine)
        return LandlockSandbox(self.site, sandbox, self._launcher, machine)

    async def _clear_remains(self, sandbox: pb.Sandbox) -> None:
        await super()._clear_remains(sandbox)
        await anyio.to_thread.run_sync(remove_folder, _temporary(self.site, sandbox))
