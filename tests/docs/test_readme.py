"""The README's examples, as they stand, but for the ports."""

import shutil
import subprocess
import sys

import pytest

from tests.support.manual import ROOT, blocks
from tests.support.server import install

README = ROOT / "README.md"


@pytest.fixture
def run(start_server):
    """Runs a program as the user who started the server would."""
    server = start_server(http=True, listen="127.0.0.1:0")
    (server.data_dir / "token").write_text(server.token)
    (shared := server.folder / "home/.local/share").mkdir(parents=True)
    (shared / "sandlot").symlink_to(server.data_dir)

    def run(*command, text):
        text = text.replace("localhost:7460", server.address).replace("localhost:7461", server.http_url)
        env = {"HOME": server.env["HOME"], "PATH": f"{ROOT}/.tools/bin:{server.env['PATH']}"}
        done = subprocess.run([*command, text], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_python(run):
    install("claude")
    assert "Hello from Python" in run(sys.executable, "-c", text=blocks(README, "python")[0])


@pytest.mark.system
def test_curl_and_grpcurl(run):
    assert shutil.which("grpcurl") or (ROOT / ".tools/bin/grpcurl").exists(), (
        "install grpcurl, as .ci/run does"
    )
    install("codex")
    output = run("sh", "-ec", text=next(text for text in blocks(README, "sh") if "grpcurl" in text))
    assert '"outputText":"Hello from curl"' in output
    assert '"output_text": "Hello from grpcurl"' in output
