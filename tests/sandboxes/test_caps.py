"""How many commands and watchers there may be at once."""

import anyio
import pytest

from sandlot import v1 as pb
from sandlot_server.errors import ResourceExhausted
from sandlot_server.workspaces import output_log, processes
from tests.support.sandboxes import until, workspaces_in

pytestmark = pytest.mark.anyio


async def test_a_sandbox_takes_only_so_many_commands_and_one_that_is_left_makes_room(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "MAX_COMMANDS", 1)
    async with workspaces_in(tmp_path / "data") as workspaces:
        for name in ("full", "other"):
            await workspaces.create(pb.Sandbox(id=name))
        commands = processes.Processes(workspaces, tmp_path, spawn=None)

        async def run(sandbox_id, line):
            return (await commands.exec(pb.ExecRequest(sandbox_id=sandbox_id, command=line))).stdout

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run, "full", f"touch {tmp_path}/began; sleep 600")
            await until((tmp_path / "began").exists)
            with pytest.raises(ResourceExhausted, match="commands are running"):
                await run("full", "true")
            assert await run("other", "echo free") == "free\n"
            tasks.cancel_scope.cancel()
        assert await run("full", "echo again") == "again\n"


async def test_a_process_takes_only_so_many_watchers(tmp_path, monkeypatch):
    monkeypatch.setattr(output_log, "MAX_WATCHERS", 1)
    log = output_log.OutputLog(tmp_path)
    for _ in range(2):
        with log.reader(0), pytest.raises(ResourceExhausted, match="ReadProcessOutput"), log.reader(0):
            pass
    log.close()
