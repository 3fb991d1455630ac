"""What a provider of remote sandboxes has to supply."""

import contextlib
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import anyio

from sandlot import v1 as pb
from sandlot_server.concurrency import in_background

Failure = Literal["key", "gone", "refused", "other"]

NAME_LABEL = "sandlot-name"  # where a vendor has no names
_KILL_SECONDS = 5
_LAST_OUTPUT_SECONDS = 3


@dataclass(frozen=True)
class Stdio:
    """All ASCII, so that it does no harm if an SDK treats it as text."""

    stdin: Callable[[int], AsyncIterable[bytes]]  # takes the most that one piece may hold
    stdout: Callable[[bytes], None]
    stderr: Callable[[bytes], None]

    @contextlib.asynccontextmanager
    async def feeding(
        self,
        write: Callable[[bytes], Awaitable[object]],
        max_bytes: int,
        kill: Callable[[], Awaitable[object]],
    ) -> AsyncIterator[None]:
        """Writes a command's input while the block reads its output. Kills it if either is cut short."""

        async def feed() -> None:
            try:
                async for data in self.stdin(max_bytes):
                    await write(data)
            except Exception:
                await anyio.sleep(_LAST_OUTPUT_SECONDS)  # if the command has ended, its output says why
                raise

        try:
            async with in_background(feed):
                yield
        except BaseException:
            with anyio.move_on_after(_KILL_SECONDS, shield=True), contextlib.suppress(Exception):
                await kill()
            raise


class Vendor(Protocol):
    """Made from a `Site`. Its methods let their SDK's errors out, for `classify` to sort."""

    async def create(self, sandbox: pb.Sandbox) -> str:
        """With its labels, limits and network rule, and set to stop by itself unless it is renewed.

        Its `external_id` is, for now, a name by which `find` must find it.
        """

    async def find(self, name: str) -> Sequence[str]:
        """The external ids of what a `create` with that name may have made."""

    async def wake(self, sandbox: pb.Sandbox) -> None:
        """Returns when it can run a command."""

    async def run(self, sandbox: pb.Sandbox, argv: Sequence[str], stdio: Stdio) -> None:
        """Until the command ends."""

    async def renew(self, sandbox: pb.Sandbox) -> None:
        """Gives it `sandboxes.lifetime_seconds` from now."""

    async def suspend(self, sandbox: pb.Sandbox) -> None:
        """Ends its processes and its bill, and keeps its files. Repeatable."""

    async def destroy(self, sandbox: pb.Sandbox) -> None: ...

    def classify(self, error: BaseException) -> Failure: ...

    async def aclose(self) -> None: ...


class Gone(Exception):
    """For a vendor that still lists a sandbox which can never run again."""


def failure_of(http_status: int | None) -> Failure:
    if http_status in (401, 404):
        return "key" if http_status == 401 else "gone"
    return "refused" if http_status in (400, 402, 403, 422) else "other"


def labels(sandbox: pb.Sandbox) -> dict[str, str]:
    session = {"sandlot-session": sandbox.owner_session_id} if sandbox.owner_session_id else {}
    return {"sandlot-sandbox": sandbox.id, **session}


def is_offline(sandbox: pb.Sandbox) -> bool:
    """The model and the allowed hosts are reached over the link, so only OPEN needs the vendor's network."""
    return sandbox.network != pb.Sandbox.OPEN
