"""`sandlot environments`: the repositories that a server's sessions start from."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from sandlot import v1 as pb
from sandlot_server.cli.isolation import SandboxOptions
from sandlot_server.cli.options import Json, Server, duration, not_empty, pairs
from sandlot_server.cli.parsing import Argument, Group, Option
from sandlot_server.cli.repository import as_url
from sandlot_server.cli.screen import Screen, print_json, print_list, print_table, word
from sandlot_server.cli.settings import read_secrets
from sandlot_server.cli.text import plain_output
from sandlot_server.config.merging import laid_over

app = Group(help="Manage the environments of the server at SANDLOT_ADDRESS, or on this machine.")

Name = Annotated[str, Argument(metavar="ENVIRONMENT")]


@dataclass(frozen=True)
class Settings:
    isolation: SandboxOptions
    ref: Annotated[str | None, Option(metavar="NAME", help="A branch, a tag or a commit.")] = None
    setup: Annotated[str | None, Option(metavar="SCRIPT", help="Makes a fresh clone ready.")] = None
    refresh: Annotated[str | None, Option(metavar="SCRIPT", help="Brings a build up to a new commit.")] = None
    setup_network: Annotated[
        Literal["model-only", "allow-list", "open"] | None,
        Option(help="What the scripts can reach. [default: open]"),
    ] = None
    setup_host: Annotated[
        list[str] | None, Option(metavar="HOST[:PORT]", help="Let them reach this host.")
    ] = None
    setup_secret: Annotated[
        list[str] | None, Option(metavar="NAME", help="Give them this variable of yours.")
    ] = None
    setup_timeout: Annotated[str | None, Option(metavar="DURATION", help="For each. [default: 30m]")] = None
    env: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="For the scripts and the agents.")] = (
        None
    )
    sandbox: Annotated[
        str, Option(metavar="PROVIDER", callback=not_empty, help="Instead of the default.")
    ] = ""

    def fields(self, sandbox: pb.Sandbox) -> dict[str, Any]:
        """Those that were given."""
        network = self.setup_network or ("allow-list" if self.setup_host else None)
        asked = pb.Sandbox(provider=self.sandbox, **self.isolation.fields())
        given = {
            "ref": self.ref,
            "setup": self.setup,
            "refresh": self.refresh,
            "setup_network": network and network.upper().replace("-", "_"),
            "setup_allowed_hosts": network and self.setup_host,
            "setup_secrets": read_secrets(self.setup_secret) or None,
            "setup_timeout": self.setup_timeout and duration(self.setup_timeout, "--setup-timeout"),
            "env": pairs(self.env, "--env") or None,
            "sandbox": laid_over(sandbox, asked) if asked.ListFields() else None,
        }
        return {name: value for name, value in given.items() if value is not None}


@app.add()
def create(
    *,
    name: Name,
    repo: Annotated[str, Option(metavar="URL", help="The repository.")],
    settings: Settings,
    server: Server,
) -> None:
    """Store an environment. `build` tries it."""
    with server.connect() as client:
        print(client.create_environment(name, git_url=as_url(repo), **settings.fields(pb.Sandbox())).id)


@app.add()
def update(
    *,
    name: Name,
    repo: Annotated[str, Option(metavar="URL", callback=not_empty, help="The repository.")] = "",
    settings: Settings,
    server: Server,
) -> None:
    """Replace the settings that are given."""
    with server.connect() as client:
        fields = settings.fields(client.environment(name).sandbox)
        client.update_environment(name, git_url=repo and as_url(repo), **fields)


@app.add("list")
def list_environments(*, as_json: Json = False, server: Server) -> None:
    """List environments."""

    def row(it: pb.Environment) -> Sequence[object]:
        return it.id, it.git_url, it.ref or "-", _build(it)

    with server.connect() as client:
        print_list(client.environments(), ("ID", "REPOSITORY", "REF", "LATEST BUILD"), row, as_json)


@app.add()
def show(*, name: Name, as_json: Json = False, server: Server) -> None:
    """Show its settings, and the end of its latest build's output."""
    with server.connect() as client:
        it = client.environment(name)
    if as_json:
        print_json(it)
        return
    facts = {
        "repository": it.git_url,
        "ref": it.ref,
        "setup": it.setup,
        "refresh": it.refresh,
        "setup network": " ".join([word(it, "setup_network"), *it.setup_allowed_hosts]),
        "setup secrets": ", ".join(it.setup_secret_names),
        "sandbox": it.sandbox.provider,
        "latest build": _build(it),
    }
    print_table((fact, value) for fact, value in facts.items() if value)
    Screen(sys.stdout).note(plain_output(it.latest_build.output or it.latest_build.error))


@app.add()
def build(
    *,
    name: Name,
    cancel: Annotated[bool, Option("--cancel", help="Stop the build under way instead.")] = False,
    server: Server,
) -> None:
    """Build it anew, and show the output. Ctrl-C cancels that, unless a session waits for it."""
    screen = Screen()
    with server.connect() as client:
        if cancel:
            client.cancel_build(name)
            return
        done = client.build_environment(name, lambda text: screen.result(plain_output(text)))
    screen.note(f"Built {name} at {done.commit}.", "green")


@app.add()
def delete(*, name: Name, server: Server) -> None:
    """Delete it and its builds. Its sessions go on."""
    with server.connect() as client:
        client.delete_environment(name)


def _build(it: pb.Environment) -> str:
    return f"{word(it.latest_build, 'state')} {it.latest_build.commit[:12]}" if it.latest_build.state else "-"
