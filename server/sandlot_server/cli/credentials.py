"""`sandlot credentials`: shows this user's keys and logins. It needs no server."""

import os
import shlex
import sys
from pathlib import Path

import typer

from sandlot_server.agents.credentials import Findings, discover
from sandlot_server.cli.screen import print_table
from sandlot_server.cli.text import one_line
from sandlot_server.errors import NotFound

app = typer.Typer(help="Find your keys and logins, in the usual variables and in the agents' own files.")


@app.callback(invoke_without_command=True)
def list_by_default(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_masked()


@app.command("list")
def list_masked() -> None:
    """List them, masked. This is the default."""
    credentials = _find().credentials
    if not credentials:
        print("No keys or logins were found. `--endpoint scripted` runs an agent with none.")
        return
    rows = [["PROVIDER", "KIND", "VALUE", "SOURCE"]]
    for it in credentials:
        rows.append([it.provider, "login" if it.is_login else "key", it.masked, it.source])
    print_table(rows)


@app.command()
def export() -> None:
    """Print the keys in the clear. Use it as: eval "$(sandlot credentials export)"."""
    variables = _find().variables()
    if not variables:
        raise NotFound(
            "NO_CREDENTIALS",
            "there is no key to export. To use an agent's login, set use_login = true in its [agents.NAME] "
            "table of the config file.",
        )
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}")


def _find() -> Findings:
    findings = discover(Path.home(), os.environ)
    for problem in findings.problems:
        print(f"sandlot: {one_line(problem)}", file=sys.stderr)
    return findings
