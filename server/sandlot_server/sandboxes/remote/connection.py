"""One run of the helper in a remote sandbox, and the requests made of it."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import anyio
import msgspec

from sandlot_server import errors
from sandlot_server.sandboxes.remote.bundle import Bundle
from sandlot_server.sandboxes.remote.link import Channel, Json, Link
from sandlot_server.sandboxes.remote.vendor import Stdio

log = logging.getLogger(__name__)

T = TypeVar("T")

_STOP_SECONDS = 15
_STDERR_TAIL_BYTES = 1000
_ERRORS = {kind.__name__: kind for kind in errors.SandlotError.__subclasses__()}


class Connection:
    def __init__(self, bundle: Bundle, run: Callable[[Link, Stdio], Awaitable[None]]) -> None:
        """`run` runs the helper, and raises only SandlotError."""
        self.link = Link(0, self._accept, self._hear)
        self.exposed: dict[int, Callable[[Channel], None]] = {}
        self._bundle = bundle
        self._ready = self._sent_bundle = self._leaving = False
        self._attempted = anyio.Event()
        self._stderr = b""
        self._failure: errors.SandlotError | None = None
        self._scope = anyio.CancelScope()
        # It outlives the call that made it; `aclose` is its owner.
        self._task = asyncio.create_task(self._run(run))

    async def _run(self, run: Callable[[Link, Stdio], Awaitable[None]]) -> None:
        try:
            with self._scope:
                await run(self.link, Stdio(self.link.outgoing, self.link.feed, self._note_stderr))
        except errors.SandlotError as error:
            self._failure = error
        finally:
            if self._ready and not self._leaving:
                log.warning("lost the connection to a sandbox", extra={"error": self.lost().message})
            self.link.end()
            self._attempted.set()

    def _note_stderr(self, data: bytes) -> None:
        self._stderr = (self._stderr + data)[-_STDERR_TAIL_BYTES:]

    def _hear(self, line: bytes) -> None:
        if line == b"sandlot: ready":
            self._ready = True
            self._attempted.set()
        elif line == b"sandlot: send the helper" and not self._sent_bundle:
            self._sent_bundle = True
            self.link.write_line(self._bundle.line)
        elif line:
            self._note_stderr(line + b"\n")

    def _accept(self, request: Json, channel: Channel) -> None:
        """The sandbox is not trusted: all that it can ask for is a service that was exposed to it."""
        self.exposed.get(request.get("exposed", 0), Channel.close)(channel)

    async def started(self) -> None:
        await self._attempted.wait()
        if not self._ready:
            raise self._failure or errors.FailedPrecondition(
                "SANDBOX_FAILED",
                f"Sandlot's helper did not start in the sandbox: {self._last_words()}. The image needs "
                "`python3` 3.11 or newer, and its user must be able to write to the workspace and to "
                "sandboxes.remote_folder.",
            )

    def _last_words(self) -> str:
        lines = self._stderr.decode(errors="replace").strip().splitlines()
        return lines[-1] if lines else "it ended without a word"

    def lost(self) -> errors.SandlotError:
        cause = self._failure.message if self._failure else f"Its helper ended: {self._last_words()}."
        return errors.Unavailable("SANDBOX_DISCONNECTED", f"The connection to the sandbox was lost. {cause}")

    def open(self, do: str, **fields: Any) -> Channel:
        return self.link.open({"do": do, **fields})

    async def result(self, channel: Channel, kind: type[T]) -> T:
        outcome = await channel.outcome()
        if outcome is None:
            raise self.lost()
        try:
            if "error" not in outcome:
                return msgspec.convert(outcome.get("value"), kind)
            name, reason, message = msgspec.convert(outcome["error"], tuple[str, str, str])
        except msgspec.ValidationError as error:
            name, reason, message = "a broken reply", "", str(error)
        if name in _ERRORS and reason.isidentifier():
            raise _ERRORS[name](reason[:64], message[:2000])
        raise errors.FailedPrecondition(
            "SANDBOX_FAILED", f"The sandbox's helper failed: {name[:64]}: {message[:500]}"
        )

    async def call(self, do: str, kind: type[T], **fields: Any) -> T:
        async with self.open(do, **fields) as channel:
            return await self.result(channel, kind)

    async def aclose(self) -> None:
        """Ends the helper, and before it all that it started."""
        self._leaving = True
        with anyio.CancelScope(shield=True):
            if self._ready:
                with anyio.move_on_after(_STOP_SECONDS), contextlib.suppress(errors.SandlotError):
                    await self.call("stop", object)
                    self.link.write_line(b"sandlot: leave")
                    await asyncio.wait([self._task])
            self._scope.cancel()
            await asyncio.wait([self._task])
