"""agentOS: a small system in WebAssembly and V8, on this machine. Each command gets a VM, in its own Node."""

import json
import os
import shlex
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn

from anyio.abc import ByteStream

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition, InvalidArgument, PermissionDenied, SandlotError
from sandlot_server.sandboxes import commands
from sandlot_server.sandboxes.contract import Command, Process, Site
from sandlot_server.sandboxes.host import HostProvider
from sandlot_server.sandboxes.local import mounts
from sandlot_server.sandboxes.local.launcher import Launcher
from sandlot_server.sandboxes.local.process import Start, start_process
from sandlot_server.sandboxes.local.sandbox import LocalSandbox

PACKAGE = "@rivet-dev/agentos-core"
VERSION = "0.2.21"


def _library(site: Site) -> Path:
    return site.agents_dir / "agentos/node_modules" / PACKAGE / "dist/index.js"


def _node(site: Site) -> str | None:
    return shutil.which("node", path=site.environ.get("PATH", os.defpath))


def _lacks(what: str) -> SandlotError:
    return InvalidArgument(
        "UNSUPPORTED_FEATURE", f"An agentOS sandbox has no {what}. Choose another provider."
    )


class AgentOsSandbox(LocalSandbox):
    def __init__(self, site: Site, record: pb.Sandbox, launcher: Launcher) -> None:
        super().__init__(site, record)
        self._launcher = launcher

    async def _start(self, command: Command, cwd: str, home: str) -> Process:
        if command.terminal:
            raise _lacks("terminals")
        if Path(self.workspace).resolve() != Path(self.workspace):
            raise FailedPrecondition(
                "SANDBOX_GONE", "The workspace was replaced by a link. Restore the folder."
            )
        if Path(cwd).is_relative_to(self.workspace) and not Path(cwd).is_dir():
            raise commands.bad_cwd(cwd, "No such folder")
        inside = {
            "library": str(_library(self.site)),
            "argv": list(command.argv),
            "env": commands.environment({}, command, home),
            "cwd": cwd,
            "folders": [self.workspace, home],
        }
        # agentOS leaves its scratch files behind when it is killed; here they go with the sandbox.
        (scratch := self.site.folder(self.record.id) / "scratch").mkdir(parents=True, exist_ok=True)
        env = {"SANDLOT_COMMAND": json.dumps(inside), "HOME": str(scratch), "TMPDIR": str(scratch)}
        node = [_node(self.site) or "node", str(Path(__file__).with_name("run.mjs"))]
        argv = ["/bin/sh", "-c", 'exec "$@" 3>&2 2>/dev/null', "sh", *node]
        return await start_process(self._launcher, Start(argv, env, "/", self._new_mark()), self._gone)

    async def dial(self, port: int) -> ByteStream:
        raise _lacks("ports that can be reached from outside")

    def expose(self, serve: Callable[[ByteStream], Awaitable[None]]) -> NoReturn:
        raise _lacks("way to the server's services")


class AgentOsProvider(HostProvider):
    async def describe(self) -> pb.Provider:
        remedy = ""
        if not (_library(self.site).exists() and _node(self.site)):
            prefix = shlex.quote(str(self.site.agents_dir / "agentos"))
            install = f"npm install --ignore-scripts --prefix {prefix} {PACKAGE}@{VERSION}"
            remedy = f"Put Node on PATH, and run `{install}`."
        return pb.Provider(
            description="A shell, text tools and Node in WebAssembly and V8, with no network. "
            "It runs no native programs, so its only agent is `builtin`.",
            available=not remedy,
            remedy=remedy,
            isolates=True,
            keeps_key_outside=True,
            networks=[pb.Sandbox.MODEL_ONLY],
            local_workspace=True,
            suspend_keeps=pb.Provider.WORKSPACE,
            no_native_programs=True,
        )

    async def _open(self, sandbox: pb.Sandbox) -> LocalSandbox:
        if private := mounts.private_folders(self.site, sandbox.workspace):
            raise PermissionDenied(
                "CWD_NOT_ALLOWED",
                f"The workspace holds the server's folder {private[0]}, which agentOS cannot hide. "
                "Use a project's folder.",
            )
        return AgentOsSandbox(self.site, sandbox, self._launcher)
