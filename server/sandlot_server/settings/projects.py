"""Checks what an operator asks of a project."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from sandlot import v1 as pb
from sandlot_server.config.loader import typed_path
from sandlot_server.config.messages import mistake, read_message
from sandlot_server.errors import InvalidArgument, SandlotError, suggest
from sandlot_server.policy.validation import validate_policy
from sandlot_server.settings import validation
from sandlot_server.settings.validation import Offerings

_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
_MAX_BYTES = 256 << 10


def read_tables(tables: Mapping[str, Any], path: Path) -> dict[str, pb.Project]:
    projects = {
        name: read_message(table, pb.Project(), path, f"projects.{name}") for name, table in tables.items()
    }
    for name, project in projects.items():
        if project.id:
            raise mistake(path, f"projects.{name}.id", "its table's name is its id. Remove this.")
        project.id = name
        project.workspace_roots[:] = [
            str(path.absolute().parent / typed_path(it)) for it in project.workspace_roots
        ]
    return projects


def check_tables(
    server: Offerings, projects: Mapping[str, pb.Project], git: Collection[str], path: Path
) -> None:
    for name, project in projects.items():
        try:
            validate_project(server, project, git)
        except SandlotError as error:
            raise mistake(path, f"projects.{name}", error.message) from None
        project.from_config = True


def validate_project(server: Offerings, project: pb.Project, git: Collection[str]) -> None:
    """Fills in the defaults too."""
    validation.drop_output_fields(project)
    if not _ID.fullmatch(project.id):
        raise InvalidArgument("BAD_ID", "A project needs an id of up to 64 letters, digits, '-' and '_'.")
    if project.ByteSize() > _MAX_BYTES:
        raise InvalidArgument("BAD_SETTING", "A project may take 256 KiB. Shorten its longest setting.")
    known: dict[str, Collection[str]] = {
        "endpoints": server.endpoints.names(),
        "providers": server.workspaces.provider_names(),
        "profiles": [profile.id for profile in server.profiles.all()],
        "git": git,
    }
    for field, names in known.items():
        for name in set(getattr(project, field)) - set(names):
            raise InvalidArgument(
                "BAD_SETTING", f"{field}: the server has no {name[:100]!r}. {suggest(name, names)}"
            )
    if not all(project.networks):
        raise InvalidArgument("BAD_NETWORK", "Each of networks is MODEL_ONLY, ALLOW_LIST or OPEN.")
    if not all(root.startswith("/") and "\0" not in root for root in project.workspace_roots):
        raise InvalidArgument("BAD_SETTING", "Each of workspace_roots must be an absolute path.")
    if project.max_live_agents < 0:
        raise InvalidArgument("BAD_SETTING", "max_live_agents must not be negative. Unset, it is no bound.")
    validation.check_budget(None, project.monthly_budget)
    if project.HasField("permission_policy"):
        policy = project.permission_policy
        policy.default_action = policy.default_action or policy.ALLOW
        validate_policy(policy, None)
