"""The providers that this server has. Each is imported when it is first used."""

import functools
import pkgutil

from sandlot import v1 as pb
from sandlot_server.config.schema import SandboxesConfig
from sandlot_server.errors import FailedPrecondition, InvalidArgument, PermissionDenied, suggest
from sandlot_server.sandboxes.contract import Provider, Site

BUILT_IN = {
    "landlock": "sandlot_server.sandboxes.landlock.provider:LandlockProvider",
    "host": "sandlot_server.sandboxes.host:HostProvider",
    "bubblewrap": "sandlot_server.sandboxes.bubblewrap.provider:BubblewrapProvider",
    "docker": "sandlot_server.sandboxes.docker.provider:DockerProvider",
    "agentos": "sandlot_server.sandboxes.agentos:AgentOsProvider",
    **{
        name: f"sandlot_server.sandboxes.vendors:{name.upper()}"
        for name in ("e2b", "daytona", "boxd", "vercel", "freestyle", "kubernetes")
    },
}
_DEFAULTS = ("landlock", "bubblewrap")  # if the operator names none, the first of these that works


class Registry:
    def __init__(self, config: SandboxesConfig, site: Site) -> None:
        self._config = config
        self._site = site
        self._loaded: dict[str, Provider] = {}
        named = config.default or ("host" if config.allowed == ("host",) else "")
        candidates = (named,) if named else _DEFAULTS
        for name in (*candidates, *(config.allowed or ()), *config.images):
            self._target(name)
        self._defaults = list(filter(self._allowed, candidates))
        self._chosen = named
        if not self._defaults:
            raise InvalidArgument(
                "BAD_CONFIG",
                f"The default provider is {candidates[0]!r}, which is not in sandboxes.allowed. "
                "Add it, or set sandboxes.default.",
            )

    async def default(self) -> str:
        """Raises if none was named and none that confines works. It never falls back to `host`."""
        if self._chosen:
            return self._chosen
        remedies = []
        for name in self._defaults:
            if (provider := await self._describe(name)).available:
                self._chosen = name
                return name
            remedies.append(f"{name}: {provider.remedy}")
        raise FailedPrecondition(
            "NO_SANDBOX",
            f"Nothing on this machine can confine an agent. {' '.join(remedies)} Or run it unconfined, by "
            'naming the provider `host`: `--sandbox host`, or default = "host" under [sandboxes].',
        )

    @functools.cached_property
    def _targets(self) -> dict[str, str]:
        from importlib.metadata import entry_points

        return {point.name: point.value for point in entry_points(group="sandlot.providers")} | BUILT_IN

    def _target(self, name: str) -> str:
        if target := BUILT_IN.get(name) or self._targets.get(name):
            return target
        raise InvalidArgument(
            "UNKNOWN_PROVIDER", f"There is no sandbox provider {name[:100]!r}. {suggest(name, self._targets)}"
        )

    def _allowed(self, name: str) -> bool:
        return self._config.allowed is None or name in self._config.allowed

    def require_allowed(self, name: str) -> None:
        self._target(name)
        if not self._allowed(name):
            raise PermissionDenied(
                "PROVIDER_NOT_ALLOWED",
                f"This server does not allow the sandbox provider {name!r} (sandboxes.allowed). "
                f"Use one of: {', '.join(self._config.allowed or ())}.",
            )

    def get(self, name: str) -> Provider:
        if name not in self._loaded:
            target = self._target(name)
            try:
                self._loaded[name] = pkgutil.resolve_name(target)(self._site)
            except Exception as error:
                raise FailedPrecondition(
                    "PROVIDER_UNAVAILABLE",
                    f"The sandbox provider {name!r} did not load ({error}). Install its package again.",
                ) from error
        return self._loaded[name]

    async def describe(self, name: str) -> pb.Provider:
        described = await self._describe(name)
        if name in self._defaults:
            try:
                described.is_default = name == await self.default()
            except FailedPrecondition:
                described.is_default = name == self._defaults[0]
        return described

    async def _describe(self, name: str) -> pb.Provider:
        described = pb.Provider(id=name, allowed=self._allowed(name))
        try:
            described.MergeFrom(await self.get(name).describe())
        except FailedPrecondition as error:
            described.remedy = error.message
        return described

    def names(self) -> list[str]:
        return sorted(self._targets)

    async def aclose(self) -> None:
        while self._loaded:
            await self._loaded.popitem()[1].aclose()
