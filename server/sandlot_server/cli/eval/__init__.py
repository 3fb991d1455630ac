"""`sandlot eval`: runs a suite's cases across agents and models, and reports how each did."""

import dataclasses
import signal
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import anyio
import click
from anyio.abc import TaskStatus
from click import BadParameter

from sandlot import aio
from sandlot_server.cli import options
from sandlot_server.cli.eval import reports, results
from sandlot_server.cli.eval.results import Trial
from sandlot_server.cli.eval.runner import Runner, plan
from sandlot_server.cli.eval.suite import MAX_PARALLEL, MAX_REPEAT, Suite, read_rate, read_suite
from sandlot_server.cli.main import FAILED, INTERRUPTED
from sandlot_server.cli.parsing import Argument, Option
from sandlot_server.cli.screen import Screen, print_table
from sandlot_server.cli.text import one_line
from sandlot_server.errors import FailedPrecondition, first_cause, suggest


@dataclass(frozen=True)
class Overrides:
    target: Annotated[list[str] | None, Option(metavar="NAME", help="Only this target.")] = None
    case: Annotated[list[str] | None, Option(metavar="NAME", help="Only this case.")] = None
    repeat: Annotated[
        int | None, Option(metavar="N", type=click.IntRange(1, MAX_REPEAT), help="Trials of each case.")
    ] = None
    parallel: Annotated[
        int | None, Option(metavar="N", type=click.IntRange(1, MAX_PARALLEL), help="Trials at once.")
    ] = None
    min_pass_rate: Annotated[
        str | None, Option(metavar="SHARE", help="What each target must pass, such as 0.9 or 90%.")
    ] = None

    def applied_to(self, suite: Suite) -> Suite:
        targets = _chosen(self.target, suite.targets, "--target")
        cases = _chosen(self.case, [case.name for case in suite.cases], "--case")
        try:
            rate = suite.min_pass_rate if self.min_pass_rate is None else read_rate(self.min_pass_rate)
        except ValueError as error:
            raise BadParameter(str(error), param_hint="--min-pass-rate") from None
        return dataclasses.replace(
            suite,
            targets={name: session for name, session in suite.targets.items() if name in targets},
            cases=[case for case in suite.cases if case.name in cases],
            repeat=self.repeat or suite.repeat,
            parallel=self.parallel or suite.parallel,
            min_pass_rate=rate,
        )


@dataclass(frozen=True)
class Optimizing:
    optimize: Annotated[
        str,
        Option(
            metavar="PROFILE", callback=options.not_empty, help="Look for better instructions and examples."
        ),
    ] = ""
    max_trials: Annotated[int | None, Option(metavar="N", help="For that search. [default: 100]")] = None
    max_cost: Annotated[float | None, Option(metavar="USD", help="It begins no round past this cost.")] = None
    proposer: Annotated[
        str, Option(metavar="PROFILE", help="Whose agent and model propose. [default: the target's]")
    ] = ""

    async def run(self, client: aio.Client, suite: Suite) -> str:
        try:
            from sandlot_server.cli.eval.optimizing.printing import as_toml
            from sandlot_server.cli.eval.optimizing.search import Search
        except ImportError:
            cause = "--optimize needs an extra. Run: pip install 'sandlot[optimize]'"
            raise FailedPrecondition("MISSING_EXTRA", cause) from None
        profile = await client.profile(self.optimize)
        if not (targets := {name: it for name, it in suite.targets.items() if it.profile == profile.id}):
            raise BadParameter(f"no target has `profile: {profile.id}`. Add one.", param_hint="--optimize")
        search = Search(client, dataclasses.replace(suite, targets=targets), profile, Screen().note)
        max_trials = 100 if self.max_trials is None else self.max_trials
        return as_toml(profile, await search.run(max_trials, self.max_cost, self.proposer))


def evaluate(
    *,
    file: Annotated[Path, Argument(metavar="SUITE", help="A YAML file.")],
    overrides: Overrides,
    optimizing: Optimizing,
    as_json: Annotated[bool, Option("--json", help="Print every result as JSON, not the table.")] = False,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write JUnit XML.")] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write a report with charts.")] = None,
    keep_failed: Annotated[bool, Option("--keep-failed", help="Keep failed trials on the server.")] = False,
    config: options.ConfigFile = None,
    server: options.Server,
) -> None:
    """Run a suite's cases on each of its targets, each time in a fresh sandbox.

    The exit code is 0 only if every target reaches the suite's pass rate. Unless SANDLOT_ADDRESS names a
    server, an embedded one is started for the run.
    """
    server.refuse_unused(embedded=not server.address, config=config)
    if keep_failed and not server.address:
        raise BadParameter("an embedded server keeps nothing. Add --address.", param_hint="--keep-failed")
    if optimizing.optimize and (as_json or junit or html or keep_failed):
        raise BadParameter(
            "it prints a profile, and makes no report. Drop that option.", param_hint="--optimize"
        )
    if not optimizing.optimize and optimizing != Optimizing():
        raise BadParameter("--max-trials, --max-cost and --proposer go with --optimize. Add that.")
    with redirect_stdout(sys.stderr):  # what a suite's Python prints is no part of the report
        suite = overrides.applied_to(read_suite(file))
    formats = ((junit, reports.as_junit), (html, reports.as_html))
    outputs = {path: render for path, render in formats if path}
    for path in outputs:  # fails before anything is spent, and leaves no earlier run's verdict behind
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")
    if server.address and suite.config:
        Screen().note(
            f"The server at {server.address} runs with its own config, not {suite.config.name}.", "dim"
        )
    trials = plan(suite)

    async def work() -> str:
        improved = ""
        connecting = (
            aio.connect(
                server.address,
                token=server.token,
                project=server.project,
                retry_for=options.FIRST_CONTACT_SECONDS,
            )
            if server.address
            else aio.embedded(config=config or suite.config)
        )
        async with connecting as client:
            await anext(client.agents())  # a wrong address or token is no trial's failure
            client.retry_for = options.RESTART_SECONDS if server.address else client.retry_for
            with redirect_stdout(sys.stderr):
                async with anyio.create_task_group() as tasks:
                    await tasks.start(_stop_on_signal)
                    if optimizing.optimize:
                        improved = await optimizing.run(client, suite)
                    else:
                        with _progress(len(trials)) as on_done:
                            await Runner(client, suite, keep_failed).run(trials, on_done)
                    tasks.cancel_scope.cancel()
        return improved

    try:
        if improved := anyio.run(work):
            Screen().result(improved)
            return
    except BaseExceptionGroup as group:
        raise first_cause(group) from None
    report = results.summarize(suite.name, suite.min_pass_rate, trials)
    for path, render in outputs.items():
        path.write_bytes(render(report))
    if as_json:
        print(reports.as_json(report))
    else:
        header, *rows = results.table(report)
        print_table([[cell.upper() for cell in header], *rows])
    if not report.passed:
        Screen().note(f"Not every target passed {results.percent(suite.min_pass_rate)} of its trials.", "red")
        raise click.exceptions.Exit(FAILED)


async def _stop_on_signal(*, task_status: TaskStatus[None]) -> None:
    """So that Ctrl-C, or a cancelled CI job, leaves no trial running on the server."""
    with anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        task_status.started()
        await anext(signals)
    raise click.exceptions.Exit(INTERRUPTED)


def _chosen(given: list[str] | None, known: Collection[str], flag: str) -> Collection[str]:
    for name in given or ():
        if name not in known:
            raise BadParameter(f"the suite has no {name!r}. {suggest(name, known)}", param_hint=flag)
    return given or known


@contextmanager
def _progress(total: int) -> Iterator[Callable[[Trial], None]]:
    """A bar at a terminal, under the failures so far; elsewhere, a line for each trial."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console, live = Console(stderr=True, markup=False, emoji=False, highlight=False), sys.stderr.isatty()
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not live) as bar:
        task = bar.add_task("Trials", total=total)

        def on_done(trial: Trial) -> None:
            bar.advance(task)
            verdict = "passed" if trial.passed else f"FAILED: {' '.join(trial.failures)[:300]}"
            line = f"[{bar.tasks[0].completed:g}/{total}] {trial.case} on {trial.target} {verdict}"
            if not (live and trial.passed):
                console.print(
                    one_line(line + (f" (session {trial.session_id})" if trial.session_id else "")),
                    soft_wrap=True,
                )

        yield on_done
