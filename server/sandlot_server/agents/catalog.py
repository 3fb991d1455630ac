"""The agents that a server offers: built in, named in the config file, or added by a plug-in."""

import functools
import os
import pkgutil
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from sandlot import v1 as pb
from sandlot_server.agents.acp.launch import plain_variables
from sandlot_server.agents.contract import Adapter
from sandlot_server.agents.install import Installer, Program, Progress, release_of, with_release
from sandlot_server.agents.install.own_program import own_program
from sandlot_server.config import AgentConfig
from sandlot_server.errors import FailedPrecondition, InvalidArgument, SandlotError, suggest
from sandlot_server.sandboxes.contract import Sandbox

__all__ = ["BUILT_IN", "Catalog", "Program"]

BUILT_IN = ("amp", "builtin", "claude", "codex", "cursor", "gemini", "opencode", "pi")
ACP = "acp"  # a protocol, and no agent by itself
ENTRY_POINT_GROUP = "sandlot.agents"

_ID = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.A)
_EXACT_VERSION = re.compile(r"\d+\.\d+\.\d+(-[\w.-]+)?", re.A)


class Catalog:
    def __init__(
        self, agents: Mapping[str, AgentConfig], agents_dir: Path, environ: Mapping[str, str]
    ) -> None:
        self._configs = {name.lower() if name.lower() in BUILT_IN else name: c for name, c in agents.items()}
        self._path = environ.get("PATH", os.defpath)
        self._installer = Installer(agents_dir, environ)
        self._places = agents_dir, environ
        self._adapters: dict[str, Adapter] = {}
        for agent_id, config in self._configs.items():
            self._check(agent_id, config)

    def ids(self) -> list[str]:
        return sorted({*BUILT_IN, *self._plug_ins, *self._configs})

    def config(self, agent_id: str) -> AgentConfig:
        return self._configs.get(agent_id) or AgentConfig()

    def get(self, agent_id: str) -> Adapter:
        if agent_id not in self._adapters:
            if agent_id not in self._configs and not self._has_adapter(agent_id):
                message = f"There is no agent {agent_id[:100]!r}. {suggest(agent_id, self.ids())}"
                raise InvalidArgument("UNKNOWN_AGENT", message)
            self._adapters[agent_id] = self._configured(agent_id)
        return self._adapters[agent_id]

    def describe(self, agent_id: str) -> pb.Agent:
        """All but `features` and `credentials_present`. An agent that cannot be used has `error`."""
        agent = pb.Agent(id=agent_id, title=agent_id)
        try:
            adapter = self.get(agent_id)
            agent.title, agent.note, agent.verified = adapter.title, adapter.note, adapter.verified
            agent.default_endpoint = adapter.default_endpoint
            agent.apis.extend(adapter.apis)
            if adapter.package:
                agent.version = release_of(adapter.package)
                agent.installed = self._installer.has(adapter.package)
                agent.installed_version = agent.version if agent.installed else ""
            else:
                agent.installed = self._find(adapter.command) is not None
        except FailedPrecondition as error:
            agent.error = error.message
        return agent

    async def ensure(self, agent_id: str, progress: Progress) -> Program:
        """How to run the agent, once it is installed if need be."""
        adapter, config = self.get(agent_id), self.config(agent_id)
        if adapter.package:
            program = await self._installer.ensure(adapter.package, progress)
            return Program(program.command, [*program.mounts, *(config.mounts or ())], config.env)
        if command := self._find(adapter.command):
            path = config.env.get("PATH", self._path)
            program = await own_program(command, path, self._installer.node_tools, progress)
            mounts = program.mounts if config.mounts is None else [*config.mounts, Path(command[0])]
            return Program(command, mounts, {**plain_variables(config), **program.env})
        if config.command:  # it may be in the sandbox's image; if not, starting it says so
            return Program(config.command, config.mounts or (), plain_variables(config))
        raise FailedPrecondition(
            "AGENT_NOT_INSTALLED",
            f"Sandlot cannot install {adapter.title}, and {adapter.command[0]} is not on the server's PATH. "
            f"Install it, or set `command` under [agents.{agent_id}] in the config file.",
        )

    async def ensure_inside(
        self, agent_id: str, sandbox: Sandbox, folder: str, progress: Progress
    ) -> Program:
        """As `ensure`, for a sandbox that cannot see this machine's files. A command is the image's own."""
        from sandlot_server.agents.install.remote import RemoteInstaller

        adapter, config = self.get(agent_id), self.config(agent_id)
        if not adapter.package:
            return Program(adapter.command, env=plain_variables(config))
        installer = RemoteInstaller(*self._places, sandbox, folder, progress)
        return replace(await installer.ensure(adapter.package), env=config.env)

    def _find(self, command: Sequence[str]) -> list[str] | None:
        found = shutil.which(os.path.expanduser(command[0]), path=self._path)  # noqa: PTH111  (keeps "./")
        return [str(Path(found).absolute()), *command[1:]] if found else None

    def _configured(self, agent_id: str) -> Adapter:
        config = self.config(agent_id)
        model = config.protocol.lower() or agent_id
        adapter = replace(self._load(model), id=agent_id)
        if model != agent_id:
            adapter = replace(adapter, title=agent_id, verified=adapter.verified and not config.command)
        if config.api:
            adapter = replace(adapter, apis=(config.api,))
        if config.state_paths:
            adapter = replace(adapter, state_paths=[str(PurePosixPath(path)) for path in config.state_paths])
        if config.command:
            return replace(adapter, package=None, command=config.command)
        if config.version and adapter.package:
            return replace(adapter, package=with_release(adapter.package, config.version))
        if config.version or not (adapter.package or adapter.command):
            raise FailedPrecondition(
                "AGENT_UNAVAILABLE",
                f"Sandlot cannot install {agent_id}. In its config, set `command` and no `version`.",
            )
        return adapter

    def _load(self, name: str) -> Adapter:
        built_in = name in BUILT_IN or name == ACP
        reference = f"sandlot_server.agents.{name}:ADAPTER" if built_in else self._plug_ins[name]
        try:
            adapter = pkgutil.resolve_name(reference)
            if not isinstance(adapter, Adapter):
                raise TypeError(f"it is a {type(adapter).__name__}, not an Adapter")
        except FailedPrecondition:  # it has said what it lacks
            raise
        except (Exception, SystemExit) as error:  # someone else's code must not take the server down
            raise FailedPrecondition(
                "AGENT_UNAVAILABLE",
                f"The adapter {reference} failed to load: {type(error).__name__}: {error}. "
                "Repair or uninstall its package.",
            ) from None
        return adapter

    def _has_adapter(self, name: str) -> bool:
        return name in BUILT_IN or name in self._plug_ins

    def _has_login(self, name: str) -> bool:
        try:
            return bool(self._load(name).login_paths)
        except FailedPrecondition:  # the agent is listed with that error
            return True

    @functools.cached_property
    def _plug_ins(self) -> dict[str, str]:
        from importlib.metadata import entry_points

        return {point.name: point.value for point in entry_points(group=ENTRY_POINT_GROUP)}

    def _check(self, agent_id: str, config: AgentConfig) -> None:
        def mistake(cause: str) -> SandlotError:
            return InvalidArgument("BAD_CONFIG", f"[agents.{agent_id}] in the config file: {cause}")

        protocol = config.protocol.lower()
        if not _ID.fullmatch(agent_id):
            raise mistake("an agent's name is at most 64 letters, digits, dots, dashes and underscores.")
        if not protocol and not self._has_adapter(agent_id):
            known = suggest(agent_id, {*BUILT_IN, *self._plug_ins})
            raise mistake(f'there is no such agent. {known} To add one, set protocol = "acp" and `command`.')
        if protocol and protocol != ACP and not self._has_adapter(protocol):
            raise mistake(f"unknown protocol. {suggest(protocol, {ACP, *BUILT_IN, *self._plug_ins})}")
        if protocol == ACP and not config.command:
            raise mistake('an ACP agent needs a command, such as command = ["my-agent", "--acp"].')
        if protocol != ACP and (key := "mode" if config.mode else "api" if config.api else ""):
            raise mistake(f'`{key}` is only for an agent with protocol = "acp". Remove it.')
        takes_address = any("{base_url}" in value for value in config.env.values())
        if config.api and not takes_address:
            raise mistake(
                'with `api`, `env` must pass the endpoint on, as in OPENAI_BASE_URL = "{base_url}".'
            )
        if protocol == ACP and takes_address and not config.api:
            raise mistake(
                '`env` has {base_url}. Name the API that the agent speaks, as in api = "openai-chat".'
            )
        for mount in config.mounts or ():
            if not mount.exists():
                raise mistake(f"mounts has {str(mount)!r}, which does not exist.")
        for path in map(PurePosixPath, config.state_paths):
            if path.is_absolute() or ".." in path.parts or not path.parts or path.parts[0] == "~":
                raise mistake(f'state_paths has {str(path)!r}. Give a path under HOME, such as ".my-agent".')
        if config.loop and (protocol or agent_id) != "builtin":
            raise mistake('`loop` is only for the builtin agent. Remove it, or set protocol = "builtin".')
        if config.use_login and not self._has_login(protocol or agent_id):
            raise mistake("Sandlot knows of no login for this agent. Remove `use_login`.")
        if config.command and config.version:
            raise mistake("`version` has no effect on a `command`. Remove one of them.")
        if config.version and not _EXACT_VERSION.fullmatch(config.version):
            raise mistake(f"version is {config.version!r}. Give an exact one, such as 1.2.3.")
