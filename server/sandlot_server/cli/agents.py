"""`sandlot agents`: what can be run. With no server named, an embedded one answers."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Annotated

import sandlot
from sandlot import v1 as pb
from sandlot_server.cli import options
from sandlot_server.cli.parsing import Argument, Group, Option
from sandlot_server.cli.screen import Screen, print_json, print_list, print_table

app = Group(help="List and install agents. No running server is needed.")

AgentId = Annotated[str, Argument(metavar="AGENT")]
_SUPPORT = {value: name.lower() for name, value in pb.Agent.Support.items()}


@dataclass(frozen=True)
class AnyServer(options.Server):
    config: options.ConfigFile = None

    def open(self) -> AbstractContextManager[sandlot.Client]:
        self.refuse_unused(embedded=not self.address, config=self.config)
        return self.connect() if self.address else sandlot.embedded(config=self.config)


@app.add("list")
def list_agents(*, as_json: options.Json = False, server: AnyServer) -> None:
    """List the agents."""

    def row(it: pb.Agent) -> Sequence[object]:
        return it.id, it.title, it.version or "-", status(it), _key(it), _yes_no(it.verified)

    with server.open() as client:
        print_list(client.agents(), ("ID", "NAME", "VERSION", "STATUS", "KEY", "VERIFIED"), row, as_json)


@app.add()
def show(*, agent_id: AgentId, as_json: options.Json = False, server: AnyServer) -> None:
    """Show an agent and its features."""
    with server.open() as client:
        agent = client.agent(agent_id)
    if as_json:
        print_json(agent)
        return
    facts = {
        "agent": f"{agent.id} ({agent.title})",
        "version": agent.version,
        "status": agent.error or status(agent),
        "endpoint": agent.default_endpoint,
        "key": _key(agent),
        "APIs": ", ".join(agent.apis),
        "verified": _yes_no(agent.verified),
        "note": agent.note,
    }
    print_table((name, value) for name, value in facts.items() if value)
    print()
    features = [(name, _SUPPORT.get(support, support)) for name, support in sorted(agent.features.items())]
    print_table([("FEATURE", "SUPPORT"), *features])


@app.add()
def install(*, agent_ids: Annotated[list[str], Argument(metavar="AGENT")], server: AnyServer) -> None:
    """Install agents now, instead of on first use."""
    screen = Screen()
    with server.open() as client:
        for known in [client.agent(agent_id) for agent_id in agent_ids]:  # a typo fails before any download
            agent = client.install_agent(known.id, lambda message: screen.note(message, "dim"))
            screen.result(" ".join(filter(None, [agent.id, agent.installed_version, "is installed.\n"])))


@app.add()
def models(
    *,
    agent_id: AgentId,
    endpoint: Annotated[str, Option(metavar="NAME", help="Instead of the agent's default.")] = "",
    as_json: options.Json = False,
    server: AnyServer,
) -> None:
    """List the models that an agent offers."""

    def row(it: pb.Model) -> Sequence[object]:
        return it.id, it.title, ", ".join(it.efforts)

    with server.open() as client:
        print_list(client.models(agent_id, endpoint=endpoint), ("ID", "NAME", "EFFORTS"), row, as_json)


def status(agent: pb.Agent) -> str:
    if agent.error:
        return "unavailable"
    if agent.installed:
        return "installed"
    return "installs on first use" if agent.version else "not found"


def _key(agent: pb.Agent) -> str:
    return "present" if agent.credentials_present else "missing"


def _yes_no(value: bool) -> str:
    return "yes" if value else "no"
