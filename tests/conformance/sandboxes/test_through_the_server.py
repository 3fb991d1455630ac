"""Real agents and callers' commands in the providers that isolate, through a real server."""

import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from sandlot import v1 as pb
from sandlot_server.config.schema import MIB
from tests.support.box import Box
from tests.support.driver import ALLOW_ALL
from tests.support.sandboxes import Sleepers
from tests.support.server import until

PLACES = "isolating"
AGENTS = {
    "landlock": ("claude", "codex", "opencode", "pi", "gemini"),
    "bubblewrap": ("claude", "codex", "opencode", "pi", "gemini"),
    "docker": ("claude", "codex"),
    "podman": ("claude", "codex"),
}
KEY = "real-key-of-the-endpoint"
EVERYWHERE = 'env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; grep -r -a -h "real-[k]ey" ~ . /tmp'


@pytest.fixture
def site():
    """A web site on the host's loopback, which also refuses model calls. It notes each request's headers."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.seen.append(self.headers)
            self.rfile.read(int(self.headers.get("content-length", 0)))
            self.send_response(200 if self.command == "GET" else 400)
            self.end_headers()
            self.wfile.write(json.dumps({"error": {"message": "hello"}}).encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.address = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def fetch(address):
    """Through the proxy that the environment names, with nothing but bash."""
    request = f"GET http://{address}/ HTTP/1.1\\r\\n\\r\\n"
    return f"bash -c 'exec 3<>/dev/tcp/127.0.0.1/${{http_proxy##*:}}; printf \"{request}\" >&3; cat <&3'"


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_real_agents_call_a_tool_and_remember_it_after_a_restart(place, start_server):
    server = start_server(env=place.environ)
    sessions = {}
    for agent in AGENTS[place.name]:
        session = sessions[agent] = server.session(agent, sandbox=place.fields)
        result = session.run(f"RUN echo made-by-{agent} | tee made", "ALLOW_ONCE")
        assert result.outcome == "COMPLETED", (agent, result.turn.error)
        assert f"made-by-{agent}" in result.items("tool_call")[0].tool_call.output
        assert [change.path for change in result.turn.file_changes] == ["made"]
        if agent != "claude":
            session.call("SuspendSession")
            assert Box.of(server, session).state == "SUSPENDED"
    server.restart()
    assert "made-by-claude" in sessions["claude"].ask("RECALL")
    for agent, session in sessions.items():
        assert Box.of(server, session).exec("cat made").stdout == f"made-by-{agent}\n"


def endpoint_at(url):
    return f'[endpoints.real]\napi = "anthropic-messages"\nbase_url = "{url}"\napi_key_env = "MODEL_KEY"\n'


@pytest.mark.namespaced
def test_a_command_finds_no_key_no_host_file_and_no_host_listener(place, start_server, model_url, tmp_path):
    config = f"{endpoint_at(model_url)}[sandboxes]\nreadable = []\n"  # the checkout has the key, in this file
    server = start_server(config, env=place.environ | {"MODEL_KEY": KEY})
    (secret := tmp_path / "secret").write_text("host-file")
    decoy = {"DECOY": "real-key-decoy"}  # shows that the search can find something
    session = server.session(
        "claude", sandbox=place.fields, endpoint="real", env=decoy, permission_policy=ALLOW_ALL
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        line = (
            f"cat {secret} {server.data_dir}/secrets.key; "
            f"bash -c 'echo > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}'; "
            f"({EVERYWHERE}) 2>&1 | grep -a -o -e 'real-[k]ey[a-z-]*' -e 'token-of-[t]he-test' | sort -u | "
            "sed 's/^/found:/'"
        )
        [item] = session.run(f"RUN {line}").items("tool_call")
        direct = Box.of(server, session).exec(line, env=decoy)
        with pytest.raises(BlockingIOError):
            listener.accept()
    for output in (item.tool_call.output, direct.stderr + direct.stdout):
        assert output.count("No such file") == 2 and "refused" in output
        assert re.findall(r"found:(.*)", output) == ["real-key-decoy"]


def test_the_endpoints_key_is_added_outside(place, start_server, site):
    server = start_server(endpoint_at(f"http://{site.address}"), env=place.environ | {"MODEL_KEY": KEY})
    session = server.session("claude", sandbox=place.fields, endpoint="real")
    assert "hello" in session.run("Anything.").turn.error.message
    assert {headers["x-api-key"] for headers in site.seen if "x-api-key" in headers} == {KEY}


@pytest.mark.namespaced
def test_each_refusal_of_an_allow_list_is_reported(place, start_server, site):
    server = start_server(env=place.environ)
    rules = {"network": "ALLOW_LIST", "allowed_hosts": [site.address]}
    session = server.session("claude", sandbox=place.fields | rules, permission_policy=ALLOW_ALL)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        other = f"127.0.0.1:{listener.getsockname()[1]}"
        line = f"{fetch(site.address)}; {fetch(other)}"
        result, box = session.run(f"RUN {line}"), Box.of(server, session)
        direct, background = box.exec(line), box.finish(box.start(line))[-1].ended
    for output in (result.items("tool_call")[0].tool_call.output, direct.stdout):
        assert "hello" in output and " 403 " in output
    for notices in (result.all("notice"), direct.notices, background.notices):
        assert [(notice.kind, other in notice.message) for notice in notices] == [
            (pb.Notice.NETWORK_DENIED, True)
        ]


@pytest.mark.namespaced
def test_an_open_network_has_the_servers_proxy_but_not_its_loopback(place, start_server, site):
    server = start_server(env=place.environ | {"HTTP_PROXY": f"http://user:word@{site.address}"})
    box = Box.create(server, network="OPEN", **place.fields)
    assert "hello" in box.exec(fetch("far.test")).stdout
    assert " 403 " in box.exec(fetch(site.address)).stdout
    assert [headers["proxy-authorization"] for headers in site.seen] == ["Basic dXNlcjp3b3Jk"]


@pytest.mark.namespaced
def test_a_memory_hog_is_stopped_and_reported_and_the_session_goes_on(place, start_server):
    server = start_server(env=place.environ)
    limits = {"limits": {"memory_bytes": 256 * MIB}}
    session = server.session("codex", sandbox=place.fields | limits, permission_policy=ALLOW_ALL)
    hog = "dd if=/dev/zero of=/dev/null bs=400M count=1"
    assert session.run(f"RUN {hog}").items("tool_call")[0].tool_call.command.exit_code == 137
    if place.name != "podman":  # which tells nothing of a process below the first
        assert "256 MiB" in session.wait_for("notice", lambda it: it.kind == pb.Notice.OUT_OF_MEMORY).message
    assert session.ask("SAY alive") == "alive"
    box = Box.of(server, session)
    result = box.exec(hog)
    assert (result.exit_code, [notice.kind for notice in result.notices]) == (137, [pb.Notice.OUT_OF_MEMORY])
    assert box.call("GetSandbox").memory_kills


def test_a_shared_sandbox_has_a_terminal_and_is_found_after_a_kill(place, start_server):
    server, sleepers = start_server(env=place.environ), Sleepers()
    box = Box.create(server, **place.fields)
    shell = box.start(terminal={"rows": 30, "columns": 90})
    box.type(shell, f"stty size | tee size; {sleepers.line}\n".encode())
    box.expect(shell, b"30 90")
    until(lambda: len(sleepers.alive()) == Sleepers.COUNT)
    server.restart()
    assert (sleepers.alive(), box.state) == ([], "SUSPENDED")
    assert box.exec("cat size").stdout == "30 90\n"
