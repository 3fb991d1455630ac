"""The agents as callers see them: what each can do here, its installation, and its models."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager

import anyio

from sandlot import v1 as pb
from sandlot_server.agents.contract import Feature
from sandlot_server.agents.features import require, support
from sandlot_server.errors import FailedPrecondition, InvalidArgument, NotFound
from sandlot_server.scoping import scoped
from sandlot_server.sessions.commands.lifecycle import delete_session, start_session
from sandlot_server.sessions.driver.driver import Driver
from sandlot_server.sessions.driver.registry import Registry
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.log.ids import new_id
from sandlot_server.store.contract import DRAFT_PREFIX


@contextmanager
def _addressed() -> Iterator[None]:
    """Here the agent is the resource that the call addresses, not a setting."""
    try:
        yield
    except InvalidArgument as error:
        if error.reason != "UNKNOWN_AGENT":
            raise
        raise NotFound("AGENT_NOT_FOUND", error.message) from None


def describe(services: Services, agent_id: str) -> pb.Agent:
    with _addressed():
        agent = services.catalog.describe(agent_id)
    if agent.error:
        return agent
    adapter, config = services.catalog.get(agent_id), services.catalog.config(agent_id)
    agent.features.update({feature.value: how for feature, how in support(adapter).items()})
    if config.use_login:
        agent.default_endpoint = ""
        agent.credentials_present = any(
            (services.login_home / path).is_file() for path in adapter.login_paths
        )
    elif adapter.default_endpoint:
        agent.credentials_present = services.endpoints.has_key(adapter.default_endpoint)
    else:
        variable = adapter.key_variable
        agent.credentials_present = not variable or bool(
            services.environ.get(variable) or config.env.get(variable)
        )
    return agent


async def install(registry: Registry, agent_id: str) -> AsyncGenerator[pb.InstallAgentResponse, None]:
    services = registry.services
    with _addressed():
        services.catalog.get(agent_id)
    report, steps = anyio.create_memory_object_stream[str](max_buffer_size=10_000)

    async def work() -> None:
        with report:
            await services.catalog.ensure(agent_id, report.send_nowait)

    installing = registry.spawn(work)
    async for step in steps:
        yield pb.InstallAgentResponse(message=step)
    await installing()
    yield pb.InstallAgentResponse(message=f"{agent_id} is ready.", agent=describe(services, agent_id))


async def list_models(registry: Registry, project: str, agent_id: str, endpoint: str) -> Sequence[pb.Model]:
    """Only a running agent knows, so one is started in a session that is never listed."""
    with _addressed():
        adapter = registry.services.catalog.get(agent_id)
    require(adapter, Feature.LIST_MODELS, "ListModels")
    session = pb.Session(
        id=DRAFT_PREFIX + scoped(project, new_id("probe")), agent=agent_id, endpoint=endpoint
    )

    async def probe() -> Sequence[pb.Model]:
        await registry.exclusively(session.id, lambda: start_session(registry, session))
        try:
            return await registry.command(session.id, _ask_for_models)
        finally:
            await delete_session(registry, session.id)

    return await registry.spawn(probe)()


async def _ask_for_models(driver: Driver) -> Sequence[pb.Model]:
    if (models := await driver.list_models()) is None:
        cause = driver.state.session.error.message
        raise FailedPrecondition("AGENT_FAILED", f"The agent did not list its models. {cause}")
    return models
