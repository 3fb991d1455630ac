"""`sandlot credentials`: shows this user's keys and logins. It needs no server."""

import os
import shlex
import sys
from pathlib import Path

import click

from sandlot_server.agents.credentials import Findings, discover
from sandlot_server.cli.parsing import Group
from sandlot_server.cli.screen import print_table
from sandlot_server.cli.text import one_line
from sandlot_server.errors import NotFound


def _list_by_default() -> None:
    if click.get_current_context().invoked_subcommand is None:
        list_masked()


app = Group(
    help="Find your keys and logins, in the usual variables and in the agents' own files.",
    callback=_list_by_default,
    invoke_without_command=True,
)


@app.add("list")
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


@app.add()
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
