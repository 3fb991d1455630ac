"""The `sandlot` command: finds the subcommand, imports only that, and turns failures into one line."""

import importlib
import io
import os
import sys
from typing import Any

from sandlot import _errors as client_errors
from sandlot_server import errors
from sandlot_server.cli.misuse import Misuse
from sandlot_server.cli.text import one_line

# name: (module of this package, its function or Typer app, summary)
COMMANDS = {
    "run": ("run", "run", "Give an agent a prompt, and follow its work."),
    "serve": ("serve", "serve", "Start the server."),
    "tunnel": ("tunnel", "tunnel", "Serve one client on stdio, for a server inside a sandbox."),
    "gateway": ("gateway", "gateway", "Run only the HTTP front, as a sidecar."),
    "agents": ("agents", "app", "List and install agents."),
    "sessions": ("sessions", "app", "Inspect and control a server's sessions."),
    "sandboxes": ("sandboxes", "app", "Manage a server's sandboxes."),
    "exec": ("attach", "execute", "Run a command in a sandbox."),
    "shell": ("attach", "shell", "Open a shell in a sandbox."),
    "cp": ("copy", "copy", "Copy files to or from a sandbox."),
    "eval": ("eval", "evaluate", "Run a suite of cases across agents and models."),
    "profiles": ("profiles", "app", "List profiles, and mark turns as examples."),
    "ui": ("ui", "ui", "Print a link that signs in to the Inspector."),
    "tokens": ("tokens", "app", "Make tokens with fewer rights."),
    "credentials": ("credentials", "app", "Find your keys and logins."),
    "doctor": ("doctor", "doctor", "Check this machine's set-up."),
}
FAILED, MISUSED, INTERRUPTED = 1, 2, 130


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack an agent's characters
    try:
        code = _dispatch(sys.argv[1:])
        sys.stdout.flush()
    except (errors.SandlotError, client_errors.SandlotError) as error:
        code = _complain(error.message, FAILED)
    except Misuse as error:
        code = _complain(str(error), MISUSED)
    except KeyboardInterrupt:
        code = INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
        code = FAILED
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        code = _complain(f"{place}{error.strerror or error}.", FAILED)
    sys.exit(code)


def _dispatch(arguments: list[str]) -> int:
    for argument in arguments:
        if argument != argument.encode(errors="replace").decode():
            return _complain(f"{argument[:80]!r} is not UTF-8. Convert it, or rename the file.", MISUSED)
    if any(argument.startswith(("--token", "--store")) for argument in arguments):
        from sandlot_server.cli.command_line import hide_values

        hide_values(("--token", "--store"))
    name = arguments[0] if arguments else "--help"
    if name in ("--help", "-h", "help"):
        print("Usage: sandlot COMMAND [OPTIONS]\n\nDrives coding agents in sandboxes.\n\nCommands:")
        for command, (_, _, summary) in COMMANDS.items():
            print(f"  {command:<13}{summary}")
        print("\n`sandlot COMMAND --help` tells more, and `sandlot --version` prints the version.")
        return 0
    if name == "--version":
        from importlib.metadata import version

        print(f"sandlot {version('sandlot')}")
        return 0
    if name not in COMMANDS:
        return _complain(f"there is no command {name!r}. {errors.suggest(name, COMMANDS)}", MISUSED)

    module_name, attribute, _ = COMMANDS[name]
    module = importlib.import_module(f"sandlot_server.cli.{module_name}")
    target = getattr(module, attribute)
    if name == "serve":  # which reads its own flags
        target(arguments[1:])
        return 0
    return _run_with_typer(name, target, getattr(module, "Command", None), arguments)


def _run_with_typer(name: str, target: Any, command_class: Any, arguments: list[str]) -> int:
    import typer

    app = typer.Typer(rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})
    app.callback()(lambda: None)  # keeps it a group, though it has one command
    if isinstance(target, typer.Typer):
        app.add_typer(target, name=name)
        if len(arguments) == 1 and not target.registered_callback:
            arguments = [name, "--help"]
    else:
        app.command(name, cls=command_class)(target)
    try:
        code = typer.main.get_command(app).main(arguments, prog_name="sandlot", standalone_mode=False)
    except typer.TyperException as error:
        return _complain(error.format_message(), error.exit_code)
    except typer.Abort:
        return INTERRUPTED
    return code if isinstance(code, int) else 0


def _complain(message: str, code: int) -> int:
    print(f"sandlot: {one_line(message)}", file=sys.stderr)
    return code
