"""A report as JSON, JUnit XML or one HTML file. In each, what agents wrote stays text."""

import json
from importlib import resources
from xml.etree import ElementTree

import msgspec

from sandlot_server.cli.eval import results
from sandlot_server.cli.eval.results import Report
from sandlot_server.cli.text import printable

_SHOWN_CHARS = 10_000


def as_json(report: Report) -> str:
    return json.dumps(msgspec.to_builtins(report))


def as_junit(report: Report) -> bytes:
    root = ElementTree.Element("testsuites", name=_shown(report.suite))
    repeated = any(trial.repetition > 1 for trial in report.trials)
    for summary in report.targets:
        target, failures = _shown(summary.target), str(summary.trials - summary.passed)
        suite = ElementTree.SubElement(
            root, "testsuite", name=target, tests=str(summary.trials), failures=failures
        )
        for trial in (each for each in report.trials if each.target == summary.target):
            name = _shown(trial.case) + (f" [{trial.repetition}]" if repeated else "")
            case = ElementTree.SubElement(
                suite, "testcase", classname=target, name=name, time=f"{trial.seconds or 0:.3f}"
            )
            if trial.failures:
                failure = ElementTree.SubElement(
                    case, "failure", message=_shown(trial.failures[0].partition("\n")[0])
                )
                failure.text = _shown("\n".join(trial.failures))
            ElementTree.SubElement(case, "system-out").text = _shown(trial.answer)
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True)) + b"\n"


def as_html(report: Report) -> bytes:
    from jinja2 import Environment, StrictUndefined

    jinja = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    formats = {"percent": results.percent, "seconds": results.seconds, "dollars": results.dollars}
    jinja.filters.update(shown=_shown, figure=lambda value, format: formats[format](value))
    by_case: dict[str, dict[str, list[tuple[int, results.Trial]]]] = {}
    for number, trial in enumerate(report.trials):
        by_case.setdefault(trial.case, {}).setdefault(trial.target, []).append((number, trial))
    page = jinja.from_string(resources.files(__package__).joinpath("report.html").read_text("utf-8"))
    return page.render(report=report, table=results.table(report), by_case=by_case).encode(errors="replace")


def _shown(text: str) -> str:
    """XML can carry neither control characters nor the last two of the basic plane."""
    cut = text[:_SHOWN_CHARS] + (" [...]" if len(text) > _SHOWN_CHARS else "")
    return printable(cut).replace("\ufffe", "\ufffd").replace("\uffff", "\ufffd")
