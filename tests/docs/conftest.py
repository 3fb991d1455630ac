import subprocess

import pytest

from tests.support.server import bare_environment, install


@pytest.fixture
def run(server, tmp_path):
    """Runs a program in an empty folder, as a client of the shared server."""
    install("claude")
    (work := tmp_path / "work").mkdir()
    environ = bare_environment(tmp_path) | {"SANDLOT_ADDRESS": server.address, "SANDLOT_TOKEN": server.token}

    def run(*command):
        done = subprocess.run(command, env=environ, cwd=work, input="", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
