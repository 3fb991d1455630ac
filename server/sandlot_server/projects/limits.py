"""What a project may use. In `default`, an empty list limits nothing."""

import secrets
from collections.abc import Collection, Sequence
from pathlib import Path

from sandlot import v1 as pb
from sandlot_server.errors import PermissionDenied
from sandlot_server.scoping import DEFAULT, scoped
from sandlot_server.workspaces import settings
from sandlot_server.workspaces.manager import Workspaces


def check_endpoint(project: pb.Project, name: str) -> None:
    if project.endpoints and name not in project.endpoints:
        raise _not_allowed(
            project,
            "ENDPOINT_NOT_ALLOWED",
            f"the endpoint {name!r}" if name else "the server's own login",
            project.endpoints,
        )


def has_profile(project: pb.Project, name: str) -> bool:
    return not project.profiles or name in project.profiles


def check_profile(project: pb.Project, name: str) -> None:
    if name and not has_profile(project, name):
        raise _not_allowed(project, "PROFILE_NOT_ALLOWED", f"the profile {name[:100]!r}", project.profiles)


def check_network(project: pb.Project, network: pb.Sandbox.Network.ValueType) -> None:
    if project.networks and network not in project.networks:
        names = list(map(pb.Sandbox.Network.Name, project.networks))
        raise _not_allowed(
            project, "NETWORK_NOT_ALLOWED", f"the network rule {pb.Sandbox.Network.Name(network)}", names
        )


def has_provider(project: pb.Project, provider: pb.Provider) -> bool:
    return (
        provider.id in project.providers if project.providers else provider.isolates or project.id == DEFAULT
    )


def git_tables(project: pb.Project) -> Collection[str] | None:
    """None for all."""
    return None if project.id == DEFAULT and not project.git else project.git


def workspace_roots(project: pb.Project) -> Sequence[Path] | None:
    """None for wherever the server allows."""
    return (
        None
        if project.id == DEFAULT and not project.workspace_roots
        else list(map(Path, project.workspace_roots))
    )


async def check_sandbox(workspaces: Workspaces, project: pb.Project, sandbox: pb.Sandbox) -> None:
    """For one whose defaults are filled in."""
    await _check_provider(workspaces, project, sandbox.provider)
    check_network(project, sandbox.network)


async def settle_sandbox(workspaces: Workspaces, project: pb.Project, asked: pb.Sandbox) -> pb.Sandbox:
    """The settings that a new sandbox would get. `asked` gets the project's provider, if it needs one."""
    if project.providers and not asked.provider:
        default = (await workspaces.provider("")).id
        asked.provider = default if default in project.providers else project.providers[0]
    provider = await _check_provider(workspaces, project, asked.provider)
    sandbox = settings.validate(asked, provider, workspaces.site.config)
    check_network(project, sandbox.network)
    return sandbox


async def prepare_sandbox(workspaces: Workspaces, project: pb.Project, asked: pb.Sandbox) -> None:
    """Makes `asked` a sandbox of the project, or refuses it."""
    if project != pb.Project(id=DEFAULT):
        await settle_sandbox(workspaces, project, asked)
    if project.id != DEFAULT:
        asked.id = scoped(project.id, asked.id or f"sbx_{secrets.token_hex(10)}")


async def _check_provider(workspaces: Workspaces, project: pb.Project, name: str) -> pb.Provider:
    workspaces.check_provider((provider := await workspaces.provider(name)).id)
    if not has_provider(project, provider):
        allowed = project.providers or ["a provider that isolates"]
        raise _not_allowed(project, "PROVIDER_NOT_ALLOWED", f"the sandbox provider {provider.id!r}", allowed)
    return provider


def _not_allowed(project: pb.Project, reason: str, what: str, allowed: Collection[str]) -> PermissionDenied:
    return PermissionDenied(
        reason,
        f"The project {project.id!r} may not use {what}. Use {' or '.join(allowed)}, or ask the operator.",
    )
