"""The `sandlot` command: finds the subcommand, imports only that, and turns failures into one line."""

import gc
import importlib
import io
import os
import sys

import click

from sandlot import _errors as client_errors
from sandlot_server import errors
from sandlot_server.cli import parsing
from sandlot_server.cli.text import one_line

# name: (module of this package, its function or group, summary)
COMMANDS = {
    "run": ("run", "run", "Give an agent a prompt, and follow its work."),
    "chat": ("chat", "chat", "Talk with an agent."),
    "attach": ("chat", "attach", "Join a session: see it, answer it and talk to it."),
    "acp": ("acp", "acp", "Serve an editor over the Agent Client Protocol."),
    "serve": ("serve", "serve", "Start the server."),
    "tunnel": ("tunnel", "tunnel", "Serve one client on stdio, for a server inside a sandbox."),
    "gateway": ("gateway", "gateway", "Run only the HTTP front, as a sidecar."),
    "agents": ("agents", "app", "List and install agents."),
    "sessions": ("sessions", "app", "Inspect and control sessions."),
    "sandboxes": ("sandboxes", "app", "Manage a server's sandboxes."),
    "environments": ("environments", "app", "Manage the repositories that sessions start from."),
    "exec": ("shell", "execute", "Run a command in a sandbox."),
    "shell": ("shell", "shell", "Open a shell in a sandbox."),
    "cp": ("copy", "copy", "Copy files to or from a sandbox."),
    "eval": ("eval", "evaluate", "Run a suite of cases across agents and models."),
    "profiles": ("profiles", "app", "List profiles, and mark turns as examples."),
    "ui": ("ui", "ui", "Print a link that signs in to the Inspector."),
    "tokens": ("tokens", "app", "Make tokens with fewer rights."),
    "projects": ("projects", "app", "Manage teams' projects, and their limits."),
    "keys": ("keys", "app", "Make and revoke a project's keys."),
    "usage": ("usage", "usage", "Report spend."),
    "inbox": ("inbox", "inbox", "List all that waits for an answer."),
    "credentials": ("credentials", "app", "Find your keys and logins."),
    "doctor": ("doctor", "doctor", "Check this machine's set-up."),
}
FAILED, MISUSED, INTERRUPTED = 1, 2, 130


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack an agent's characters
    # A file of variables that was saved on Windows leaves a carriage return in each.
    os.environ.update(
        {name: text.strip() for name, text in os.environ.items() if name.startswith("SANDLOT_")}
    )
    try:
        code = _dispatch(sys.argv[1:])
        sys.stdout.flush()
    except (errors.SandlotError, client_errors.SandlotError) as error:
        code = _complain(error.message, FAILED)
    except KeyboardInterrupt:
        code = INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
        code = FAILED
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        code = _complain(f"{place}{error.strerror or error}.", FAILED)
    gc.freeze()  # or Python would collect it all, only to exit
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
            print(f"  {command:<14}{summary}")
        print("\n`sandlot COMMAND --help` tells more, and `sandlot --version` prints the version.")
        return 0
    if name == "--version":
        from importlib.metadata import version

        print(f"sandlot {version('sandlot')}")
        return 0
    if name not in COMMANDS:
        return _complain(f"there is no command {name!r}. {errors.suggest(name, COMMANDS)}", MISUSED)

    try:
        code = load(name).main(
            arguments[1:], f"sandlot {name}", standalone_mode=False, help_option_names=["-h", "--help"]
        )
    except click.exceptions.NoArgsIsHelpError as error:
        print(error.format_message())
        return 0
    except click.ClickException as error:
        return _complain(error.format_message(), error.exit_code)
    except click.Abort:
        return INTERRUPTED
    return code if isinstance(code, int) else 0


def load(name: str) -> click.Command:
    module_name, attribute, _ = COMMANDS[name]
    module = importlib.import_module(f"sandlot_server.cli.{module_name}")
    if isinstance(target := getattr(module, attribute), click.Group):
        return target
    return parsing.command(target, name, getattr(module, "Command", click.Command))


def _complain(message: str, code: int) -> int:
    print(f"sandlot: {one_line(message)}", file=sys.stderr)
    return code
