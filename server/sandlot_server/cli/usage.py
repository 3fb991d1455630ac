"""`sandlot usage`."""

import csv
import sys
from datetime import UTC, datetime
from typing import Annotated

from click import BadParameter

from sandlot import v1 as pb
from sandlot_server.cli.options import Json, Server
from sandlot_server.cli.parsing import Option
from sandlot_server.cli.screen import print_json, print_table
from sandlot_server.cli.text import printable
from sandlot_server.projects.spend import Group, read_groups

_AMOUNTS = ("input_tokens", "cached_input_tokens", "output_tokens", "tool_calls")


def usage(
    *,
    group_by: Annotated[
        list[str] | None,
        Option(
            "--group-by", "--by", metavar="NAME", help="project, key, agent, model, day, label or label:NAME."
        ),
    ] = None,
    start: Annotated[str, Option("--from", metavar="DATE", help="[default: this month's first day]")] = "",
    end: Annotated[str, Option("--to", metavar="DATE", help="The first day that no longer counts.")] = "",
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    as_json: Json = False,
    server: Server,
) -> None:
    """Report spend. A date reads 2030-12-31 and is by UTC, or is a whole ISO 8601 time."""
    groups = read_groups(group_by or ["day"])
    since = _moment(start or f"{datetime.now(UTC):%Y-%m}-01", "--from")
    with server.connect() as client:
        report = client.usage(*group_by or ["day"], start=since, end=_moment(end, "--to") if end else None)
    if as_json:
        print_json(report)
        return
    head = [*(":".join(filter(None, group)) for group in groups), *_AMOUNTS, "unpriced_tokens", "cost_usd"]
    rows = [
        [*(_value(row, group) for group in groups), *_amounts(row.usage, row.unpriced_tokens)]
        for row in report.rows
    ]
    if as_csv:
        csv.writer(sys.stdout, lineterminator="\n").writerows(
            [head, *([*map(_as_text, row)] for row in rows)]
        )
    else:
        total = ["total", *[""] * (len(groups) - 1), *_amounts(report.total, report.unpriced_tokens)]
        names = [name.removesuffix("_tokens").replace("_", " ").upper() for name in head]
        print_table([names, *rows, total], range(len(groups)))


def _moment(text: str, flag: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        raise BadParameter(f"{text!r} is not a date. Write 2030-12-31.", param_hint=flag) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _value(row: pb.UsageReport.Row, group: Group) -> str:
    name, label = group
    if name != "label":
        return str(getattr(row, name))
    return row.labels.get(label, "") if label else " ".join(map("=".join, sorted(row.labels.items())))


def _amounts(used: pb.Usage, unpriced: int) -> list[str]:
    cost = f"{used.cost_usd:.6f}" if used.HasField("cost_usd") else ""
    return [*(str(getattr(used, name)) for name in _AMOUNTS), str(unpriced), cost]


def _as_text(cell: str) -> str:
    """A spreadsheet would run a label that begins like a formula."""
    return "'" * cell.lstrip().startswith(("=", "+", "-", "@")) + printable(cell)
