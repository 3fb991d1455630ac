"""`sandlot serve`: the one command that runs the server instead of calling it."""

import gc
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from sandlot import _locations
from sandlot_server.cli.serve.flags import LOG_LEVELS, parse
from sandlot_server.config import load_config
from sandlot_server.config.address import Address
from sandlot_server.config.loader import with_default_sandbox
from sandlot_server.errors import InvalidArgument, first_cause, suggest


def serve(arguments: Sequence[str]) -> None:
    given = parse(arguments)
    # gRPC reads these when it is imported. Its fork handlers break children that are started meanwhile.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    gc.disable()  # until it is serving: nothing that is made before then is garbage
    _import_structlog_alone()
    import anyio

    from sandlot_server.app.server import Options, run_server
    from sandlot_server.cli import sign_in

    if given.log_level not in LOG_LEVELS:
        raise InvalidArgument(
            "BAD_FLAG", f"--log-level is {given.log_level!r}. {suggest(given.log_level, LOG_LEVELS)}"
        )
    if given.no_token and given.token:
        raise InvalidArgument(
            "BAD_FLAG", "Both a token and --no-token are given. Drop one, or unset SANDLOT_TOKEN."
        )
    options = Options(
        listen=Address.parse(given.listen),
        http=None
        if given.http and given.http.lower() == "off"
        else Address.parse(given.http or _locations.DEFAULT_HTTP_ADDRESS),
        http_required=given.http is not None,
        data_dir=(given.data_dir or _locations.data_dir()).absolute(),
        config=with_default_sandbox(load_config(given.config), given.sandbox),
        config_file=given.config or Path(),
        store=given.store,
        advertise=Address.parse(given.advertise) if given.advertise else None,
        token=given.token,
        no_token=given.no_token,
        log_level=given.log_level,
        exit_with_stdin=given.exit_with_stdin,
    )
    for address in (options.listen, options.http):
        if given.no_token and not given.allow_anyone and address and not address.is_local:
            raise InvalidArgument(
                "BAD_FLAG",
                f"With --no-token, anyone who can reach {address} can run commands here. Use a token, or add "
                "--allow-anyone if something else, such as a service mesh, decides who may call.",
            )
    try:
        anyio.run(run_server, options, sign_in.greet)
    except ExceptionGroup as group:
        raise first_cause(group) from None


def _import_structlog_alone() -> None:
    """It loads rich if it can, for tracebacks that we never print: 50 modules, and 7 MB."""
    if "rich" not in sys.modules:
        sys.modules["rich"] = None  # type: ignore[assignment]
        importlib.import_module("structlog")
        del sys.modules["rich"]
