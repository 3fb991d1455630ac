"""How `run`, `chat` and `acp` come by a server and a session."""

import os
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import anyio
from click import BadParameter

import sandlot
from sandlot import aio
from sandlot import v1 as pb
from sandlot._async.client import connect_to
from sandlot._locations import data_dir
from sandlot._target import Target, local_address
from sandlot_server.cli import kept, options
from sandlot_server.cli.dialogue import confirmed
from sandlot_server.cli.isolation import SandboxOptions
from sandlot_server.cli.parsing import Option
from sandlot_server.cli.repository import RepositoryOptions
from sandlot_server.cli.screen import Screen
from sandlot_server.cli.settings import SessionOptions
from sandlot_server.config.merging import laid_over

_LOOKUP_SECONDS = 3
_SCRIPTED = "The agent is real, but the model is scripted: it follows the directives in the prompt."


@dataclass(frozen=True)
class Place:
    """Which session it is, and where that works."""

    repository: RepositoryOptions
    profile: Annotated[
        str | None,
        Option(
            "--profile",
            "-p",
            metavar="NAME",
            callback=options.not_empty,
            help="Settings from the config file.",
        ),
    ] = None
    cwd: Annotated[
        Path | None, Option(metavar="DIR", help="The workspace. [default: the current folder]")
    ] = None
    sandbox: Annotated[
        str | None,
        Option(
            metavar="PROVIDER",
            callback=options.not_empty,
            help="What confines the agent: by default `landlock`. `host` does not.",
        ),
    ] = None
    sandbox_id: Annotated[
        str, Option(metavar="ID", callback=options.not_empty, help="Work in this shared sandbox instead.")
    ] = ""
    session_id: Annotated[
        str | None,
        Option(
            "--session",
            "-s",
            metavar="ID",
            callback=options.not_empty,
            help="Continue this session, or start it.",
        ),
    ] = None
    latest: Annotated[bool, Option("--continue", "-c", help="Continue this folder's latest session.")] = False
    data_dir: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the embedded server's sessions here.")
    ] = None
    config: options.ConfigFile = None


@dataclass(frozen=True)
class Opened:
    client: aio.Client
    session: aio.Session
    is_new: bool
    server: str  # for people
    keeper: kept.Kept | None

    def introduce(self, screen: Screen) -> None:
        info = self.session.info
        line = (
            f"Session {info.id} on the {self.server}, sandbox {info.sandbox.provider}, workspace {info.cwd}"
        )
        screen.note(line, "dim")
        if not (self.is_new or info.environment) and Path(info.cwd) != Path.cwd():
            screen.note(f"This session works in {info.cwd}, not in the current folder.", "yellow")
        if info.endpoint == "scripted":
            screen.note(_SCRIPTED, "dim")

    def record(self, session: aio.Session, title: str = "") -> None:
        """Lets other commands find a session of an embedded server."""
        if self.keeper:
            self.keeper.record(session.info, title)


@dataclass(frozen=True)
class Opening:
    settings: SessionOptions
    place: Place
    isolation: SandboxOptions
    server: options.Server

    def check(self) -> None:
        place = self.place
        place.repository.check()
        self.server.refuse_unused(embedded=self._is_embedded, config=place.config, data_dir=place.data_dir)
        if place.latest and place.session_id:
            raise BadParameter("give either --continue or --session.")
        if not (self.settings.agent or place.profile or place.session_id or place.latest):
            cause = "name one, such as claude or codex; see `sandlot agents list`."
            raise BadParameter(cause, param_hint="--agent")
        if place.config and not self._is_embedded:
            cause = "it is for an embedded server, but this machine's would be used. Add --data-dir."
            raise BadParameter(cause, param_hint="--config")

    @asynccontextmanager
    async def open(
        self, folder: Path, *, may_join: bool = False, extra: dict[str, Any] | None = None
    ) -> AsyncIterator[Opened]:
        """`folder` is where the user is. `extra` are further settings."""
        stack = ExitStack()
        try:
            target, where, keeper = await anyio.to_thread.run_sync(
                stack.enter_context, self._server(folder, may_join)
            )
            async with connect_to(target, options.FIRST_CONTACT_SECONDS) as client:
                session, is_new = await self._session_or_advice(client, folder, where, extra or {})
                if off := self.settings.turned_off(session.info):
                    await session.update(**off)
                if not self._is_embedded:  # nobody restarts an embedded one
                    client.retry_for = None
                opened = Opened(client, session, is_new, where, keeper)
                if is_new:
                    opened.record(session)
                yield opened
        finally:
            stack.close()

    @property
    def _is_embedded(self) -> bool:
        place = self.place
        if self.server.address or place.data_dir:
            return not self.server.address
        if place.session_id and kept.holding(place.session_id):
            return True
        return not (place.sandbox_id or (place.session_id and kept.machine_has_a_server()))

    @contextmanager
    def _server(self, folder: Path, may_join: bool) -> Iterator[tuple[Target, str, kept.Kept | None]]:
        place, url = self.place, self.place.repository.url
        if not self._is_embedded:
            yield (target := self.server.target()), f"server at {target.address}", None
            return
        given = place.config or os.environ.get("SANDLOT_CONFIG")
        config = str(Path(given).expanduser().absolute()) if given else ""
        if place.data_dir:
            with kept.embedded(place.data_dir, config, url) as target:
                yield target, _describe(config), None
            return
        keeper = self._earlier_run(folder) or kept.create(kept.Index(str(folder), repository=url))
        keeper.index.config = config or keeper.index.config
        with keeper.reach(shared=True, may_join=may_join) as target:
            yield target, _describe(keeper.index.config), keeper

    def _earlier_run(self, folder: Path) -> kept.Kept | None:
        if not self.place.latest:
            return kept.holding(self.place.session_id) if self.place.session_id else None
        found = [
            (entry.info, run)
            for run in kept.everything()
            for entry in run.index.sessions.values()
            if self._belongs(entry.info, folder, run.index.started_in == str(folder))
        ]
        latest = _latest((info for info, _ in found), folder)
        return next(run for info, run in found if info is latest)

    def _belongs(self, info: pb.Session, folder: Path, began_here: bool) -> bool:
        if info.parent_session_id:
            return False
        if environment := self.place.repository.environment_id:
            return info.environment == environment
        if self.place.cwd:
            return Path(info.cwd) == self.place.cwd.resolve()
        return began_here or Path(info.cwd) == folder

    async def _session_or_advice(
        self, client: aio.Client, folder: Path, where: str, extra: dict[str, Any]
    ) -> tuple[aio.Session, bool]:
        place = self.place
        sandbox = self.isolation.fields() | ({"provider": place.sandbox} if place.sandbox else {})
        settings = self.settings.settings()
        for name, value in extra.items():
            settings[name] = (
                [*settings.get(name, ()), *value]
                if isinstance(value, list)
                else settings.get(name, {}) | value
            )
        if session := await self._existing(client, folder):
            await self._change(session, sandbox, settings)
            return session, False
        try:
            return await self._create(client, folder, sandbox, settings), True
        except sandlot.NotFound as error:
            if error.reason != "PROFILE_NOT_FOUND":
                raise
            hint = await _how_to_reach_profile(place.profile or "") if self._is_embedded else ""
            raise sandlot.NotFound(
                error.reason, f"{error.message} This run uses the {where}. {hint}".strip()
            ) from None
        except sandlot.FailedPrecondition as error:
            offer = f"{error.message}\nRun it on `host` now, where it can read and change all that you can?"
            if error.reason != "NO_SANDBOX" or not confirmed(offer):
                raise
        return await self._create(client, folder, sandbox | {"provider": "host"}, settings), True

    async def _existing(self, client: aio.Client, folder: Path) -> aio.Session | None:
        place = self.place
        if place.latest:
            is_own = self._is_embedded and not place.data_dir  # the server was chosen for this folder
            found = [info async for info in client.sessions() if self._belongs(info, folder, is_own)]
            return await client.session(_latest(found, folder).id)
        try:
            return await client.session(place.session_id) if place.session_id else None
        except sandlot.NotFound as error:
            if self.settings.agent or place.profile:
                return None
            remedy = f"{error.message} To start it, use `run` or `chat` with --agent."
            raise sandlot.NotFound(error.reason, remedy) from None

    async def _create(
        self, client: aio.Client, folder: Path, sandbox: dict[str, Any], settings: dict[str, Any]
    ) -> aio.Session:
        place = self.place
        base = (await client.profile(place.profile)).session if place.profile else pb.Session()
        has_workspace = base.cwd or base.sandbox_id or base.environment or place.sandbox_id
        fields: dict[str, Any] = {
            **await place.repository.fields(client),
            "id": place.session_id,
            "profile": place.profile or "",
            "cwd": place.cwd or (None if has_workspace or place.repository.environment_id else folder),
            "sandbox": sandbox or None,
            "sandbox_id": place.sandbox_id,
        }
        return await client.create_session(self.settings.agent or "", **fields, **settings)

    async def _change(self, session: aio.Session, sandbox: dict[str, Any], changes: dict[str, Any]) -> None:
        place, agent, info = self.place, self.settings.agent, session.info
        if place.cwd and place.cwd.resolve() != Path(info.cwd).resolve():
            raise BadParameter(f"the session works in {info.cwd}, which cannot change.", param_hint="--cwd")
        differs = {
            "sandbox": laid_over(info.sandbox, pb.Sandbox(**sandbox)) != info.sandbox
            or place.sandbox_id not in ("", info.sandbox_id),
            "repo": place.repository.environment_id not in ("", info.environment)
            or place.repository.ref not in ("", info.ref),
            "profile": place.profile not in (None, info.profile),
        }
        for name in filter(differs.get, differs):
            raise BadParameter(
                f"a session's {name} cannot change. Start a new session.", param_hint=f"--{name}"
            )
        if agent and agent != info.agent:
            changes["agent"] = agent
        else:  # repeating the first command must not need the session to be idle
            changes = {name: value for name, value in changes.items() if value != getattr(info, name)}
        if changes:
            await session.update(join=True, **changes)


def _latest(sessions: Iterable[pb.Session], folder: Path) -> pb.Session:
    if latest := max(sessions, key=lambda info: info.update_time.ToNanoseconds(), default=None):
        return latest
    cause = f"There is no session to continue in {folder}. Start one, or see `sandlot sessions list`."
    raise sandlot.NotFound("SESSION_NOT_FOUND", cause)


def _describe(config: str) -> str:
    return f"embedded server (config {config})" if config else "embedded server (no config file)"


async def _how_to_reach_profile(name: str) -> str:
    """Empty unless the server that runs on this machine has it."""
    if address := local_address(data_dir()):
        with suppress(sandlot.SandlotError), anyio.move_on_after(_LOOKUP_SECONDS):
            async with aio.connect(address, retry_for=0) as client:
                await client.profile(name)
            return f"The running server has that profile: add --address {address}, or --config with its file."
    return ""
