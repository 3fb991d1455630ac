"""Plain processes on the server's machine. It isolates nothing."""

import os
from collections.abc import Mapping

import anyio

from sandlot import v1 as pb
from sandlot_server.sandboxes import commands
from sandlot_server.sandboxes.contract import Command, Process, Site
from sandlot_server.sandboxes.local.launcher import Launcher
from sandlot_server.sandboxes.local.process import Start, start_process
from sandlot_server.sandboxes.local.sandbox import LocalProvider, LocalSandbox
from sandlot_server.sandboxes.local.strays import kill_marked

_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_INHERITED = (
    *("PATH", "TMPDIR", "USER", "LOGNAME"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"),
    *_PROXIES,
    *(name.lower() for name in _PROXIES),
)


def inherited_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """What a command needs of the server's environment to use this machine's programs and network."""
    inherited = {name: environ[name] for name in _INHERITED if name in environ}
    if any(name.upper() in _PROXIES for name in inherited):
        # Our own services are on loopback, which a proxy cannot reach.
        direct = inherited.get("no_proxy") or inherited.get("NO_PROXY", "")
        direct = direct if direct == "*" else f"{direct},{commands.LOOPBACK_NAMES}".lstrip(",")
        inherited |= {"no_proxy": direct, "NO_PROXY": direct, "NODE_USE_ENV_PROXY": "1"}
    return {"PATH": os.defpath} | commands.locale_variables(environ) | inherited


class HostSandbox(LocalSandbox):
    def __init__(self, site: Site, record: pb.Sandbox, launcher: Launcher) -> None:
        # A workspace such as the user's home holds the main token, which a read-only one must not reach.
        super().__init__(site, record, hidden=[site.data_dir])
        self._launcher = launcher
        self._base = inherited_variables(site.environ)

    async def _start(self, command: Command, cwd: str, home: str) -> Process:
        env = commands.environment(self._base, command, home)
        start = Start(command.argv, env, cwd, self._new_mark(), command.terminal)
        return await start_process(self._launcher, start, self._gone)


class HostProvider(LocalProvider):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._launcher = Launcher()

    async def describe(self) -> pb.Provider:
        return pb.Provider(
            description="Plain processes. An agent can read whatever the server can, its keys and token too.",
            available=True,
            networks=[pb.Sandbox.OPEN],
            local_workspace=True,
            suspend_keeps=pb.Provider.DISK,
        )

    async def _open(self, sandbox: pb.Sandbox) -> LocalSandbox:
        return HostSandbox(self.site, sandbox, self._launcher)

    async def _clear_remains(self, sandbox: pb.Sandbox) -> None:
        await anyio.to_thread.run_sync(kill_marked, f"{sandbox.external_id}-")

    async def aclose(self) -> None:
        self._launcher.close()
