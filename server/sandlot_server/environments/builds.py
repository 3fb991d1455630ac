"""Builds under way. There is one at a time for a key, and it lasts while anybody waits for it."""

import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress

import anyio
from anyio.abc import TaskGroup

from sandlot import v1 as pb
from sandlot_server.concurrency import Wakeup, in_background
from sandlot_server.environments.scripts import ScriptFailed
from sandlot_server.errors import FailedPrecondition, SandlotError, first_cause
from sandlot_server.store.contract import Records

_LATEST, _CANCEL = "build", "cancel build"  # kinds of record, by environment
_SHOWN_CHARS, _BUFFERED_CHARS, _PIECE_CHARS = 16_000, 1 << 20, 128 << 10
_SAVE_SECONDS = 1
_DEAD_SECONDS = 30

logger = logging.getLogger(__name__)


class Build:
    def __init__(self) -> None:
        self.info = pb.Build(state=pb.Build.RUNNING)
        self.info.start_time.GetCurrentTime()
        self.error: SandlotError | None = None
        self.scope = anyio.CancelScope()
        self.ended = anyio.Event()
        self.waiters = 0
        self.changed = Wakeup()
        self._output, self._dropped = "", 0

    def write(self, text: str) -> None:
        self._output += text
        if len(self._output) > 2 * _BUFFERED_CHARS:
            self._dropped += len(self._output) - _BUFFERED_CHARS
            self._output = self._output[-_BUFFERED_CHARS:]
        self.changed.notify()

    def read(self, offset: int) -> tuple[str, int]:
        """The next piece and the next offset. A reader that is far behind is told what it has missed."""
        if offset < self._dropped:
            return f"\n[{self._dropped - offset} characters left out]\n", self._dropped
        piece = self._output[offset - self._dropped :][:_PIECE_CHARS]
        return piece, offset + len(piece)

    def now(self) -> pb.Build:
        self.info.output = self._output[-_SHOWN_CHARS:]
        self.info.update_time.GetCurrentTime()
        return self.info


class Builds:
    def __init__(self, records: Records, tasks: TaskGroup) -> None:
        self._records, self._tasks = records, tasks
        self._running: dict[str, Build] = {}

    async def follow(
        self, environment_id: str, key: str, work: Callable[[Build], Awaitable[None]], heartbeat: float
    ) -> AsyncGenerator[pb.BuildEnvironmentResponse, None]:
        """Joins the build of that key, or begins it. Raises at the end, unless it succeeded."""
        while (build := self._running.get(key)) and build.scope.cancel_called:
            await build.ended.wait()
        if build is None:
            build = self._running[key] = Build()
            self._tasks.start_soon(self._run, environment_id, key, build, work)
        build.waiters += 1
        try:
            offset, is_quiet = 0, True
            while True:
                piece, offset = build.read(offset)
                if piece or is_quiet:
                    yield pb.BuildEnvironmentResponse(output=piece)
                    is_quiet = False
                elif build.ended.is_set():
                    break
                else:
                    await build.changed.wait(deadline := anyio.current_time() + heartbeat)
                    is_quiet = anyio.current_time() >= deadline
        finally:
            build.waiters -= 1
            if not build.waiters:
                build.scope.cancel()
        yield pb.BuildEnvironmentResponse(build=build.info)
        if build.error:
            raise build.error

    async def latest(self, environment_id: str) -> pb.Build | None:
        if (stored := await self._records.get_record(_LATEST, environment_id)) is None:
            return None
        build = pb.Build.FromString(stored)
        if build.state == build.RUNNING and time.time() - build.update_time.seconds > _DEAD_SECONDS:
            build.state, build.error = build.FAILED, "Its server stopped."
        return build

    async def cancel(self, environment_id: str) -> None:
        """By way of the store, since a build may be another replica's. Returns once those here have ended."""
        await self._records.put_record(_CANCEL, environment_id, time.time_ns().to_bytes(8))
        for key, build in list(self._running.items()):
            if key.partition(".")[0] == environment_id:
                build.scope.cancel()
                await build.ended.wait()

    async def forget(self, environment_id: str) -> None:
        await self.cancel(environment_id)
        await self._records.delete_record(_LATEST, environment_id)

    async def _run(
        self, environment_id: str, key: str, build: Build, work: Callable[[Build], Awaitable[None]]
    ) -> None:
        info, state = build.info, pb.Build.CANCELLED
        build.error = FailedPrecondition("BUILD_CANCELLED", "The environment's build was cancelled.")
        try:
            with build.scope:
                async with in_background(lambda: self._keep_in_touch(environment_id, build)):
                    await work(build)
                state, build.error = pb.Build.SUCCEEDED, None
        except Exception as error:
            if not isinstance(cause := first_cause(error), SandlotError):
                logger.exception("a build failed", extra={"environment": environment_id})
                cause = SandlotError("INTERNAL", "The build failed in the server, whose log has the cause.")
            state, build.error, info.error = pb.Build.FAILED, cause, cause.message
            if isinstance(cause, ScriptFailed) and cause.exit_code is not None:
                info.exit_code = cause.exit_code
        finally:
            info.state = state
            with anyio.move_on_after(5, shield=True), suppress(SandlotError):
                await self._records.put_record(_LATEST, environment_id, build.now().SerializeToString())
            del self._running[key]
            build.ended.set()
            build.changed.notify()

    async def _keep_in_touch(self, environment_id: str, build: Build) -> None:
        while True:
            with suppress(SandlotError):  # the store may be away for a while
                await self._records.put_record(_LATEST, environment_id, build.now().SerializeToString())
                cancelled = await self._records.get_record(_CANCEL, environment_id) or b""
                if int.from_bytes(cancelled) > build.info.start_time.ToNanoseconds():
                    build.scope.cancel()
            await anyio.sleep(_SAVE_SECONDS)
