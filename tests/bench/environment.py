"""A new session's workspace from a build, against `cp -a` of that build, and against a clone with set-up."""

import os
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

from sandlot import v1 as pb
from tests.bench.figures import compare
from tests.support.git_servers import Origin
from tests.support.server import Server

SETUP = "/usr/bin/python3 -m venv .venv; .venv/bin/python -m compileall -q src"


async def environment(repeats):
    with tempfile.TemporaryDirectory() as name:
        root = Path(name).resolve()
        function = "def function{0}(value):\n    return [value * {0} + each for each in range({0})]\n"
        files = {
            f"src/package{number // 100}/module{number}.py": "".join(
                map(function.format, range(number, number + 40))
            )
            for number in range(4250)  # with their bytecode and the virtual environment, about 10,000
        }
        origin = Origin(root, "app", files, (root / "app.git").as_uri())
        config = f'[sandboxes]\ndefault = "bubblewrap"\n[git.all]\nurl_prefix = "{root.as_uri()}"\n'
        config += f'[environments.app]\ngit_url = "{origin.url}"\nsetup = "{SETUP}"\n'
        with closing(Server(config)) as server:
            list(server.start().stub.BuildEnvironment(pb.BuildEnvironmentRequest(id="app")))
            [build] = server.data_dir.glob("builds/*/*/workspace")

            def timed(work):
                async def measure():
                    os.sync()  # so that none pays for writing out another's files
                    began = time.monotonic()
                    session = work()
                    figures = {"ms": (time.monotonic() - began) * 1e3}
                    if session:
                        session.ask("SAY ready")  # its first checkpoint must not slow the next
                    return figures

                return measure

            def new_session():
                session = server.session(environment="app")
                session.wait_for("session_updated", lambda it: it.base_commit)
                return session

            def shell(line):
                subprocess.run(["sh", "-ec", line], cwd=tempfile.mkdtemp(dir=root), check=True)

            contestants = {
                "session": timed(new_session),
                "cp -a": timed(lambda: shell(f"cp -a {build} copy")),
                "clone and set-up": timed(lambda: shell(f"git clone -q {origin.url} .; {SETUP}")),
            }
            title = f"A workspace from a build of {sum(each.is_file() for each in build.rglob('*')):,} files"
            ratios = [("ms", "session", "cp -a"), ("ms", "clone and set-up", "session")]
            await compare(title, repeats, contestants, ratios)
