"""`sandlot projects`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from sandlot import v1 as pb
from sandlot_server.cli.options import Json, Server
from sandlot_server.cli.parsing import Argument, Group, Option
from sandlot_server.cli.screen import print_json, print_list
from sandlot_server.cli.settings import BudgetOptions, rules

app = Group(help="Manage teams' projects, and their limits.")

Name = Annotated[str, Argument(metavar="PROJECT")]


def _names(help: str) -> Any:
    return Option(metavar="NAME", help=f"{help} An empty value clears the list.")


@dataclass(frozen=True)
class Limits:
    monthly: BudgetOptions
    endpoint: Annotated[list[str] | None, _names("An endpoint that it may use.")] = None
    provider: Annotated[list[str] | None, _names("A sandbox provider.")] = None
    network: Annotated[list[str] | None, _names("model-only, allow-list or open.")] = None
    profile: Annotated[list[str] | None, _names("A profile.")] = None
    git: Annotated[list[str] | None, _names("A [git.NAME] table.")] = None
    workspace_root: Annotated[list[str] | None, _names("A folder of the server.")] = None
    deny: Annotated[list[str] | None, Option(metavar="RULE", help="As for `run`, in every session.")] = None
    ask: Annotated[list[str] | None, Option(metavar="RULE", help="Ask, whatever a session allows.")] = None
    max_live_agents: Annotated[int | None, Option(metavar="N", help="At once; 0 for no bound.")] = None

    def fields(self) -> dict[str, Any]:
        """Those that were given."""
        lists = {
            "endpoints": self.endpoint,
            "providers": self.provider,
            "networks": [each.upper().replace("-", "_") for each in self.network or ()],
            "profiles": self.profile,
            "git": self.git,
            "workspace_roots": self.workspace_root,
        }
        given: dict[str, Any] = {name: list(filter(None, values)) for name, values in lists.items() if values}
        if self.deny or self.ask:
            given["permission_policy"] = {"rules": [*rules(self.deny, "deny"), *rules(self.ask, "ask")]}
        others = {"monthly_budget": self.monthly.budget(), "max_live_agents": self.max_live_agents}
        return given | {name: value for name, value in others.items() if value is not None}


@app.add()
def create(*, name: Name, limits: Limits, server: Server) -> None:
    """Make a project. Its budget is for each month."""
    with server.connect() as client:
        print(client.create_project(name, **limits.fields()).id)


@app.add()
def update(*, name: Name, limits: Limits, server: Server) -> None:
    """Replace the limits that are given."""
    with server.connect() as client:
        client.update_project(name, **limits.fields())


@app.add("list")
def list_projects(*, as_json: Json = False, server: Server) -> None:
    """List projects."""

    def row(it: pb.Project) -> Sequence[object]:
        budget = (
            f"${it.monthly_budget.max_cost_usd:,.2f}" if it.monthly_budget.HasField("max_cost_usd") else "-"
        )
        return (
            it.id,
            budget,
            it.max_live_agents or "-",
            ", ".join(it.providers) or "-",
            ", ".join(it.git) or "-",
        )

    with server.connect() as client:
        print_list(client.projects(), ("ID", "A MONTH", "AGENTS", "PROVIDERS", "GIT"), row, as_json)


@app.add()
def show(*, name: Name, server: Server) -> None:
    """Print all its limits, as JSON."""
    with server.connect() as client:
        print_json(client.project(name))


@app.add()
def delete(*, name: Name, server: Server) -> None:
    """Delete one that has no session, with its keys and environments."""
    with server.connect() as client:
        client.delete_project(name)


@app.add()
def audit(*, as_json: Json = False, server: Server) -> None:
    """List the changes to projects and keys, with who made them."""

    def row(it: pb.AuditEntry) -> Sequence[object]:
        return f"{it.time.ToDatetime():%Y-%m-%d %H:%M:%S}", it.actor, it.action, it.project, it.key_id

    with server.connect() as client:
        print_list(client.audit(), ("TIME (UTC)", "BY", "CHANGE", "PROJECT", "KEY"), row, as_json)
