import os
import subprocess

import anyio
import pytest

from sandlot import v1 as pb
from sandlot_server.config.schema import CheckpointsConfig, SandboxesConfig
from sandlot_server.sandboxes.contract import Site
from sandlot_server.workspaces.checkpoints import Gate, Repository


class Checkpointed:
    """A folder with checkpoints, and no server. A turn is a function or a shell command."""

    def __init__(self, workspace, site):
        self.workspace, self.site = workspace, site
        self.restart()

    def restart(self):
        sandbox = pb.Sandbox(id="box", workspace=str(self.workspace))
        self.repository = Repository(self.site, sandbox, "one", CheckpointsConfig(), Gate())

    def call(self, name, *arguments):
        return anyio.run(getattr(self.repository, name), *arguments)

    def turn(self, work, edits=()):
        before = self.call("take")
        self.call("keep", list(edits))
        if callable(work):
            work()
        else:
            subprocess.run(["sh", "-ec", work], cwd=self.workspace, env=self.site.environ, check=True)
        return self.call("finish", before)

    def changes(self, move):
        return {change.path: change for change in self.call("changes", move)}

    def patch(self, *moves):
        async def whole():
            return b"".join([piece async for piece in self.repository.patch(combined)])

        combined = self.call("combine", moves)
        return anyio.run(whole)

    def plan(self, *moves):
        return self.call("plan", [(after, before) for before, after in reversed(moves)])

    def revert(self, *moves, conflicts=()):
        """Returns the move that it made."""
        plan = self.plan(*moves)
        assert plan.conflicts == list(conflicts)
        assert self.call("apply", plan.move) == []
        return plan.move


@pytest.fixture
def home(tmp_path):
    (folder := tmp_path / "home").mkdir()
    return folder


@pytest.fixture
def checkpointed(tmp_path, home):
    def make(workspace):
        (data := tmp_path / "data").mkdir(exist_ok=True)
        environ = {"PATH": os.environ["PATH"], "HOME": str(home)}
        return Checkpointed(workspace, Site(data, tmp_path / "agents", environ, SandboxesConfig()))

    return make
