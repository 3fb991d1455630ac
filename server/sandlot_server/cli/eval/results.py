"""What came of a suite. These classes are also the JSON report."""

import math
import statistics
from collections.abc import Sequence

from msgspec import Struct, field


class Trial(Struct, rename="camel"):
    """One run of one case on one target. What the agent does not report is None."""

    case: str
    target: str
    repetition: int
    passed: bool = False
    failures: list[str] = field(default_factory=list)
    answer: str = ""
    seconds: float | None = None  # the turn's working time; None if it never got to work
    cost_usd: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    tool_calls: int = 0
    tool_successes: int = 0
    session_id: str | None = None  # if it was kept


class Summary(Struct, rename="camel"):
    target: str
    trials: int
    passed: int
    pass_rate: float
    median_seconds: float | None
    p95_seconds: float | None
    cost_usd: float | None
    tool_success_rate: float | None


class Report(Struct, rename="camel"):
    suite: str
    passed: bool
    min_pass_rate: float
    targets: list[Summary]
    trials: list[Trial]


def summarize(suite: str, min_pass_rate: float, trials: list[Trial]) -> Report:
    names = dict.fromkeys(trial.target for trial in trials)
    targets = [_summary(name, [trial for trial in trials if trial.target == name]) for name in names]
    passed = all(each.pass_rate >= min_pass_rate - 1e-9 for each in targets)
    return Report(suite, passed, min_pass_rate, targets, trials)


def table(report: Report) -> list[tuple[str, ...]]:
    rows = [
        (
            each.target,
            f"{each.passed}/{each.trials}",
            percent(each.pass_rate),
            seconds(each.median_seconds),
            seconds(each.p95_seconds),
            dollars(each.cost_usd),
            percent(each.tool_success_rate),
        )
        for each in report.targets
    ]
    return [("Target", "Passed", "Pass rate", "Median", "p95", "Cost", "Tool success"), *rows]


def percent(rate: float | None) -> str:
    """Rounded down, so that only a perfect score reads 100%."""
    return "-" if rate is None else f"{math.floor(rate * 1000 + 1e-9) / 10:g}%"


def seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f} s"


def dollars(value: float | None) -> str:
    return "-" if value is None else f"${value:.4f}"


def _summary(target: str, trials: Sequence[Trial]) -> Summary:
    times = sorted(trial.seconds for trial in trials if trial.seconds is not None)
    costs = [trial.cost_usd for trial in trials if trial.cost_usd is not None]
    passed, calls = sum(trial.passed for trial in trials), sum(trial.tool_calls for trial in trials)
    return Summary(
        target=target,
        trials=len(trials),
        passed=passed,
        pass_rate=passed / len(trials),
        median_seconds=statistics.median(times) if times else None,
        p95_seconds=times[math.ceil(0.95 * len(times)) - 1] if times else None,
        cost_usd=round(sum(costs), 10) if costs else None,
        tool_success_rate=sum(trial.tool_successes for trial in trials) / calls if calls else None,
    )
