"""Runs a suite's trials, each in a sandbox of its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import anyio
from google.protobuf.message import Message

import sandlot
from sandlot import aio
from sandlot import v1 as pb
from sandlot_server.cli.eval.expectations import Attempt
from sandlot_server.cli.eval.results import Trial
from sandlot_server.cli.eval.suite import Case, Suite, unfit_for_a_trial
from sandlot_server.cli.screen import word
from sandlot_server.config.messages import mistake

_CLEAN_UP_SECONDS = 30
_REFUSALS = (sandlot.InvalidArgument, sandlot.FailedPrecondition, sandlot.NotFound, sandlot.PermissionDenied)


def plan(suite: Suite) -> list[Trial]:
    """Targets alternate, so that a mistake in one shows at once, and all meet the same load."""
    return [
        Trial(case.name, target, repetition)
        for case in suite.cases
        for repetition in range(1, suite.repeat + 1)
        for target in suite.targets
    ]


class Runner:
    def __init__(self, client: aio.Client, suite: Suite, keep_failed: bool) -> None:
        self._client = client
        self._suite = suite
        self._keep_failed = keep_failed
        self._cases = {case.name: case for case in suite.cases}
        self._profiles: dict[str, pb.Session] = {}  # by target
        self._proven: set[str] = set()  # targets whose settings the server has taken

    async def run(self, trials: list[Trial], on_done: Callable[[Trial], None]) -> None:
        for name in self._suite.targets:
            with self._blaming(name):
                self._profiles[name] = await self._profile_of(name)
        waiting = iter(trials)

        async def work() -> None:
            for trial in waiting:
                try:
                    await self._run_trial(trial, self._cases[trial.case])
                except (sandlot.SandlotError, OSError) as error:
                    cause = error.message if isinstance(error, sandlot.SandlotError) else str(error)
                    trial.failures.append(f"{self._suite.path}: {self._cases[trial.case].where}: {cause}")
                trial.passed = not trial.failures
                on_done(trial)

        async with anyio.create_task_group() as workers:
            for _ in range(self._suite.parallel):
                workers.start_soon(work)

    async def _profile_of(self, target: str) -> pb.Session:
        settings = self._suite.targets[target]
        profile = (await self._client.profile(settings.profile)).session if settings.profile else pb.Session()
        if key := unfit_for_a_trial(profile):
            cause = f"the profile sets {key}, but each trial runs unattended, in a new sandbox. Use another."
            raise mistake(self._suite.path, f"targets.{target}.profile", cause)
        return profile

    async def _run_trial(self, trial: Trial, case: Case) -> None:
        target, profile = self._suite.targets[trial.target], self._profiles[trial.target]
        settings: dict[str, Any] = _fields(target) | case.source
        session = None
        with self._blaming(trial.target), anyio.CancelScope(shield=True):  # or Ctrl-C could lose sight of it
            if "environment" in settings or profile.environment:
                session = await self._client.create_session(**settings)
                sandbox = await session.sandbox()
            else:
                sandbox = await self._client.create_sandbox(
                    **_fields(settings.pop("sandbox", profile.sandbox))
                )
        try:
            if session:
                await session.ready()
            # Before the first turn, for which an agent reads the project's instructions.
            if case.workspace:
                await sandbox.upload(case.workspace, "")
            for path, text in case.files.items():
                await sandbox.write(path, text)
            with self._blaming(trial.target):
                session = session or await self._client.create_session(sandbox_id=sandbox.id, **settings)
            self._proven.add(trial.target)
            await self._judge(trial, case, session, sandbox)
            trial.session_id = session.id if trial.failures and self._keep_failed else None
        finally:
            with anyio.move_on_after(_CLEAN_UP_SECONDS, shield=True), suppress(sandlot.SandlotError):
                await (sandbox.suspend(force=True) if trial.session_id else sandbox.delete(force=True))

    async def _judge(self, trial: Trial, case: Case, session: aio.Session, sandbox: aio.Sandbox) -> None:
        denied: list[str] = []

        def deny(request: pb.PermissionRequest) -> bool:
            denied.append(request.title)
            return False

        fields = _fields(case.turn)
        fields["output_schema"] = fields.pop("output_schema_json", None)
        run = await session.run(
            **fields, attachments=case.attachments, on_permission=deny, on_question=lambda _: None
        )
        turn = await run.result()
        items = [await session.whole(item) async for item in session.items(turn_id=turn.id)]
        _measure(trial, turn, items)
        if turn.stop_reason != pb.Turn.COMPLETED:
            trial.failures.append(
                f"The turn ended as {word(turn, 'stop_reason')}. {turn.error.message}".strip()
            )
        else:
            attempt = Attempt(turn, items, sandbox, self._suite.seconds)
            trial.failures += filter(None, [await fault(attempt) for fault in case.expectations])
        if trial.failures and denied:
            trial.failures.append(f"Nobody is there to allow {denied[0]!r}. Set permission_policy for that.")

    @contextmanager
    def _blaming(self, target: str) -> Iterator[None]:
        """Settings that the server refuses end the whole run, before more is spent on it."""
        try:
            yield
        except _REFUSALS as error:
            if target in self._proven:
                raise
            raise mistake(self._suite.path, f"targets.{target}", error.message) from None


def _fields(message: Message) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}


def _measure(trial: Trial, turn: pb.Turn, items: list[pb.Item]) -> None:
    usage, calls = _fields(turn.usage), [item for item in items if item.HasField("tool_call")]
    trial.answer = turn.output_text
    trial.seconds = turn.usage.working_time.ToNanoseconds() / 1e9 or None
    trial.cost_usd = usage.get("cost_usd")
    trial.input_tokens, trial.output_tokens = usage.get("input_tokens"), usage.get("output_tokens")
    trial.tool_calls = len(calls)
    trial.tool_successes = sum(item.status == pb.Item.COMPLETED for item in calls)
