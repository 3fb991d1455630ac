"""Gets everything ready for one run of a session's agent: its program, its HOME and its way to the model."""

import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace

from sandlot import v1 as pb
from sandlot_server.agents.contract import Adapter, Feature, Launch, Setup
from sandlot_server.errors import NotFound
from sandlot_server.repository.loading import Loaded, load
from sandlot_server.sandboxes.contract import Command, Home, Sandbox
from sandlot_server.scoping import folder_name
from sandlot_server.sessions.driver.agent.login import Login
from sandlot_server.sessions.driver.agent.model_calls import ModelCalls, relayed
from sandlot_server.sessions.driver.agent.model_keys import without_keys
from sandlot_server.sessions.driver.agent.snapshots import Snapshots
from sandlot_server.sessions.driver.agent.tools import offer_tools
from sandlot_server.sessions.driver.examiner import Examiner
from sandlot_server.sessions.driver.live_session import LiveSession
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.log.ids import new_id
from sandlot_server.settings.tools import with_secrets


@dataclass(frozen=True)
class Prepared:
    setup: Setup
    launch: Launch
    sandbox: Sandbox
    home: Home
    command: Command  # in the sandbox
    place: Sandbox  # where the agent's own process runs
    own_command: Command  # and how
    loaded: Loaded  # from the repository
    login: Login


@asynccontextmanager
async def prepare(
    live: LiveSession, examiner: Examiner, snapshots: Snapshots, calls: ModelCalls
) -> AsyncIterator[Prepared]:
    services, adapter, secrets = live.services, live.adapter, live.secrets()
    session = with_secrets(live.state.session, secrets)

    def progress(step: str) -> None:
        live.announce(pb.Notice(kind=pb.Notice.INSTALL, message=step))

    await _require_runnable(services, session.sandbox_id, session.agent)
    sandbox = await services.workspaces.open(session.sandbox_id, session.id)
    if folder := await services.workspaces.agents_folder(session.sandbox_id):
        program = await services.catalog.ensure_inside(adapter.id, sandbox, folder, progress)
    else:
        program = await services.catalog.ensure(adapter.id, progress)
    loaded = await load(services.workspaces, live.state.session, adapter, sandbox)
    for warning in loaded.warnings:
        live.announce(pb.Notice(kind=pb.Notice.WARNING, message=warning))
    if Feature.SYSTEM_PROMPT in adapter.native:
        session.system_prompt = "\n\n".join(filter(None, [session.system_prompt, loaded.instructions]))
    home = await sandbox.home(folder_name(session))
    await snapshots.restore_if_missing(home.files)
    await _write_skills(adapter, session, home)

    env = await without_keys(live, {**({} if adapter.outside else program.env), **session.env, **secrets})
    endpoint, login = None, Login(live, home.files, ())
    if session.endpoint:
        endpoint = await services.endpoints.resolve(session.endpoint, adapter.apis, secrets)
    elif services.catalog.config(adapter.id).use_login:
        login = Login(live, home.files, adapter.login_paths)
        await login.lend()
    elif key := services.environ.get(adapter.key_variable):
        env.setdefault(adapter.key_variable, key)

    # The sandbox of an agent that is outside needs no way to the model: to it, that agent is only commands.
    place = await services.workspaces.outside() if adapter.outside else sandbox
    has_login = endpoint is None and not adapter.outside
    api = endpoint.api if endpoint else ""

    def command_with(more: Mapping[str, str]) -> Command:
        return Command(
            (),
            access.variables({**env, **more}),
            session.cwd,
            folder_name(session),
            () if adapter.outside else program.mounts,
        )

    async with (
        services.workspaces.access(
            session.sandbox_id, live.announce, folder_name(session), has_login=has_login
        ) as access,
        relayed(live, endpoint, place, calls) as endpoint,
        offer_tools(
            live, examiner, list(session.mcp_servers), api, sandbox, command_with({}), place
        ) as servers,
    ):
        session.ClearField("mcp_servers")
        session.mcp_servers.extend(servers)
        conversation = live.state.note.conversation
        resume_token = conversation.resume_token if conversation.begun else ""
        setup = Setup(
            session,
            program.command,
            home.path,
            endpoint,
            resume_token,
            services.catalog.config(adapter.id),
            loaded.repository,
            new_id("run"),
        )
        launch = adapter.launch(setup)
        for path, text in launch.files.items():
            await home.files.write(path, text.encode(), mode=0o700 if text.startswith("#!") else 0o600)
        if adapter.outside:
            command = command_with({})
            own_command = Command(launch.argv, {**launch.env, **program.env})
        else:
            command = own_command = replace(command_with(launch.env), argv=launch.argv)
        yield Prepared(setup, launch, sandbox, home, command, place, own_command, loaded, login)


async def require_runnable(services: Services, session: pb.Session) -> None:
    """Its sandbox must be able to run every agent that may get its turns."""
    routes = (services.profiles.find(session.profile) or pb.Profile()).routes
    others: list[pb.AgentChoice | pb.Session] = [
        session.own_choice,
        *session.retry_policy.fallbacks,
        *(services.profiles.settings_of(route.profile) for route in routes),
    ]
    for agent_id in dict.fromkeys([session.agent, *(each.agent for each in others if each.agent)]):
        await _require_runnable(services, session.sandbox_id, agent_id)


async def _require_runnable(services: Services, sandbox_id: str, agent_id: str) -> None:
    if not services.catalog.get(agent_id).outside:
        await services.workspaces.require_native_programs(sandbox_id, agent_id)


async def _write_skills(adapter: Adapter, session: pb.Session, home: Home) -> None:
    if not adapter.skills_path:
        return
    with suppress(NotFound):
        await home.files.delete(adapter.skills_path, recursive=True)
    for skill in session.skills:
        # A JSON string is also a YAML one, so no description can break out of the header.
        description = json.dumps(skill.description, ensure_ascii=False)
        text = f"---\nname: {skill.name}\ndescription: {description}\n---\n\n{skill.instructions}\n"
        for path, content in {**skill.files, "SKILL.md": text}.items():
            mode = 0o755 if content.startswith("#!") else 0o644
            await home.files.write(f"{adapter.skills_path}/{skill.name}/{path}", content.encode(), mode=mode)
