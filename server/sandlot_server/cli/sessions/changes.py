"""The commands that show what a session did to its workspace, that push it, and that take it back."""

import sys
from collections.abc import Iterable, Sequence
from typing import Annotated

from click import BadParameter

import sandlot
from sandlot import v1 as pb
from sandlot_server.cli.options import Json, Server, not_empty
from sandlot_server.cli.parsing import Argument, Option
from sandlot_server.cli.screen import (
    DIFF_STYLES,
    Screen,
    change_summary,
    print_json,
    print_table,
    push_summary,
    word,
)
from sandlot_server.cli.sessions.finding import SessionId, opened
from sandlot_server.cli.text import one_line
from sandlot_server.errors import FailedPrecondition


def diff(
    *,
    session_id: SessionId,
    first: Annotated[
        str, Option("--from", metavar="TURN", callback=not_empty, help="The first turn to count.")
    ] = "",
    last: Annotated[
        str, Option("--to", metavar="TURN", callback=not_empty, help="The last turn to count.")
    ] = "",
    turn: Annotated[str, Option(metavar="ID", callback=not_empty, help="Only this turn.")] = "",
    stat: Annotated[bool, Option("--stat", help="Only the files and their counts.")] = False,
    as_json: Annotated[
        bool, Option("--json", help="The files, their counts and the digest, as JSON.")
    ] = False,
    server: Server,
) -> None:
    """Show what the turns changed. Into a file or a pipe, it writes a patch for `git apply`."""
    if turn and (first or last):
        raise BadParameter("give either --turn, or --from and --to.")
    turns = {"from_turn_id": first or turn, "to_turn_id": last or turn}
    with opened(server, session_id) as session:
        if not (stat or as_json or sys.stdout.isatty()):
            sys.stdout.buffer.write(session.patch(**turns))
            return
        found = session.diff(**turns)
    if as_json:
        print_json(found)
        return
    if stat:
        _print_files(found.file_changes)
    else:
        show_diffs(Screen(sys.stdout), found.file_changes)
    print(diff_summary(found))


def push(
    *,
    session_id: SessionId,
    branch: Annotated[str, Argument(metavar="BRANCH")],
    message: Annotated[
        str, Option("--message", "-m", metavar="TEXT", help="For what was left uncommitted.")
    ] = "",
    author: Annotated[str, Option(metavar="'NAME <ADDRESS>'", help="That commit's author.")] = "",
    expected_digest: Annotated[
        str, Option(metavar="DIGEST", callback=not_empty, help="Only if `diff --json` still gives this.")
    ] = "",
    as_json: Json = False,
    server: Server,
) -> None:
    """Push what `diff` shows to a branch of the session's repository."""
    with opened(server, session_id) as session:
        pushed = session.push(branch, message=message, author=author, expected_digest=expected_digest)
    if as_json:
        print_json(pushed)
    else:
        Screen(sys.stdout).note(push_summary(pushed))


def rewind(
    *,
    session_id: SessionId,
    turn: Annotated[
        str, Option(metavar="ID", callback=not_empty, help="Go back to before this turn, not the latest.")
    ] = "",
    undo: Annotated[str, Option(metavar="ID", callback=not_empty, help="Undo this rewind instead.")] = "",
    keep_files: Annotated[bool, Option("--keep-files", help="Rewind only the agent's memory.")] = False,
    preview: Annotated[bool, Option("--preview", help="Say what it would do, and change nothing.")] = False,
    force: Annotated[bool, Option("--force", help="Override later work that conflicts.")] = False,
    server: Server,
) -> None:
    """Take back what a turn, and those after it, did to the files and the agent's memory."""
    if turn and undo:
        raise BadParameter("give either --turn or --undo.")
    with opened(server, session_id) as session:
        turn = turn or ("" if undo else latest_remembered_turn(session.events(skip_deltas=True)))
        if preview:
            _print_preview(session.preview_rewind(turn, undo_id=undo, keep_files=keep_files))
            return
        try:
            done = (session.undo_rewind if undo else session.rewind)(
                undo or turn, keep_files=keep_files, force=force
            )
        except sandlot.FailedPrecondition as error:
            if error.reason != "REWIND_CONFLICT":
                raise
            message = error.message.replace("Set force", "Add --force").replace("keep_files", "--keep-files")
            raise FailedPrecondition(error.reason, message) from None
    _print_files(done.file_changes, done.conflicts, "overrode later work")
    print(f"Rewound. To undo it: sandlot sessions rewind {session_id} --undo {done.id}")


def show_diffs(screen: Screen, changes: Iterable[pb.FileChange], *, bodies: bool = True) -> None:
    for change in changes:
        screen.note(one_line(" ".join(_row(change))), "bold")
        for line in change.diff.replace("\r\n", "\n").split("\n")[2:-1] if bodies else ():
            screen.note(line, DIFF_STYLES.get(line[:1], ""))


def diff_summary(found: pb.Diff) -> str:
    files = f"{found.total_files:,} file{'s' * (found.total_files != 1)}"
    return f"{files} changed, +{found.added_lines:,} -{found.removed_lines:,}"


def _print_preview(preview: pb.RewindPreview) -> None:
    _print_files(preview.file_changes, preview.conflicts, "conflicts with later work")
    if preview.swaps_agent:
        choice = preview.agent_choice
        print(one_line(f"The session would go back to {choice.agent} {choice.model}") + ".")
    needs = " Because of the conflicts, this rewind needs --force." if preview.conflicts else ""
    print(f"Nothing was changed.{needs}")


def _print_files(changes: Iterable[pb.FileChange], conflicts: Sequence[str] = (), mark: str = "") -> None:
    print_table((*_row(change), mark if change.path in conflicts else "") for change in changes)


def _row(change: pb.FileChange) -> tuple[str, str, str]:
    moved = f"{change.old_path} -> " if change.old_path else ""
    return word(change, "kind"), moved + change.path, change_summary(change)


def latest_remembered_turn(events: Iterable[pb.Event]) -> str:
    started: list[str] = []
    forgotten: Sequence[str] = ()
    for event in events:
        started += [event.turn_id] if event.HasField("turn_started") else []
        forgotten = (
            event.session_rewound.forgotten_turn_ids if event.HasField("session_rewound") else forgotten
        )
    if remembered := [turn_id for turn_id in started if turn_id not in forgotten]:
        return remembered[-1]
    raise FailedPrecondition("NO_TURN", "The session has no turn left to rewind.")
