"""Gives a session that has an environment its workspace, before anything else looks at that."""

import math
import re
from collections.abc import Callable
from contextlib import suppress

import anyio

from sandlot import v1 as pb
from sandlot_server.errors import NotFound, SandlotError, first_cause
from sandlot_server.sessions.driver.checkpoints import repository_of
from sandlot_server.sessions.driver.live_session import LiveSession
from sandlot_server.sessions.machine import inputs, notes
from sandlot_server.workspaces.checkpoints import NoCheckpoint

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1, 15  # between two lines of output
_SPECIAL = re.compile(r"[][*?\\ ]")


class Checkout:
    def __init__(self, live: LiveSession) -> None:
        self._live = live
        self._attempt: list[SandlotError | None] | None = None  # gets its outcome
        self._shown_time, self._pause = -math.inf, float(_FIRST_PAUSE_SECONDS)

    async def ready(self, give_up: Callable[[], object] = lambda: False) -> bool:
        """Those who wait together share one attempt, and its failure. False if the caller gave up."""
        live = self._live
        if not live.state.awaits_checkout:
            return True
        if (outcome := self._attempt) is None:
            outcome = self._attempt = []
            live.start_task(lambda: self._try(outcome))
        await live.until(lambda: outcome or give_up())
        if outcome and outcome[0]:
            raise outcome[0]
        return bool(outcome)

    async def _try(self, outcome: list[SandlotError | None]) -> None:
        try:
            result = await self._check_out()
            outcome.append(None)
        except Exception as error:
            if not isinstance(cause := first_cause(error), SandlotError):
                raise
            result = inputs.CheckedOut()
            outcome.append(cause)
        self._attempt = None
        self._live.submit(result)

    async def _check_out(self) -> inputs.CheckedOut:
        live, services, session = self._live, self._live.services, self._live.state.session
        environment = await services.environments.library.get(session.environment)
        live.keep_masking(environment.setup_secrets.values())  # the scripts may leave them in a file
        if await services.store.get_note(live.id, notes.CHECKOUT_NOTE):
            async with services.workspaces.hold(session.sandbox_id) as sandbox:
                for entry in await sandbox.files.list("."):
                    await sandbox.files.delete(entry.path, recursive=True)
        live.log.note(notes.CHECKOUT_NOTE, b"begun")
        await live.log.committed()
        source = await services.environments.fill(environment, session, self._step, self._output)
        with suppress(NoCheckpoint):  # then there is no diff either
            await self._ignore_set_up()
        self._step(f"The workspace is ready, at {source.commit[:12]}.")
        return inputs.CheckedOut(source.commit, source.url)

    async def _ignore_set_up(self) -> None:
        """So that neither the agent's `git add -A` nor the diff takes in what the scripts made."""
        services, session = self._live.services, self._live.state.session
        for folder, paths in (await (await repository_of(services, session)).untracked()).items():
            rules = ["/" + _SPECIAL.sub(r"\\\g<0>", path).replace("\n", "?") for path in paths]
            text = "\n".join(["", "# Made by the environment's set-up", *rules, ""])
            async with services.workspaces.hold(session.sandbox_id) as sandbox:
                file, earlier = f"{folder}.git/info/exclude", b""
                with suppress(NotFound):
                    earlier = b"".join([piece async for piece in sandbox.files.read(file)])
                await sandbox.files.write(file, earlier + text.encode(errors="surrogateescape"))

    def _step(self, message: str) -> None:
        self._live.notice(pb.Notice.SETUP, message)

    def _output(self, text: str) -> None:
        """A line now and then, as a sign of life."""
        lines = text.strip().splitlines()
        if lines and anyio.current_time() > self._shown_time + self._pause:
            self._shown_time = anyio.current_time()
            self._pause = min(1.5 * self._pause, _LONGEST_PAUSE_SECONDS)
            self._step(f"> {lines[-1][:200]}")
