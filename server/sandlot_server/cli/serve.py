"""`sandlot serve`: the one command that runs the server instead of calling it."""

import gc
import os
from pathlib import Path
from typing import Annotated, Any, Literal

from sandlot import _locations
from sandlot_server.cli.parsing import Option
from sandlot_server.config import load_config
from sandlot_server.config.address import Address
from sandlot_server.config.loader import with_default_sandbox
from sandlot_server.errors import InvalidArgument, first_cause

_ADDRESS = "HOST:PORT|unix:PATH"


def _flag(name: str, metavar: str | None, about: str) -> Any:
    variable = f"SANDLOT_{name.upper().replace('-', '_')}"
    return Option(f"--{name}", metavar=metavar, help=about, envvar=variable, show_envvar=True)


def serve(
    *,
    listen: Annotated[str, _flag("listen", _ADDRESS, "Where to serve gRPC.")] = _locations.DEFAULT_ADDRESS,
    http: Annotated[
        str | None,
        _flag(
            "http",
            f"{_ADDRESS}|off",
            f"Where Envoy serves HTTP; {_locations.DEFAULT_HTTP_ADDRESS} by default.",
        ),
    ] = None,
    data_dir: Annotated[Path | None, _flag("data-dir", "DIR", "Where sessions are kept.")] = None,
    config: Annotated[Path | None, _flag("config", "FILE", "A TOML file.")] = None,
    sandbox: Annotated[str, _flag("sandbox", "PROVIDER", "The default, if the config file names none.")] = "",
    store: Annotated[
        str,
        _flag(
            "store",
            "URL",
            "sqlite:PATH, memory, redis://... or postgresql://... [default: a file in the data folder]",
        ),
    ] = "",
    advertise: Annotated[
        str, _flag("advertise", "HOST:PORT", "Where other replicas reach this one; --listen by default.")
    ] = "",
    token: Annotated[
        str,
        _flag("token", "TOKEN", "The main token; by default one that is made, and kept in the data folder."),
    ] = "",
    no_token: Annotated[bool, _flag("no-token", None, "Check no token.")] = False,
    allow_anyone: Annotated[
        bool, _flag("allow-anyone", None, "Allow --no-token beyond this machine.")
    ] = False,
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], _flag("log-level", None, "What is logged.")
    ] = "info",
    exit_with_stdin: Annotated[bool, Option("--exit-with-stdin", hidden=True)] = False,
    own_repository: Annotated[str, Option(hidden=True, envvar="SANDLOT_OWN_REPOSITORY")] = "",
) -> None:
    """Start the server."""
    # gRPC reads these when it is imported. Its fork handlers break children that are started meanwhile.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    gc.disable()  # until it is serving: nothing that is made before then is garbage
    import anyio

    from sandlot_server.app.server import Options, run_server
    from sandlot_server.cli import sign_in

    if no_token and token:
        raise InvalidArgument(
            "BAD_FLAG", "Both a token and --no-token are given. Drop one, or unset SANDLOT_TOKEN."
        )
    options = Options(
        listen=Address.parse(listen),
        http=None
        if http and http.lower() == "off"
        else Address.parse(http or _locations.DEFAULT_HTTP_ADDRESS),
        http_required=http is not None,
        data_dir=(data_dir or _locations.data_dir()).absolute(),
        config=with_default_sandbox(load_config(config), sandbox),
        config_file=config or Path(),
        store=store,
        advertise=Address.parse(advertise) if advertise else None,
        token=token,
        no_token=no_token,
        log_level=log_level,
        exit_with_stdin=exit_with_stdin,
        own_repository=own_repository,
    )
    for address in (options.listen, options.http):
        if no_token and not allow_anyone and address and not address.is_local:
            raise InvalidArgument(
                "BAD_FLAG",
                f"With --no-token, anyone who can reach {address} can run commands here. Use a token, or add "
                "--allow-anyone if something else, such as a service mesh, decides who may call.",
            )
    try:
        anyio.run(run_server, options, sign_in.greet)
    except ExceptionGroup as group:
        raise first_cause(group) from None
