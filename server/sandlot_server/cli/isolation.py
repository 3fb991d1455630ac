"""The options that become a sandbox's settings, and finding the sandbox that a name stands for."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import click
from click import BadParameter

import sandlot
from sandlot import v1 as pb
from sandlot_server.cli.parsing import Argument, Option

SandboxName = Annotated[str, Argument(metavar="SANDBOX", help="A sandbox's id, or a session's.")]


@dataclass(frozen=True)
class SandboxOptions:
    image: Annotated[str | None, Option(metavar="NAME", help="For a provider that runs images.")] = None
    network: Annotated[
        Literal["model-only", "allow-list", "open"] | None,
        Option(help="What it can reach. [default: model-only, if it is isolated]"),
    ] = None
    allow_host: Annotated[
        list[str] | None, Option(metavar="HOST[:PORT]", help="Let it reach this host; may start with `*.`.")
    ] = None
    memory: Annotated[str | None, Option(metavar="SIZE", help="Its memory limit, such as 512M or 4G.")] = None
    cpus: Annotated[float | None, Option(metavar="N", help="Its limit in cores; may be a fraction.")] = None
    max_processes: Annotated[
        int | None,
        Option(metavar="N", type=click.IntRange(1, 2**31 - 1), help="Its limit in processes and threads."),
    ] = None

    def fields(self) -> dict[str, Any]:
        """Those that were given."""
        network = self.network or ("allow-list" if self.allow_host else "")
        limits = pb.Sandbox.Limits(
            memory_bytes=_size(self.memory or "0"), cpus=self.cpus or 0, max_processes=self.max_processes or 0
        )
        given = {
            "image": self.image,
            "network": network and pb.Sandbox.Network.Value(network.upper().replace("-", "_")),
            "allowed_hosts": self.allow_host,
            "limits": limits if limits.ListFields() else None,
        }
        return {name: value for name, value in given.items() if value}


def _size(text: str) -> int:
    found = re.fullmatch(r"(\d{1,6}(?:\.\d+)?)\s*([kmgt])(?:i?b)?|(\d{1,15})", text.strip().lower())
    if not found:
        raise BadParameter(f"{text!r} is not a size. Write 512M or 4G.", param_hint="--memory")
    return int(found[3] or float(found[1]) * 1024 ** ("kmgt".index(found[2]) + 1))


def find_sandbox(client: sandlot.Client, name: str) -> sandlot.Sandbox:
    try:
        return client.sandbox(name)
    except (sandlot.NotFound, sandlot.PermissionDenied):  # a session's token is told nothing of other names
        try:
            return client.session(name).sandbox()
        except sandlot.NotFound:
            raise sandlot.NotFound(
                "SANDBOX_NOT_FOUND", f"There is no sandbox or session {name!r}. See `sandlot sandboxes list`."
            ) from None
