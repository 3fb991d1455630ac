"""The flags of `serve`, each with its SANDLOT_* variable.

This one command uses argparse: typer loads pydantic, which would add a third to the server's start-up time.
"""

import argparse
import os
from collections.abc import Sequence
from typing import Any, NoReturn

from sandlot import _locations
from sandlot_server.cli.misuse import Misuse
from sandlot_server.config.loader import typed_path

LOG_LEVELS = ("debug", "info", "warning", "error")
_SWITCH_VALUES = {
    "1": True,
    "true": True,
    "yes": True,
    "on": True,
    "0": False,
    "false": False,
    "no": False,
    "off": False,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Misuse(f"{message}. `sandlot serve --help` lists the flags.")

    def flag(self, name: str, about: str, default: Any = None, **options: Any) -> None:
        variable = "SANDLOT_" + name.upper().replace("-", "_")
        if given := os.environ.get(variable, "").strip():
            default = _SWITCH_VALUES.get(given.lower()) if "action" in options else given
            if default is None:
                raise Misuse(f"{variable} is {given[:40]!r}. Use 1 or 0.")
        self.add_argument(f"--{name}", default=default, help=f"{about} [{variable}]", **options)


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser("sandlot serve", description="Start the server.", allow_abbrev=False)
    grpc, http = _locations.DEFAULT_ADDRESS, _locations.DEFAULT_HTTP_ADDRESS
    parser.flag("listen", f"Where to serve gRPC; {grpc} by default.", grpc, metavar="HOST:PORT|unix:PATH")
    parser.flag("http", f"Where Envoy serves HTTP; {http} by default.", metavar="HOST:PORT|unix:PATH|off")
    parser.flag("data-dir", "Where sessions are kept.", metavar="DIR", type=typed_path)
    parser.flag("config", "A TOML file.", metavar="FILE", type=typed_path)
    parser.flag("sandbox", "The default provider, if the config file names none.", metavar="PROVIDER")
    parser.flag(
        "store",
        "sqlite:PATH, memory or postgresql://...; by default a file in the data folder.",
        metavar="URL",
    )
    parser.flag("advertise", "Where other replicas reach this one; --listen by default.", metavar="HOST:PORT")
    parser.flag("token", "The main token; by default one that is made, and kept in the data folder.")
    parser.flag("no-token", "Check no token.", False, action="store_true")
    parser.flag("allow-anyone", "Allow --no-token beyond this machine.", False, action="store_true")
    parser.flag("log-level", "info by default.", "info", metavar="|".join(LOG_LEVELS), type=str.lower)
    parser.add_argument("--exit-with-stdin", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args(arguments)
