"""The commands and background processes that callers run in sandboxes."""

import secrets
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import anyio

from sandlot import v1 as pb
from sandlot_server.concurrency import honouring_shields
from sandlot_server.errors import (
    AlreadyExists,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    ResourceExhausted,
)
from sandlot_server.sandboxes.commands import shell_argv
from sandlot_server.sandboxes.contract import Command
from sandlot_server.sandboxes.one_shot import MAX_OUTPUT_BYTES, run_command
from sandlot_server.scoping import ID
from sandlot_server.workspaces.background import Background, Spawn, notices_into
from sandlot_server.workspaces.manager import Workspaces

MAX_RUNNING = 64  # in one sandbox
MAX_ENDED = 32
MAX_COMMANDS = 256  # of Exec at once, in one sandbox
_EXEC_SECONDS = 60
_MAX_COMMAND_BYTES = 120 * 1024  # Linux takes no longer argument


class Processes:
    def __init__(self, workspaces: Workspaces, scratch: Path, spawn: Spawn) -> None:
        self._workspaces = workspaces
        self._scratch = scratch
        self._spawn = spawn
        self._by_sandbox: dict[str, dict[str, Background]] = {}
        self._commands = Counter[str]()
        workspaces.on_destroy.append(self._forget_sandbox)

    async def exec(self, request: pb.ExecRequest) -> pb.ExecResponse:
        seconds = request.timeout.ToNanoseconds() / 1e9 if request.HasField("timeout") else _EXEC_SECONDS
        if not request.command.strip():
            raise _invalid("command is empty. Give a shell line.")
        if seconds <= 0:
            raise _invalid("timeout must be more than zero.")
        if not 0 <= request.max_output_bytes <= MAX_OUTPUT_BYTES:
            raise _invalid(f"max_output_bytes is {MAX_OUTPUT_BYTES} at most. For more, use StartProcess.")
        _check_size(request)
        if self._commands[request.sandbox_id] >= MAX_COMMANDS:
            raise ResourceExhausted(
                "TOO_MANY_PROCESSES", f"{MAX_COMMANDS} commands are running in the sandbox. Wait for one."
            )
        self._commands[request.sandbox_id] += 1
        try:
            return await honouring_shields(lambda: self._exec(request, seconds))
        finally:
            self._commands -= Counter([request.sandbox_id])

    async def _exec(self, request: pb.ExecRequest, seconds: float) -> pb.ExecResponse:
        reply = pb.ExecResponse()
        async with self._workspaces.for_command(request.sandbox_id, notices_into(reply)) as (sandbox, access):
            command = Command(shell_argv(request.command), access.variables(request.env), request.cwd)
            cap = request.max_output_bytes or MAX_OUTPUT_BYTES
            reply.MergeFrom(await run_command(sandbox, command, seconds=seconds, max_output_bytes=cap))
        return reply

    async def start(self, sandbox_id: str, given: pb.Process) -> Background:
        asked = _validated(sandbox_id, given)
        siblings = self._by_sandbox.setdefault(sandbox_id, {})
        if (process := siblings.get(asked.id)) is None:
            if sum(each.running for each in siblings.values()) >= MAX_RUNNING:
                raise ResourceExhausted(
                    "TOO_MANY_PROCESSES", f"{MAX_RUNNING} processes are running in the sandbox. Delete one."
                )
            new = Background(asked, self._scratch, self._spawn)
            self._spawn(lambda: self._run(new))
            process = siblings[asked.id] = new
        elif process.asked != asked:
            raise AlreadyExists("PROCESS_EXISTS", f"There is another process {asked.id!r}. Use another id.")
        await process.begun.wait()
        if process.failure:
            raise process.failure
        if not process.started:
            raise FailedPrecondition("PROCESS_STOPPED", "The process was stopped before it had started.")
        return process

    async def _run(self, process: Background) -> None:
        await process.run(self._workspaces)
        siblings = self._by_sandbox.get(process.asked.sandbox_id, {}).values()
        if not process.started:
            self._forget(process)
        ended = [each.describe() for each in siblings if not each.running and each.started]
        for old in sorted(ended, key=lambda each: each.end_time.ToNanoseconds())[:-MAX_ENDED]:
            self._forget(self.get(old.sandbox_id, old.id))

    def list(self, sandbox_id: str) -> Sequence[pb.Process]:
        return [each.describe() for each in self._by_sandbox.get(sandbox_id, {}).values() if each.started]

    def get(self, sandbox_id: str, process_id: str) -> Background:
        if (process := self._by_sandbox.get(sandbox_id, {}).get(process_id)) and process.started:
            return process
        raise NotFound(
            "PROCESS_NOT_FOUND",
            f"There is no process {process_id[:200]!r}. Check the list of processes; none outlives "
            "the server.",
        )

    async def delete(self, process: Background) -> None:
        async def work() -> None:
            await process.stop()
            self._forget(process)

        await self._spawn(work)()

    async def stop_all(self) -> None:
        """Lets their watchers see the end before the server stops."""
        async with anyio.create_task_group() as tasks:
            for siblings in self._by_sandbox.values():
                for process in siblings.values():
                    tasks.start_soon(process.stop)

    def _forget(self, process: Background) -> None:
        siblings = self._by_sandbox.get(process.asked.sandbox_id, {})
        if siblings.get(process.asked.id) is process:
            del siblings[process.asked.id]
        process.discard()

    def _forget_sandbox(self, sandbox_id: str) -> None:
        for process in self._by_sandbox.pop(sandbox_id, {}).values():
            process.discard()


def _validated(sandbox_id: str, given: pb.Process) -> pb.Process:
    terminal = given.terminal if given.HasField("terminal") else None
    if given.id and not ID.fullmatch(given.id):
        raise InvalidArgument("BAD_ID", "A process's id is up to 128 letters, digits, `-` and `_`.")
    if given.command and given.argv:
        raise _invalid("Give either `command` or `argv`, not both.")
    if not (given.command or given.argv or terminal):
        raise _invalid("Give `command` or `argv`, or a `terminal` for a shell.")
    _check_size(given)
    return pb.Process(
        id=given.id or f"prc_{secrets.token_hex(8)}",
        sandbox_id=sandbox_id,
        command=given.command,
        argv=given.argv,
        cwd=given.cwd,
        env=given.env,
        terminal=terminal,
    )


def _check_size(asked: pb.Process | pb.ExecRequest) -> None:
    if asked.ByteSize() > _MAX_COMMAND_BYTES:
        raise _invalid("A command and its variables may take 120 KiB in all. Write a script, and run that.")


def _invalid(message: str) -> InvalidArgument:
    return InvalidArgument("BAD_COMMAND", message)
