"""Runs a turn's check, and turns its failure into the next thing to tell the agent."""

from sandlot import v1 as pb
from sandlot_server.errors import SandlotError
from sandlot_server.sandboxes.commands import shell_argv
from sandlot_server.sandboxes.contract import Command
from sandlot_server.sandboxes.one_shot import run_command
from sandlot_server.sessions.driver.agent.model_keys import without_keys
from sandlot_server.sessions.machine import prompts
from sandlot_server.sessions.state import Outcome, SessionState, failure
from sandlot_server.sessions.strategy.stopping import until_stopped

_OUTPUT_CHARS = 16_000


class Checker:
    def __init__(self, state: SessionState, turn: pb.Turn) -> None:
        self._state = state
        self._turn = turn
        self._runs = 0

    async def objection(self) -> str | Outcome | None:
        """What to tell the agent, or how the turn fails. None if it passed, or if the turn was stopped."""
        turn, result = self._turn, None
        try:
            async with until_stopped(self._state):
                result = await self._run()
        except SandlotError as error:
            return failure(pb.TurnError.CHECK_FAILED, f"The check could not be run. {error.message}")
        if result is None:
            return None
        self._runs += 1
        turn.check_result.CopyFrom(result)
        verdict = "passed" if result.passed else f"failed with exit code {result.exit_code}"
        verdict = "passed its timeout, and was killed" if result.timed_out else verdict
        notice = pb.Notice(kind=pb.Notice.CHECK, message=f"The check {verdict}.")
        notice.detail.CopyFrom(pb.Notice.Detail(attempt=self._runs, check_result=result))
        self._state.log.emit(turn.id, notice=notice)
        if result.passed:
            return None
        if self._runs > turn.check.max_retries:
            last_words = "".join(f": {line[:300]}" for line in result.output.strip().splitlines()[-1:])
            return failure(pb.TurnError.CHECK_FAILED, f"The check {verdict}{last_words or '.'}")
        feedback = prompts.block(
            "check",
            f"Your work is checked with this command, which {verdict}. Find the cause and fix it.\n"
            f"$ {turn.check.command}\n{result.output}",
        )
        schema = turn.output_schema_json
        return f"{feedback}\n\n{prompts.output_request(schema)}" if schema else feedback

    async def _run(self) -> pb.CheckResult:
        state, session, check = self._state, self._state.session, self._turn.check
        workspaces = state.services.workspaces

        # The command runs the agent's code, which must no more see a key than the agent does.
        env = await without_keys(state, {**session.env, **state.secrets()})
        sandbox = await workspaces.open(session.sandbox_id, session.id)
        async with workspaces.access(session.sandbox_id, state.announce, session.id) as access:
            command = Command(
                shell_argv(f"exec 2>&1\n{check.command}"), access.variables(env), session.cwd, session.id
            )
            ran = await run_command(sandbox, command, seconds=check.timeout.ToNanoseconds() / 1e9)
        # Masked before it is shortened, which could cut a secret in two.
        output = prompts.shorten(state.log.masker.text(ran.stdout + ran.stderr), _OUTPUT_CHARS)
        passed = ran.exit_code == 0 and not ran.timed_out
        return pb.CheckResult(passed=passed, exit_code=ran.exit_code, timed_out=ran.timed_out, output=output)
