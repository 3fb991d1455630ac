"""gepa chooses what to try next. This gives it trials to score by, and a model to propose changes."""

import copy
import dataclasses
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import anyio
from click import BadParameter
from gepa.api import optimize
from gepa.core.adapter import EvaluationBatch

from sandlot import aio
from sandlot import v1 as pb
from sandlot_server.cli.eval.optimizing.proposing import Candidate, propose
from sandlot_server.cli.eval.results import Trial
from sandlot_server.cli.eval.runner import Runner, plan
from sandlot_server.cli.eval.suite import Case, Suite

_CASES_AT_ONCE = 3  # that a proposal is made from, and first tried on
_SHOWN_CHARS = 2000


@dataclass(frozen=True)
class Outcome:
    best: Candidate | None  # None if none did better than the profile on the cases that it was made from
    held_out: list[str]
    before: float  # pass rates on those
    after: float
    trials: int
    cost_usd: float


class Search:
    """Its blocking methods are gepa's adapter, and run in a thread."""

    def __init__(
        self, client: aio.Client, suite: Suite, profile: pb.Profile, tell: Callable[[str], None]
    ) -> None:
        self._client, self._suite, self._tell = client, suite, tell
        self._own = Candidate.of(profile)
        self._trials, self._cost_usd = 0, 0.0
        self._proposer = next(iter(suite.targets.values()))
        self._failure: Exception | None = None

    async def run(self, max_trials: int, max_cost_usd: float | None, proposer: str) -> Outcome:
        cases = random.Random(0).sample(self._suite.cases, len(self._suite.cases))
        held_out, seen = cases[: (count := max(1, len(cases) // 3))], cases[count:]
        if not seen:
            raise BadParameter(
                "the suite needs two cases or more: some are held out.", param_hint="--optimize"
            )
        self._proposer = pb.Session(profile=proposer) if proposer else self._proposer
        at_once, each = min(_CASES_AT_ONCE, len(seen)), self._suite.repeat * len(self._suite.targets)
        needed = each * (2 * at_once + len(seen) + 2 * len(held_out))  # for one more round, and the verdict
        if max_trials < (least := needed + each * len(seen)):
            raise BadParameter(
                f"one round on this suite takes {least} trials. Allow that many.", param_hint="--max-trials"
            )

        def is_over(gepa_state: Any) -> bool:
            is_perfect = max(gepa_state.program_full_scores_val_set) == 1
            is_spent = max_cost_usd is not None and self._cost_usd >= max_cost_usd
            return bool(self._failure or is_perfect or is_spent or self._trials + needed > max_trials)

        def search() -> Any:
            options: dict[str, Any] = {"adapter": self, "logger": self, "stop_callbacks": is_over}
            return optimize(
                self._own.as_texts(),
                seen,
                module_selector="all",
                reflection_minibatch_size=at_once,
                **options,
            )

        result = await anyio.to_thread.run_sync(search)
        if self._failure:
            raise self._failure
        best = Candidate.from_texts(result.best_candidate)
        is_new = result.val_aggregate_scores[result.best_idx] > result.val_aggregate_scores[0]
        self._tell("Judging on the cases that were held out.")
        before = _pass_rate(await self._try(self._own, held_out))
        after = _pass_rate(await self._try(best, held_out)) if is_new else before
        names = [case.name for case in held_out]
        return Outcome(best if is_new else None, names, before, after, self._trials, self._cost_usd)

    def evaluate(self, batch: list[Case], candidate: dict[str, str], capture_traces: bool = False) -> Any:
        cases = list({case.name: case for case in batch}.values())
        trials = anyio.from_thread.run(self._try, Candidate.from_texts(candidate), cases)
        by_case = [[trial for trial in trials if trial.case == case.name] for case in batch]
        traces = list(zip(batch, by_case, strict=True)) if capture_traces else None
        return EvaluationBatch(outputs=by_case, scores=list(map(_pass_rate, by_case)), trajectories=traces)

    def make_reflective_dataset(
        self, candidate: dict[str, str], eval_batch: Any, components: list[str]
    ) -> Any:
        shown = [
            {
                "task": case.turn.prompt[:_SHOWN_CHARS],
                "answer": worst.answer[:_SHOWN_CHARS],
                "failures": [failure[:_SHOWN_CHARS] for failure in worst.failures],
            }
            for case, trials in eval_batch.trajectories
            for worst in [min(trials, key=lambda trial: trial.passed)]
        ]
        return dict.fromkeys(components, shown)

    def propose_new_texts(
        self, candidate: dict[str, str], dataset: Mapping[str, Any], _: list[str]
    ) -> dict[str, str]:
        self._tell("Asking for a proposal.")
        arguments = (
            self._client,
            self._proposer,
            Candidate.from_texts(candidate),
            next(iter(dataset.values())),
        )
        try:
            proposal, cost_usd = anyio.from_thread.run(propose, *arguments)
        except Exception as error:  # gepa would go on without a word, and spend the budget
            self._failure = error
            raise
        self._cost_usd += cost_usd
        return proposal.as_texts()

    def log(self, message: str) -> None:
        """gepa's own account would repeat each proposal whole."""

    async def _try(self, candidate: Candidate, cases: Sequence[Case]) -> list[Trial]:
        targets, changed = copy.deepcopy(self._suite.targets), []
        for target in targets.values():
            target.system_prompt = candidate.instructions
        for case in cases:
            changed.append(dataclasses.replace(case, turn=copy.copy(case.turn)))
            changed[-1].turn.examples.CopyFrom(pb.Turn.Examples(pairs=candidate.examples))  # type: ignore[arg-type]
        suite = dataclasses.replace(self._suite, targets=targets, cases=changed)
        await Runner(self._client, suite, keep_failed=False).run(trials := plan(suite), lambda _: None)
        self._trials += len(trials)
        self._cost_usd += sum(trial.cost_usd or 0 for trial in trials)
        whose = "The profile" if candidate == self._own else "A proposal"
        self._tell(f"{whose} passed {sum(trial.passed for trial in trials)} of {len(trials)} trials.")
        return trials


def _pass_rate(trials: Sequence[Trial]) -> float:
    return sum(trial.passed for trial in trials) / len(trials)
