"""The commands that copy or move a session."""

import io
import sys
from pathlib import Path
from typing import Annotated, Literal

from click import BadParameter

from sandlot_server.cli.isolation import SandboxOptions
from sandlot_server.cli.options import Server, not_empty
from sandlot_server.cli.parsing import Argument, Option
from sandlot_server.cli.screen import Screen
from sandlot_server.cli.sessions.finding import SessionId, opened
from sandlot_server.cli.settings import SecretNames, read_secrets
from sandlot_server.cli.text import one_line

NewId = Annotated[str | None, Option("--id", metavar="ID", help="The new session's id.")]


def fork(
    *,
    session_id: SessionId,
    turn: Annotated[
        str, Option(metavar="ID", callback=not_empty, help="The last turn to keep, instead of the latest.")
    ] = "",
    new_id: NewId = None,
    copy_workspace: Annotated[
        bool, Option("--copy-workspace", help="Give it its own files, as they were then.")
    ] = False,
    server: Server,
) -> None:
    """Copy a session with the agent's memory, and print the copy's id."""
    with opened(server, session_id) as session:
        print(session.fork(turn, id=new_id, copy_workspace=copy_workspace).id)


def export(
    *,
    session_id: SessionId,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Instead of stdout.")
    ] = None,
    format: Annotated[
        Literal["archive", "jsonl", "markdown"],
        Option(help="An archive can be imported; the others are transcripts."),
    ] = "archive",
    without_workspace: Annotated[
        bool, Option("--without-workspace", help="Leave out a workspace that the server made.")
    ] = False,
    server: Server,
) -> None:
    """Write a session as an archive or a transcript."""
    on_screen = output is None and sys.stdout.isatty()
    if on_screen and format == "archive":
        raise BadParameter("an archive is binary. Name a file, or pick a --format.", param_hint="--output")
    with opened(server, session_id) as session:
        if on_screen:
            session.export(buffer := io.BytesIO(), format)
            Screen().result(buffer.getvalue().decode(errors="replace"))
        else:
            session.export(output or sys.stdout.buffer, format, without_workspace=without_workspace)


def import_session(
    *,
    archive: Annotated[str, Argument(metavar="FILE", help="An exported archive; - is stdin.")],
    new_id: NewId = None,
    cwd: Annotated[Path | None, Option(metavar="DIR", help="Its workspace. [default: a new folder]")] = None,
    endpoint: Annotated[str, Option(metavar="NAME", help="Instead of the one in the archive.")] = "",
    secret: SecretNames = None,
    sandbox: Annotated[
        str | None,
        Option(
            metavar="PROVIDER", callback=not_empty, help="Instead of the archive's, and all its settings."
        ),
    ] = None,
    trust_settings: Annotated[
        bool,
        Option("--trust-settings", help="Take its policy, sandbox, check, MCP servers and git hooks too."),
    ] = False,
    isolation: SandboxOptions,
    server: Server,
) -> None:
    """Make a session from an archive, and print its id."""
    if isolation.fields() and not sandbox:
        raise BadParameter(
            "name the provider too: these options replace the archive's whole sandbox.",
            param_hint="--sandbox",
        )
    settings = {"provider": sandbox, **isolation.fields()} if sandbox else None
    secrets = read_secrets(secret)
    source = sys.stdin.buffer.read() if archive == "-" else archive
    with server.connect() as client:
        session = client.import_session(
            source,
            id=new_id,
            cwd=cwd,
            endpoint=endpoint,
            sandbox=settings,
            secrets=secrets,
            trust_settings=trust_settings,
        )
        if left_out := session.refresh().left_out:
            hint = "" if trust_settings else " --trust-settings takes an archive's settings as they are."
            Screen().note(one_line(f"Left out: {', '.join(left_out)}.{hint}"))
        print(session.id)
