"""The links that sign in to the Inspector."""

import os
import pty
import re
import subprocess
import sys
from contextlib import closing

import httpx

from tests.support.server import Server


def ui(server, *arguments):
    env = server.env | {"SANDLOT_DATA_DIR": str(server.data_dir)}
    command = [sys.executable, "-m", "sandlot_server", "ui", *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def status(method, url, token):
    headers = {"authorization": f"Bearer {token}"}
    return httpx.request(method, url, headers=headers, trust_env=False).status_code


def test_serve_shows_a_link_on_a_terminal_and_logs_none():
    near, far = pty.openpty()
    with closing(Server(http=True)) as server, os.fdopen(near) as terminal:
        (server.folder / "config.toml").write_text("")
        command = [*server.command, "--exit-with-stdin"]
        pipe = subprocess.PIPE
        with subprocess.Popen(
            command, env=server.env, stdin=pipe, stdout=far, stderr=pipe, text=True
        ) as serve:
            os.close(far)
            url, token = next(line for line in terminal if "/ui/" in line).strip().split("/ui/#token=")
            assert status("GET", f"{url}/v1/sessions", token) == 200
            assert status("POST", f"{url}/v1/tokens", token) == 403
            log = serve.communicate()[1]
        assert "serving" in log and token not in log


def test_serve_prints_no_link_into_a_file(start_server):
    server = start_server(http=True)
    assert server.stop() == 0
    assert "serving" in server.log and "scoped." not in server.log


def test_ui_prints_a_fresh_link(server):
    link = ui(server, "--read-only").stdout
    url, token = re.fullmatch(r"(.*)/ui/#token=(scoped\.\S+)\n", link).groups()
    assert url == server.http_url
    assert status("GET", f"{url}/v1/sessions", token) == 200
    assert status("POST", f"{url}/v1/sessions", token) == 403

    server.session(id="review")
    link = ui(server, "--url", "https://sandlot.example/ui/", "--session", "review").stdout
    assert re.fullmatch(r"https://sandlot.example/ui/#token=scoped\.\S+&session=review\n", link)
    refused = ui(server, "--url", "sandlot.example")
    assert (refused.returncode, refused.stdout) == (2, "") and "--url" in refused.stderr


def test_a_server_that_checks_no_token_gets_a_plain_link(start_server):
    server = start_server(http=True, flags=["--no-token"], env={"SANDLOT_TOKEN": ""})
    assert ui(server).stdout == f"{server.http_url}/ui/\n"
    assert ui(server, "--read-only").returncode == 1
