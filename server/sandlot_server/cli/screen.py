"""Writes to the terminal. All text passes through `printable` here, and is never read as markup."""

import json
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TextIO, TypeVar

import click
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from google.protobuf.timestamp_pb2 import Timestamp
from rich.cells import cell_len, set_cell_size

from sandlot import v1 as pb
from sandlot_server.cli.text import one_line, printable

M = TypeVar("M", bound=Message)

DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


class Screen:
    """Results go to stdout. Notes go to stderr, or to stdout if they are what was asked for."""

    def __init__(self, notes: TextIO | None = None) -> None:
        self._notes = notes or sys.stderr
        self._colour = (
            self._notes.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        )
        self._unfinished: TextIO | None = None

    def result(self, text: str) -> None:
        self._write(sys.stdout, printable(text))

    def fragment(self, text: str, style: str = "") -> None:
        """A piece of a note. `style` is a colour's name, `bold` or `dim`."""
        text = printable(text)
        if style and self._colour:
            how: dict[str, Any] = {style: True} if style in ("bold", "dim") else {"fg": style}
            text = "\n".join(line and click.style(line, **how) for line in text.split("\n"))
        self._write(self._notes, text)

    def note(self, text: str, style: str = "", prefix: str = "") -> None:
        """Whole lines, each after `prefix`."""
        self.end_line()
        for line in text.removesuffix("\n").split("\n"):
            self.fragment(prefix, "dim")
            self.fragment(line + "\n", style)

    def end_line(self) -> None:
        if self._unfinished:
            self._write(self._unfinished, "\n")

    def line_was_typed(self) -> None:
        self._unfinished = None

    def _write(self, stream: TextIO, text: str) -> None:
        if not text:
            return
        if self._unfinished is not stream:
            self.end_line()
        stream.write(text)
        stream.flush()
        self._unfinished = None if text.endswith("\n") else stream


def print_json(message: Message) -> None:
    print(json.dumps(MessageToDict(message)), flush=True)


def print_table(rows: Iterable[Sequence[object]], flexible: Sequence[int] = ()) -> None:
    """At a terminal, the `flexible` columns are cut short until it fits."""
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    has_width = sys.stdout.isatty() or os.environ.get("COLUMNS")
    excess = sum(widths) + 2 * len(widths) - 2 - shutil.get_terminal_size().columns if has_width else 0
    while excess > 0 and flexible and widths[widest := max(flexible, key=widths.__getitem__)] > 4:
        widths[widest], excess = widths[widest] - 1, excess - 1
    for row in cells:
        print("  ".join(map(_fitted, row, widths)).rstrip())


def _fitted(text: str, width: int) -> str:
    return set_cell_size(text if cell_len(text) <= width else set_cell_size(text, width - 2) + "..", width)


def print_list(
    messages: Iterable[M],
    head: Sequence[str],
    row: Callable[[M], Sequence[object]],
    as_json: bool,
    flexible: Sequence[int] = (),
) -> None:
    if as_json:
        for message in messages:
            print_json(message)
    else:
        print_table([head, *map(row, messages)], flexible)


def word(message: Message, field: str) -> str:
    """An enum field's value, for people. A newer server may send one that we do not know."""
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number  # type: ignore[union-attr]
    number = getattr(message, field)
    return str(values[number].name.lower().replace("_", " ") if number in values else number)


def change_summary(change: pb.FileChange) -> str:
    """Its counts, its change of mode, and why it has no diff: whichever are known."""
    counted = change.added_lines or change.removed_lines
    parts = [
        f"+{change.added_lines:,} -{change.removed_lines:,}" if counted else "",
        f"{change.old_mode} -> {change.new_mode}" if change.old_mode else "",
        f"({word(change, 'omission')})" if change.omission else "",
    ]
    return " ".join(filter(None, parts))


def usage_summary(usage: pb.Usage) -> str:
    parts = [f"{usage.working_time.ToTimedelta().total_seconds():.1f} s"]
    if usage.HasField("input_tokens") or usage.HasField("output_tokens"):
        parts.append(f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out")
    if usage.HasField("cost_usd"):
        parts.append(f"${usage.cost_usd:.4f}")
    return ", ".join(parts)


def push_summary(push: pb.Push) -> str:
    commits = f"{push.commits} commit{'s' * (push.commits != 1)}"
    return f"Pushed {push.branch}: {commits}, up to {push.commit}.\n{push.remote_message}".strip()


def ago(moment: Timestamp) -> str:
    seconds = max(int(time.time()) - moment.seconds, 0)
    size, unit = next((it for it in ((86_400, "d"), (3600, "h"), (60, "m")) if seconds >= it[0]), (1, "s"))
    return f"{seconds // size}{unit} ago" if moment.seconds else "never"


def dollars(usage: pb.Usage) -> str:
    return f"${usage.cost_usd:,.2f}" if usage.HasField("cost_usd") else "-"
