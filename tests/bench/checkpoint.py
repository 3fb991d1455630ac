"""A checkpoint of a workspace in which nothing changed, against `git status` there."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

from sandlot import v1 as pb
from sandlot_server.config.schema import CheckpointsConfig, SandboxesConfig
from sandlot_server.sandboxes.contract import Site
from sandlot_server.workspaces.checkpoints import Gate, Repository
from tests.bench.figures import compare

FILES = 10_000


async def checkpoint(repeats):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        workspace, an_hour_ago = folder / "workspace", time.time() - 3600
        for number in range(FILES):
            file = workspace / f"package{number // 100}/module{number}.py"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"value = {number}\n" * 100)
            os.utime(file, (an_hour_ago, an_hour_ago))  # or git would distrust their times, and read them all

        async def git(*arguments):
            began = time.monotonic()
            command = ["git", "-c", "user.name=x", "-c", "user.email=x", "-c", "gc.auto=0", *arguments]
            subprocess.run(
                command, cwd=workspace, env={"PATH": os.environ["PATH"]}, check=True, capture_output=True
            )
            return {"ms": (time.monotonic() - began) * 1e3}

        async def take():
            began = time.monotonic()
            await repository.take()
            return {"ms": (time.monotonic() - began) * 1e3}

        for arguments in (["init"], ["add", "."], ["commit", "-m", "start"]):
            await git(*arguments)
        site = Site(folder / "data", folder / "agents", os.environ, SandboxesConfig())
        repository = Repository(
            site, pb.Sandbox(id="box", workspace=str(workspace)), "one", CheckpointsConfig(), Gate()
        )
        await compare(f"The first checkpoint of {FILES:,} files", 1, {"checkpoint": take})
        contestants = {"git status": lambda: git("status"), "checkpoint": take}
        await compare(
            "A later one, with nothing changed", 5 * repeats, contestants, [("ms", *reversed(contestants))]
        )
