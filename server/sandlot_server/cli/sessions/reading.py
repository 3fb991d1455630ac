"""The commands that change nothing."""

from collections.abc import Sequence
from datetime import UTC
from typing import Annotated, Literal

import click

from sandlot import v1 as pb
from sandlot_server.cli.options import Json, Server, Verbose, not_empty, pairs
from sandlot_server.cli.parsing import Option
from sandlot_server.cli.screen import ago, dollars, print_json, print_list, print_table, usage_summary, word
from sandlot_server.cli.sessions.finding import SessionId, connected, listed, opened
from sandlot_server.cli.transcript import Transcript

State = Literal["starting", "idle", "running", "waiting", "suspended"]


def list_sessions(
    *,
    state: Annotated[State | None, Option(help="Only those in this state.")] = None,
    label: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Only those with this label.")
    ] = None,
    parent: Annotated[
        str, Option(metavar="SESSION", callback=not_empty, help="Only those that it delegated to.")
    ] = "",
    as_json: Json = False,
    server: Server,
) -> None:
    """List sessions, newest first."""
    found = listed(
        server, state=state and state.upper(), labels=pairs(label, "--label"), parent_session_id=parent
    )
    by_id = {it.info.id: it for it in found}

    def row(it: pb.Session) -> Sequence[object]:
        _, title, waiting = by_id[it.id]
        return it.id, it.agent, word(it, "state"), ago(it.update_time), dollars(it.usage), title, waiting

    head = "ID", "AGENT", "STATE", "UPDATED", "COST", "TITLE", "WAITING"
    print_list((it.info for it in found), head, row, as_json, (5, 6))


def show(*, session_id: SessionId, verbose: Verbose = False, as_json: Json = False, server: Server) -> None:
    """Show the settings, the transcript and what is pending."""
    with opened(server, session_id) as session:
        info = session.info
        if as_json:
            print_json(info)
            return
        facts = {
            "session": info.id,
            "state": word(info, "state"),
            "error": info.error.message,
            "agent": info.agent,
            "model": info.model,
            "endpoint": info.endpoint,
            "mode": "plan" if info.mode == info.PLAN else "",
            "effort": info.effort,
            "workspace": info.cwd,
            "repository": info.git_url,
            "base commit": info.base_commit,
            "sandbox": info.sandbox.provider,
            "labels": ", ".join(map("=".join, sorted(info.labels.items()))),
            "forked from": info.forked_from,
            "parent": info.parent_session_id,
            "checkpoints": info.checkpoints_off and f"off. {info.checkpoints_off}",
            "updated": _updated(info),
            "used": usage_summary(info.usage),
        }
        print_table((name, value) for name, value in facts.items() if value)
        transcript = Transcript(session, verbose)
        for event in session.events(skip_deltas=True):
            transcript.show(event)


def watch(
    *,
    session_id: SessionId,
    after: Annotated[
        int, Option(metavar="SEQUENCE", type=click.IntRange(0, 2**63 - 1), help="Start after this event.")
    ] = 0,
    turn: Annotated[
        str, Option(metavar="ID", callback=not_empty, help="Follow only this turn, and end with it.")
    ] = "",
    verbose: Verbose = False,
    as_json: Json = False,
    server: Server,
) -> None:
    """Follow a session. Ctrl-C leaves it running."""
    with connected(server, session_id) as (client, keeper):
        session = client.session(session_id)
        if not keeper:
            client.retry_for = None
        present = print_json if as_json else Transcript(session, verbose).show
        read = session.events if keeper and keeper.is_ours else session.watch  # nothing more can happen there
        for event in read(after=after, turn_id=turn):
            present(event)


def _updated(info: pb.Session) -> str:
    return f"{info.update_time.ToDatetime(UTC).astimezone():%Y-%m-%d %H:%M:%S}"
