"""A whole ForkSession call that copies the workspace, against `cp -a` of the same folder."""

import os
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

from tests.bench.figures import compare
from tests.sessions.copying.conftest import CONFIG
from tests.support.server import Server

FILES = 10_000


async def fork(repeats):
    config = CONFIG.partition("[limits]")[0]
    with tempfile.TemporaryDirectory() as name, closing(Server(config)) as server:
        workspace = Path(name).resolve() / "workspace"
        for number in range(FILES):
            file = workspace / f"package{number // 100}/module{number}.py"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(f"value = {number}\n" * 100)
        session = server.start().session("keeper", cwd=workspace)
        session.ask("SAY ready")

        def timed(work):
            async def measure():
                os.sync()  # so that neither pays for writing out the other's files
                began = time.monotonic()
                work()
                return {"ms": (time.monotonic() - began) * 1e3}

            return measure

        contestants = {
            "fork": timed(lambda: session.fork(copy_workspace=True)),
            "cp -a": timed(
                lambda: subprocess.run(["cp", "-a", workspace, tempfile.mkdtemp(dir=name)], check=True)
            ),
        }
        await compare(f"A fork with a copy of {FILES:,} files", repeats, contestants, [("ms", *contestants)])
