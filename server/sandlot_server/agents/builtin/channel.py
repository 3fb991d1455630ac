"""The loop's only way into the sandbox. It uses nothing but the contract, so any provider will do."""

import dataclasses
import posixpath
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress

import anyio
import msgspec
from anyio.abc import TaskGroup

from sandlot_server.agents.contract import Channel, Garbage, Json, Spawner
from sandlot_server.agents.json_lines import JsonLines
from sandlot_server.agents.mapping import workspace_path
from sandlot_server.errors import InvalidArgument, NotFound, PermissionDenied, SandlotError, first_cause
from sandlot_server.models.streams import HUNG_UP
from sandlot_server.sandboxes.contract import Files
from sandlot_server.sandboxes.one_shot import run_command

# Models write for bash, which not every image has.
_SHELL = 'exec 2>&1; command -v bash >/dev/null && exec bash -c "$0"; exec sh -c "$0"'


@asynccontextmanager
async def open_channel(spawner: Spawner) -> AsyncIterator[Channel]:
    lines = JsonLines(await spawner.spawn(), spawner.max_line_bytes)
    async with anyio.create_task_group() as tasks:
        yield _Channel(lines, spawner, tasks)
        tasks.cancel_scope.cancel()


class _Channel:
    def __init__(self, lines: JsonLines, spawner: Spawner, tasks: TaskGroup) -> None:
        self._lines = lines
        self._spawner = spawner
        self._tasks = tasks
        self._sending = anyio.Lock(fast_acquire=True)
        self._work: dict[str, anyio.CancelScope] = {}

    async def send(self, message: Json) -> None:
        async with self._sending:
            await self._lines.send(message)

    async def receive(self) -> Sequence[Json | Garbage]:
        others: list[Json | Garbage] = []
        for message in await self._lines.receive():
            match message:
                case {"type": "sandbox", "id": id_, "op": op, "arguments": arguments}:
                    self._work[id_] = anyio.CancelScope()
                    self._tasks.start_soon(self._serve, id_, op, arguments)
                case {"type": "abandon", "id": id_}:
                    self._work.get(id_, anyio.CancelScope()).cancel()
                case _:
                    others.append(message)
        return others

    async def _serve(self, id_: str, op: str, arguments: Json) -> None:
        """An abandoned call is answered too, so that the loop knows that its processes are gone."""
        reply: Json = {"error": "It was cancelled."}
        with self._work[id_]:
            try:
                reply = {"result": await getattr(self, f"_op_{op}")(**arguments)}
            except Exception as error:
                if not isinstance(cause := first_cause(error), (SandlotError, *HUNG_UP)):
                    raise
                reply = {"error": str(cause) or "The sandbox could not be reached."}
        del self._work[id_]
        with suppress(*HUNG_UP):
            await self.send({"type": "reply", "id": id_, **reply})

    async def _op_run(self, line: str, seconds: float, max_output_bytes: int) -> Json:
        command = dataclasses.replace(self._spawner.command, argv=["sh", "-c", _SHELL, line])
        result = await run_command(
            self._spawner.sandbox, command, seconds=seconds, max_output_bytes=max_output_bytes
        )
        output = result.stdout + result.stderr
        return {"exit_code": result.exit_code, "output": output, "timed_out": result.timed_out}

    async def _op_read(self, path: str, max_bytes: int) -> bytes | None:
        """None if there is no such file."""
        files, inside = self._locate(path)
        data = bytearray()
        try:
            async for piece in files.read(inside):
                data += piece
                if len(data) > max_bytes:
                    raise InvalidArgument(
                        "FILE_TOO_LARGE", f"{path} is over {max_bytes >> 20} MiB. Use the shell on it."
                    )
        except NotFound:
            return None
        return bytes(data)

    async def _op_write(self, path: str, data: str) -> None:
        files, inside = self._locate(path)
        await files.write(inside, msgspec.convert(data, bytes))

    def _locate(self, path: str) -> tuple[Files, str]:
        sandbox, home = self._spawner.sandbox, self._spawner.home
        absolute = posixpath.join(sandbox.workspace, path)
        for files, root in (home.files, home.path), (sandbox.files, sandbox.workspace):
            if not posixpath.isabs(inside := workspace_path(absolute, root)):
                return files, inside
        raise PermissionDenied(
            "PATH_OUTSIDE_WORKSPACE", f"{path} is outside the workspace. Use the shell on it."
        )
