import subprocess
import sys

import pytest

from tests.support.server import bare_environment


@pytest.fixture
def configured(server_with, request):
    """A server with the module's CONFIG."""
    return server_with(request.module.CONFIG)


@pytest.fixture
def sandlot_command(tmp_path):
    """Runs the command line, against a server if one is given."""

    def run(*arguments, server=None, env=None):
        env = {**bare_environment(tmp_path), **(env or {})}
        if server:
            env |= {"SANDLOT_ADDRESS": server.address, "SANDLOT_TOKEN": server.token}
        command = [sys.executable, "-m", "sandlot_server", *map(str, arguments)]
        return subprocess.run(
            command, env=env, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )

    return run
