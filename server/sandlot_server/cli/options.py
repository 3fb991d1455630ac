"""Groups of options that several commands share."""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Annotated

from click import BadParameter, Context, Parameter

import sandlot
from sandlot._sync.client import connect_to
from sandlot._target import Target
from sandlot_server.cli.parsing import Option
from sandlot_server.config import durations

# A wrong address is reported at once, but a server that has answered is given time to restart.
FIRST_CONTACT_SECONDS = 1
RESTART_SECONDS = 60

Json = Annotated[bool, Option("--json", help="Print JSON, one message a line.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Approve all that the agent asks to do.")]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show reasoning, and all of each output.")]
ConfigFile = Annotated[
    Path | None,
    Option("--config", metavar="FILE", help="The embedded server's config file. [default: SANDLOT_CONFIG]"),
]


@dataclass(frozen=True)
class Server:
    address: Annotated[
        str | None, Option(envvar="SANDLOT_ADDRESS", metavar="HOST:PORT|unix:PATH", help="The server.")
    ] = None
    token: Annotated[
        str | None,
        Option("--token", metavar="TOKEN", help="Its token. [default: SANDLOT_TOKEN, or the local one]"),
    ] = None
    project: Annotated[
        str | None, Option(metavar="ID", help="For the main token. [default: SANDLOT_PROJECT, or `default`]")
    ] = None

    def target(self) -> Target:
        return Target.find(self.address, self.token, None, self.project)

    def connect(self) -> sandlot.Client:
        return connect_to(self.target(), FIRST_CONTACT_SECONDS)

    def refuse_unused(self, *, embedded: bool, **for_embedded: object) -> None:
        """Refuses the options that are for the other kind of server."""
        if embedded and (self.token or self.project):
            flag = "--token" if self.token else "--project"
            raise BadParameter("an embedded server is used. Drop it, or add --address.", param_hint=flag)
        for name, value in for_embedded.items():
            if value and self.address:
                raise BadParameter(
                    f"it is for an embedded server, but the one at {self.address} is used. "
                    "Drop it, or drop --address and SANDLOT_ADDRESS.",
                    param_hint=f"--{name.replace('_', '-')}",
                )


def not_empty(context: Context, parameter: Parameter, value: str | None) -> str | None:
    """An unset shell variable must not widen a token, lift isolation or pick another turn."""
    source = context.get_parameter_source(parameter.name or "")
    if value == "" and source and source.name == "COMMANDLINE":
        raise BadParameter("it is empty. Give it a value, or leave it out.")
    return value


def duration(text: str, flag: str) -> timedelta:
    if (seconds := durations.parse_seconds(text)) is None:
        raise BadParameter(f"{text!r} is not a duration. {durations.REMEDY}", param_hint=flag)
    return timedelta(seconds=seconds)


def pairs(texts: list[str] | None, flag: str) -> dict[str, str]:
    result = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise BadParameter(f"{text!r} is not NAME=VALUE.", param_hint=flag)
        result[name] = value
    return result
