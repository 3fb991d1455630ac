"""A private authority, an outgoing proxy and a gateway's own ways, through a real server."""

import json
import socket
import ssl
import sys
import threading
from contextlib import suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer
from urllib.parse import urlsplit

import pytest

from sandlot import v1 as pb
from tests.agents.builtin.model import Model
from tests.gateway.certificates import self_signed
from tests.support.box import Box
from tests.support.container_engine import require
from tests.support.driver import ALLOW_ALL, refused
from tests.support.server import DEFAULT_PROVIDER

HOST = "models.company.test"  # which only the proxy can find
PASSWORD = "proxy-password@1"


def pump(source, target):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


class Inspection(StreamRequestHandler):
    """A proxy that wants a password, and opens TLS with a certificate of its own. All goes to the model."""

    rbufsize = 0

    def handle(self):
        head = b"".join(iter(self.rfile.readline, b"\r\n")).decode()
        if "Basic dXNlcjpwcm94eS1wYXNzd29yZEAx" not in head:
            return self.wfile.write(b"HTTP/1.1 407 Who are you\r\nContent-Length: 0\r\n\r\n")
        self.server.targets.append(head.split()[1])
        if not head.startswith("CONNECT"):
            return self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nplain")
        self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
        with (
            suppress(OSError),
            self.server.tls.wrap_socket(self.request, server_side=True) as client,
            socket.create_connection(self.server.model) as model,
        ):
            threading.Thread(target=pump, args=(model, client), daemon=True).start()
            pump(client, model)
        return None


@pytest.fixture
def company(tmp_path, model_url):
    with ThreadingTCPServer(("127.0.0.1", 0), Inspection) as proxy:
        proxy.daemon_threads, proxy.targets = True, []
        proxy.model = urlsplit(model_url).hostname, urlsplit(model_url).port
        proxy.authority, key = self_signed(tmp_path, "company", HOST)
        proxy.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        proxy.tls.load_cert_chain(proxy.authority, key)
        url = f"http://user:proxy-password%401@127.0.0.1:{proxy.server_address[1]}"
        proxy.env = {"HTTPS_PROXY": url, "HTTP_PROXY": url}
        proxy.endpoint = f'[endpoints.ollama]\nbase_url = "https://{HOST}"\nmodel = "m"\n'
        proxy.endpoint += (
            f'[endpoints.google]\nbase_url = "https://{HOST}"\napi_key_command = ["echo", "k"]\n'
        )
        proxy.config = f'{proxy.endpoint}[network]\nca_file = "{proxy.authority}"\n'
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        yield proxy
        proxy.shutdown()


def fetch(url):
    script = f"import urllib.request as u; print(u.urlopen('{url}').status)"
    return f'python3 -c "{script}" 2>&1 | tail -1'


@pytest.mark.parametrize(
    "agent",
    [
        "codex",
        *(pytest.param(n, marks=pytest.mark.slow) for n in ("builtin", "claude", "opencode", "pi", "gemini")),
    ],
)
def test_an_agent_and_its_commands_get_through(start_server, company, agent):
    server = start_server(company.config, env=company.env)
    server.secrets += [PASSWORD, "proxy-password%401"]
    endpoint = "google" if agent == "gemini" else "ollama"
    session = server.session(agent, endpoint=endpoint, permission_policy=ALLOW_ALL)
    said = session.ask(f"RUN env | grep -i _proxy=; {fetch(f'https://{HOST}/nothing')}")
    assert "HTTP Error 404" in said and "HTTPS_PROXY=" in said
    assert ("user:" in said) == (DEFAULT_PROVIDER == "host")
    assert f"{HOST}:443" in company.targets


def test_the_usual_variable_names_the_authority_and_without_one_the_error_does(start_server, company):
    env = company.env | {"SSL_CERT_FILE": str(company.authority)}
    assert start_server(company.endpoint, env=env).session("codex", endpoint="ollama").ask("SAY hi") == "hi"
    result = start_server(company.endpoint, env=company.env).session("codex", endpoint="ollama").run("SAY hi")
    assert (result.outcome, "network.ca_file" in result.turn.error.message) == ("FAILED PROVIDER", True)


@pytest.mark.slow
def test_an_install_gets_through(start_server, company, tmp_path):
    env = {"NPM_CONFIG_REGISTRY": f"https://{HOST}/", "SANDLOT_AGENTS_DIR": str(tmp_path / "agents")}
    server = start_server(company.config, env=company.env | env | {"NPM_CONFIG_UPDATE_NOTIFIER": "false"})
    with refused("FAILED_PRECONDITION", saying="404"):  # so npm has trusted the proxy's certificate
        list(server.stub.InstallAgent(pb.InstallAgentRequest(agent_id="codex")))
    assert set(company.targets) == {f"{HOST}:443"}


@pytest.mark.system
@pytest.mark.parametrize("rule", [{"network": "OPEN"}, {"network": "ALLOW_LIST", "allowed_hosts": [HOST]}])
def test_a_sandbox_with_its_own_network_rule_gets_through_without_the_password(start_server, company, rule):
    require({"bwrap": "bubblewrap", "curl": "curl"})
    box = Box.create(start_server(company.config, env=company.env), provider="bubblewrap", **rule)
    line = f"curl -s http://{HOST}/a; curl -so /dev/null -w ' %{{http_code}}' https://{HOST}/b"
    assert box.exec(f"{line}; env | grep passw").stdout == "plain 404"
    assert company.targets[0].replace(":80", "") == f"http://{HOST}/a"


def test_a_key_is_fetched_again_when_it_is_refused_and_a_commands_failure_is_told(start_server, tmp_path):
    (key := tmp_path / "key").write_text("the-first-token\n")
    script = f"print(open({str(key)!r}).read())"
    with Model(lambda it: "hello" if it.key == key.read_text().strip() else (401, f"not {it.key}")) as model:
        config = model.config.replace('api_key_env = "MODEL_KEY"', "")
        server = start_server(f"{config}api_key_command = {json.dumps([sys.executable, '-c', script])}\n")
        server.secrets += ["the-first-token", "the-second-token"]
        session = server.session("builtin", endpoint="own")
        assert session.ask("Hi.") == "hello"
        key.write_text("the-second-token\n")
        assert session.ask("Hi.") == "hello"
        assert [request.key for request in model.requests] == ["the-first-token"] * 2 + ["the-second-token"]
        model.reply = lambda it: (401, f"not {it.key}")
        assert "refused the key from its api_key_command" in session.run("Hi.").turn.error.message
        key.unlink()
        assert "endpoints.own.api_key_command exited with code 1" in session.run("Hi.").turn.error.message


def test_a_header_that_refers_to_a_missing_variable_is_refused_at_create(start_server):
    server = start_server('[endpoints.ollama]\nheaders = { X-Team = "${TEAM}" }\n')
    with refused("FAILED_PRECONDITION", "MISSING_API_KEY", saying="${TEAM}"):
        server.session("codex", endpoint="ollama")
