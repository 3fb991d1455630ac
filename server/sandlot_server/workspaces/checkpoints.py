"""A session's checkpoints, wherever its workspace is. The work itself is in `sandboxes/checkpoints`."""

import tempfile
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, TypeVar

import anyio
import msgspec

from sandlot import v1 as pb
from sandlot_server.agents.mapping import change_from_hunks
from sandlot_server.config.schema import CheckpointsConfig
from sandlot_server.errors import SandlotError
from sandlot_server.sandboxes.checkpoints.changes import Sides
from sandlot_server.sandboxes.checkpoints.engine import Engine, folder_of
from sandlot_server.sandboxes.checkpoints.git import NoCheckpoint as NoCheckpoint
from sandlot_server.sandboxes.checkpoints.merging import Move as Move
from sandlot_server.sandboxes.contract import Sandbox, Site
from sandlot_server.sandboxes.remote.sandbox import RemoteSandbox

T = TypeVar("T")

_EVENT_DIFFS_BYTES = 800_000  # leaves room in an event for the rest of a turn
_PIECE_BYTES = 512 << 10


class Plan(NamedTuple):
    move: Move  # from the files that it would replace, to what they would become
    conflicts: list[str]


class _Totals(msgspec.Struct):
    digest: str
    total_files: int
    added_lines: int
    removed_lines: int


class _File(msgspec.Struct, gc=False):
    path: str
    kind: Literal["ADDED", "MODIFIED", "DELETED"]
    hunks: str = ""
    old_path: str = ""
    added_lines: int | None = None
    removed_lines: int | None = None
    omission: Literal["BINARY", "TOO_LARGE", "MODE_ONLY", "IGNORED", "MOVED_ONLY", "EMPTY"] | None = None
    old_mode: str = ""
    new_mode: str = ""

    def message(self) -> pb.FileChange:
        fields = msgspec.structs.asdict(self)
        hunks, change = fields.pop("hunks"), pb.FileChange(**fields)
        if hunks:
            change.diff = change_from_hunks(change.path, change.kind, hunks, "/").diff
        return change


class Gate:
    """Keeps git out of a folder of checkpoints while that is removed. A thread can outlive its caller."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside = 0
        self._closed = False

    def run(self, work: Callable[[], T]) -> T:
        with self._changed:
            if self._closed:
                raise NoCheckpoint("The session or its sandbox was deleted.", lasting=True)
            self._inside += 1
        try:
            return work()
        finally:
            with self._changed:
                self._inside -= 1
                self._changed.notify_all()

    def close(self) -> None:
        """Blocks until the work that has begun is over."""
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: not self._inside)


class Repository:
    """Every method raises NoCheckpoint if it cannot do its work. A checkpoint is named by a string."""

    def __init__(
        self,
        site: Site,
        sandbox: pb.Sandbox,
        session_id: str,
        config: CheckpointsConfig,
        gate: Gate,
        hold: Callable[[], AbstractAsyncContextManager[Sandbox]] | None = None,
    ) -> None:
        """`hold` gives the sandbox, if the files are on another machine."""
        self._site = site
        self._session_id = session_id
        self._config = config
        self._gate = gate
        self._hold = hold
        self._folder = folder_of(site, sandbox.id, session_id)
        self._engine = Engine(site, self._folder, Path(sandbox.workspace), config.max_files, config.max_bytes)
        self._own_thread = anyio.CapacityLimiter(1)  # so that a slow workspace holds up no other

    async def take(self) -> str:
        """The workspace as it is now, before some work."""
        return await self._ask(str, "begin")

    async def keep(self, paths: Sequence[str]) -> None:
        """These files are about to be edited, so they count for this work even if git ignores them."""
        await self._ask(object, "keep", paths)

    async def finish(self, before: str) -> Move:
        """What the work did since the latest `take`, which gave `before`. That may be amended."""
        return await self._ask(tuple[str, str], "finish", before)

    async def combine(self, moves: Sequence[Move]) -> Move:
        """One move that does what they all do, and nothing that happened between them."""
        return await self._ask(tuple[str, str], "combine", moves)

    async def plan(self, moves: Sequence[Move]) -> Plan:
        """What making those moves on the workspace would do. It changes no file."""
        return await self._ask(Plan, "plan", moves)

    async def apply(self, plan: Move) -> list[str]:
        """Repeatable, also after a crash. If files conflict by now, it changes none and returns them."""
        return await self._ask(list[str], "apply", plan)

    async def restore(self, checkpoint: str) -> None:
        """Makes the workspace as it was then, whoever has changed it."""
        await self.apply((await self.plan([(await self.take(), checkpoint)])).move)

    async def changes(self, move: Move, *, permissions: bool = False) -> list[pb.FileChange]:
        """For an event. With `permissions`, also the changes of mode that git does not see."""
        if move[0] == move[1]:
            return []
        files = await self._ask(list[_File], "summary", move, permissions, _EVENT_DIFFS_BYTES)
        return await anyio.to_thread.run_sync(lambda: [file.message() for file in files])

    async def page(
        self, move: Move, start: int, count: int, size: int, *, permissions: bool = False
    ) -> pb.Diff:
        totals, files = await self._ask(
            tuple[_Totals, list[_File]], "page", move, permissions, start, count, size
        )
        return pb.Diff(file_changes=[file.message() for file in files], **msgspec.structs.asdict(totals))

    async def patch(self, move: Move) -> AsyncIterator[bytes]:
        with self._spool() as file:
            await self._ask(object, "patch", move, file=file)
            file.seek(0)
            while piece := await anyio.to_thread.run_sync(file.read, _PIECE_BYTES):
                yield piece

    async def blobs(self, move: Move, pack: IO[bytes]) -> tuple[dict[str, Sides], list[str]]:
        """The files that a commit of it would change, and what was ignored. Their contents go to `pack`."""
        return await self._ask(tuple[dict[str, Sides], list[str]], "blobs", move, file=pack)

    async def untracked(self) -> dict[str, list[str]]:
        """What git would offer to add, by the folder of the repository or submodule."""
        return await self._ask(dict[str, list[str]], "untracked")

    async def inherit(self, source: "Repository") -> None:
        """Gets all checkpoints of another."""
        if not (self._hold or source._hold):
            await self._ask(object, "link", str(source._folder))
            return
        with self._spool() as file:
            await source._ask(object, "pack", file=file)
            file.seek(0)
            await self._ask(object, "unpack", file=file)

    def _spool(self) -> IO[bytes]:
        return tempfile.TemporaryFile(dir=self._site.data_dir)

    async def _ask(self, kind: type[T], name: str, *arguments: Any, file: IO[bytes] | None = None) -> T:
        if self._hold:
            reply = await self._ask_helper(name, arguments, file)
        else:
            reply = await anyio.to_thread.run_sync(
                self._gate.run,
                lambda: self._engine.answer(name, arguments, self._config.max_seconds, file),
                abandon_on_cancel=True,
                limiter=self._own_thread,
            )
        try:
            return msgspec.convert(reply, kind)
        except msgspec.ValidationError as error:
            raise NoCheckpoint(f"The sandbox's helper gave a broken reply: {error!a:.300}") from None

    async def _ask_helper(self, name: str, arguments: Sequence[Any], file: IO[bytes] | None) -> Any:
        assert self._hold
        config = self._config
        request = {
            "session_id": self._session_id,
            "limits": (config.max_files, config.max_bytes),
            "name": name,
            "arguments": arguments,
            "seconds": config.max_seconds,
        }
        try:
            async with self._hold() as sandbox:
                if not isinstance(sandbox, RemoteSandbox):
                    raise NoCheckpoint(
                        "Its provider keeps the files elsewhere, with no helper.", lasting=True
                    )
                # The helper keeps the time limit itself, but an agent can tamper with it.
                with anyio.fail_after(5 * config.max_seconds + 30):
                    return await sandbox.ask_checkpoints(request, file, 4 * config.max_bytes)
        except TimeoutError:
            raise NoCheckpoint("The sandbox's helper did not answer.", lasting=True) from None
        except NoCheckpoint:
            raise
        except SandlotError as error:
            raise NoCheckpoint(error.message) from None
