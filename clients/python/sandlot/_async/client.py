"""A connection to a server, and the calls that concern no single session."""

import shlex
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, Self, Unpack

from sandlot import _fields, _inputs, _tools
from sandlot import v1 as pb
from sandlot._async import runtime
from sandlot._async.calls import Calls
from sandlot._async.environments import EnvironmentCalls
from sandlot._async.projects import ProjectCalls
from sandlot._async.sandbox import Sandbox
from sandlot._async.session import Session
from sandlot._embedded import EmbeddedServer
from sandlot._errors import AlreadyExists
from sandlot._target import StrPath, Target, Tls
from sandlot._tunnel import Starter, Tunnel, through_command

SILENCE_SECONDS = 45.0  # three of the server's heartbeats
MAX_REQUEST_BYTES = 32 << 20


def connect(
    address: str | None = None,
    *,
    token: str | None = None,
    tls: Tls | None = None,
    project: str | None = None,
    retry_for: float | None = None,
    silence: float = SILENCE_SECONDS,
    max_request_bytes: int = MAX_REQUEST_BYTES,
) -> "Client":
    """A client of the server at `address`, else at SANDLOT_ADDRESS, else on this machine.

    The token is `token`, else SANDLOT_TOKEN, else, for an address on this machine only, the local server's.
    A key has its own project. For the main token it is `project`, else SANDLOT_PROJECT, else `default`.
    Calls are retried while the server is out of reach, for `retry_for` seconds: by default 30, or an hour
    while the client watches a session. A watch that hears nothing for `silence` seconds connects anew.
    """
    return Client(Calls(Target.find(address, token, tls, project), retry_for, silence, max_request_bytes))


def connect_to(target: Target, retry_for: float | None) -> "Client":
    return Client(Calls(target, retry_for, SILENCE_SECONDS, MAX_REQUEST_BYTES))


@asynccontextmanager
async def embedded(
    *, data_dir: StrPath | None = None, config: StrPath | None = None, env: Mapping[str, str] | None = None
) -> AsyncIterator["Client"]:
    """Starts a private server, which stops when the block or this process ends.

    Its sessions are thrown away unless there is a `data_dir`. `env` replaces the environment it inherits.
    """
    server = EmbeddedServer(data_dir, config, env)
    try:
        target = await runtime.blocking(server.wait_until_ready)
        # Nobody restarts this server, so waiting long for it is useless.
        async with connect_to(target, 2) as client:
            yield client
    finally:
        await runtime.blocking(server.stop)


@asynccontextmanager
async def inside(
    via: Sequence[str] | Starter, *, program: str = "sandlot", retry_for: float | None = None
) -> AsyncIterator["Client"]:
    """A client of the server inside a sandbox, which is started if need be, and runs on after the block.

    It needs no port: the connection goes over the stdio of a command there. `via` is the start of a command
    line that runs one, such as ["docker", "exec", "-i", "box"]. Or it is a blocking function that starts a
    shell line, and returns a function that writes text to its stdin together with its output as it comes.
    """
    if isinstance(via, str):
        via = shlex.split(via)
    tunnel = Tunnel(via if callable(via) else through_command(via), program)
    try:
        target = await runtime.blocking(tunnel.wait_until_ready)
        async with connect_to(target, retry_for) as client:
            yield client
    finally:
        tunnel.stop()


class Client(EnvironmentCalls, ProjectCalls):
    """Made by `connect`, `embedded` or `inside`."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._stub = calls.agents

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Closes the connection. The server's sessions and turns go on."""
        await self._calls.close()

    @property
    def address(self) -> str:
        return self._calls.target.address

    @property
    def retry_for(self) -> float:
        """As in `connect`. Raise it to fail fast on a wrong address, and still sit out a restart."""
        return self._calls.patience

    @retry_for.setter
    def retry_for(self, seconds: float | None) -> None:
        self._calls.retry_for = seconds

    async def agents(self) -> AsyncIterator[pb.Agent]:
        async for page in self._calls.pages(self._stub.ListAgents, pb.ListAgentsRequest()):
            for agent in page.agents:
                yield agent

    async def agent(self, agent_id: str) -> pb.Agent:
        return await self._calls.unary(self._stub.GetAgent, pb.GetAgentRequest(agent_id=agent_id))

    async def install_agent(
        self, agent_id: str, on_progress: Callable[[str], object] | None = None
    ) -> pb.Agent:
        """Installs an agent now instead of on first use."""
        request = pb.InstallAgentRequest(agent_id=agent_id)
        agent = pb.Agent()
        async for step in self._calls.resuming(self._stub.InstallAgent, request):
            if on_progress and step.message:
                on_progress(step.message)
            agent = step.agent
        return agent

    async def models(self, agent_id: str, *, endpoint: str = "") -> AsyncIterator[pb.Model]:
        """The models that an agent offers. The agent is started, and installed if need be."""
        request = pb.ListModelsRequest(agent_id=agent_id, endpoint=endpoint)
        async for page in self._calls.pages(self._stub.ListModels, request, timeout=None):
            for model in page.models:
                yield model

    async def profiles(self) -> AsyncIterator[pb.Profile]:
        async for page in self._calls.pages(self._stub.ListProfiles, pb.ListProfilesRequest()):
            for profile in page.profiles:
                yield profile

    async def profile(self, profile_id: str) -> pb.Profile:
        return await self._calls.unary(self._stub.GetProfile, pb.GetProfileRequest(profile_id=profile_id))

    async def examples(self, profile_id: str) -> AsyncIterator[pb.Example]:
        """A profile's examples, marked turns included."""
        request = pb.ListExamplesRequest(profile_id=profile_id)
        async for page in self._calls.pages(self._stub.ListExamples, request):
            for example in page.examples:
                yield example

    async def create_session(
        self,
        agent: str = "",
        *,
        profile: str = "",
        id: str | None = None,
        cwd: StrPath | None = None,
        sandbox: pb.Sandbox | _inputs.Fields | str | None = None,
        sandbox_id: str = "",
        environment: str = "",
        ref: str = "",
        **settings: Unpack[_inputs.Settings],
    ) -> Session:
        """Takes the fields of `sandlot.v1.Session`. A string for `sandbox` names its provider."""
        fields: dict[str, Any] = {
            "id": id or _inputs.new_id(),
            "profile": profile,
            "environment": environment,
            "ref": ref,
            "cwd": self._workspace(cwd),
            "sandbox": _inputs.sandbox(sandbox),
            **settings,
        }
        fields["tools"], functions = _tools.sort_out(settings.get("tools", ()))
        session = _fields.message(pb.Session, {"agent": agent, "sandbox_id": sandbox_id, **fields})
        request = pb.CreateSessionRequest(session=session)
        return Session(self._calls, await self._calls.unary(self._stub.CreateSession, request), functions)

    async def session(self, session_id: str, *, tools: Iterable[_tools.Toolable] = ()) -> Session:
        """A session that exists. `tools` are the functions for tools that it has declared."""
        request = pb.GetSessionRequest(session_id=session_id)
        info = await self._calls.unary(self._stub.GetSession, request)
        return Session(self._calls, info, _tools.sort_out(tools)[1])

    async def sessions(
        self,
        *,
        state: pb.Session.State.ValueType | str | None = None,
        labels: Mapping[str, str] | None = None,
        parent_session_id: str = "",
    ) -> AsyncIterator[pb.Session]:
        """Newest first. With `parent_session_id`, only the children of that session."""
        fields: dict[str, Any] = {"state": state, "labels": map("=".join, (labels or {}).items())}
        request = _fields.message(pb.ListSessionsRequest, {"parent_session_id": parent_session_id, **fields})
        async for page in self._calls.pages(self._stub.ListSessions, request):
            for session in page.sessions:
                yield session

    async def import_session(
        self,
        archive: StrPath | bytes,
        *,
        id: str | None = None,
        cwd: StrPath | None = None,
        endpoint: str = "",
        sandbox: pb.Sandbox | _inputs.Fields | str | None = None,
        secrets: Mapping[str, str] | None = None,
        trust_settings: bool = False,
    ) -> Session:
        """Makes a session from an exported archive. It gets a new id; `id=""` keeps the archive's.

        No archive holds secrets, so give them again. Without `trust_settings`, what could run code or widen
        the agent's rights is left out, and named in the session's `left_out`.
        """
        source = archive if isinstance(archive, bytes) else Path(archive).expanduser()
        if isinstance(source, Path):
            source.open("rb").close()  # gRPC would hide a failure inside the stream of requests
        first = pb.ImportSessionRequest(
            id=_inputs.new_id() if id is None else id,
            cwd=self._workspace(cwd),
            endpoint=endpoint,
            sandbox=_inputs.sandbox(sandbox),
            secrets=secrets,
            trust_settings=trust_settings,
        )

        def requests() -> Iterator[pb.ImportSessionRequest]:
            yield first
            for chunk in _inputs.chunks(source):
                request = pb.ImportSessionRequest()
                request.archive.data = chunk
                yield request

        try:
            info = await self._calls.retrying(
                lambda: self._stub.ImportSession(requests(), metadata=self._calls.metadata)
            )
        except AlreadyExists:
            if id is not None:
                raise
            return await self.session(first.id)  # an earlier attempt arrived, and its reply was lost
        return Session(self._calls, info)

    async def providers(self) -> AsyncIterator[pb.Provider]:
        """The kinds of sandbox, with what each enforces and whether it works on the server."""
        async for page in self._calls.pages(self._calls.sandboxes.ListProviders, pb.ListProvidersRequest()):
            for provider in page.providers:
                yield provider

    async def create_sandbox(
        self,
        provider: str = "",
        *,
        id: str | None = None,
        workspace: StrPath | None = None,
        **settings: Unpack[_inputs.SandboxSettings],
    ) -> Sandbox:
        """Takes the fields of `sandlot.v1.Sandbox`. Sessions join it through `sandbox_id`."""
        fields: dict[str, Any] = {"id": id or _inputs.new_id(), "workspace": self._workspace(workspace)}
        fields.update(settings)
        request = pb.CreateSandboxRequest(
            sandbox=_fields.message(pb.Sandbox, {"provider": provider, **fields})
        )
        info = await self._calls.unary(self._calls.sandboxes.CreateSandbox, request, timeout=None)
        return Sandbox(self._calls, info)

    async def sandbox(self, sandbox_id: str) -> Sandbox:
        """A sandbox that exists."""
        request = pb.GetSandboxRequest(sandbox_id=sandbox_id)
        return Sandbox(self._calls, await self._calls.unary(self._calls.sandboxes.GetSandbox, request))

    async def sandboxes(self) -> AsyncIterator[pb.Sandbox]:
        async for page in self._calls.pages(self._calls.sandboxes.ListSandboxes, pb.ListSandboxesRequest()):
            for sandbox in page.sandboxes:
                yield sandbox

    async def create_token(
        self,
        name: str = "",
        *,
        read_only: bool = False,
        admin: bool = False,
        session_id: str = "",
        ttl: float | timedelta | None = None,
    ) -> pb.Token:
        """A token with fewer rights, to hand to a browser or another service."""
        token = pb.Token(name=name, read_only=read_only, admin=admin, session_id=session_id)
        if ttl is not None:
            token.ttl.FromTimedelta(_fields.duration(ttl, "ttl"))
        return await self._calls.unary(self._stub.CreateToken, pb.CreateTokenRequest(token=token))

    def _workspace(self, cwd: StrPath | None) -> str:
        return _inputs.workspace(cwd, local=self._calls.target.is_local)
