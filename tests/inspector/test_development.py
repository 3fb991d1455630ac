"""The manual's way to work on the Inspector: its source, served by Vite, beside a server."""

import os
import signal
import subprocess
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from tests.inspector.page import said, send
from tests.support.manual import ROOT, blocks
from tests.support.programs import free_port
from tests.support.server import bare_environment

pytestmark = pytest.mark.system


@contextmanager
def vite(server, folder):
    assert (ROOT / "clients/node_modules").is_dir(), "Run `npm ci` in clients/, as `make test` does."
    [line] = [line for line in blocks(ROOT / "docs/inspector.md", "sh")[0].splitlines() if "run dev" in line]
    port = free_port()
    line = line.replace("run dev", f"run dev -- --host 127.0.0.1 --port {port} --strictPort")
    env = bare_environment(folder) | {
        "SANDLOT_HTTP": server.http_url.removeprefix("http://"),
        "NPM_CONFIG_UPDATE_NOTIFIER": "false",
    }
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["sh", "-c", line], cwd=ROOT, env=env, start_new_session=True, **pipes) as process:
        try:
            assert any("ready in" in printed for printed in process.stdout)
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def test_the_development_server(visit, server, tmp_path):
    with vite(server, tmp_path) as url:
        page = visit(server, f"sessions/{server.session().id}", url=url)
        send(page, "SAY from the source")
        expect(said(page)).to_have_text(["from the source"])
        assert "paths" in page.request.get(f"{url}/openapi.json").json()
        page.close()
