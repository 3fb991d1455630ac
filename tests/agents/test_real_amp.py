"""The real Amp, as far as it goes with no account. Its service and every proxy are one server on loopback."""

import json
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.archives import download, pack, unpack, upload
from tests.support.server import install


class RefusesEveryKey(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.keys.add(self.headers.get("Authorization"))
        self.send_error(401)

    do_GET = do_CONNECT = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def service():
    with ThreadingHTTPServer(("127.0.0.1", 0), RefusesEveryKey) as service:
        service.keys = set()
        threading.Thread(target=service.serve_forever, daemon=True).start()
        yield service
        service.shutdown()


@pytest.fixture
def server(start_server, service):
    install("amp")
    url = f"http://127.0.0.1:{service.server_port}"
    env = f'{{ AMP_URL = "{url}", HTTPS_PROXY = "{url}", NO_PROXY = "127.0.0.1", BROWSER = "true" }}'
    return start_server(
        f'[agents.real]\nprotocol = "amp"\nenv = {env}\n'
        f'[agents.logged-out]\nprotocol = "amp"\nenv = {env}\nuse_login = true\n'
    )


@pytest.mark.slow
def test_it_takes_our_flags_and_a_refused_key_fails_the_turn(server, service):
    session = server.session("real", effort="high", secrets={"AMP_API_KEY": "made-up-key"})
    result = session.run("Hello.")
    assert result.outcome == "FAILED AUTH", result.turn.error
    assert "Bearer made-up-key" in service.keys


@pytest.mark.slow
def test_it_takes_our_flags_for_continuing_a_thread(server):
    """No thread can be begun with no account, so an archive names one."""
    secrets = {"AMP_API_KEY": "made-up-key"}
    members = unpack(download(server.session("real", secrets=secrets)))
    conversation = {"resume_token": f"T-{uuid.uuid4()}", "begun": True}
    members["manifest.json"] = json.dumps(
        json.loads(members["manifest.json"]) | {"conversation": conversation}
    )
    result = upload(server, pack(members), id="continued", secrets=secrets).run("Hello.")
    assert (result.outcome, result.all("notice")) == ("FAILED AUTH", []), result.turn.error


@pytest.mark.slow
def test_with_no_key_its_login_dialogue_fails_the_turn(server):
    result = server.session("logged-out").run("Hello.")
    assert result.outcome == "FAILED AUTH", result.turn.error
    assert "AMP_API_KEY" in result.turn.error.message
