"""`use_login`, with the stand-in for Amp and a made-up login in the server's throw-away HOME."""

import json
import sys

from sandlot import v1 as pb
from tests.support.archives import download, unpack
from tests.support.driver import refused
from tests.support.server import SUPPORT

LOGIN = ".local/share/amp/secrets.json"
TOKEN = "made-up-token-of-a-login"
CONFIG = "".join(
    f"""
[agents.{name}]
protocol = "amp"
command = {json.dumps([sys.executable, "-P", str(SUPPORT / "fake_amp.py")])}
use_login = {json.dumps(name == "member")}
"""
    for name in ("member", "stranger")
)


def test_only_the_agent_that_the_operator_names_gets_a_copy_of_the_login(start_server):
    server = start_server(CONFIG)
    server.secrets.append(TOKEN)

    def has_credentials(agent):
        return server.stub.GetAgent(pb.GetAgentRequest(agent_id=agent)).credentials_present

    assert not has_credentials("member")
    login = server.folder / "home" / LOGIN
    login.parent.mkdir(parents=True)
    login.write_text(original := json.dumps({"apiKey@https://amp.test/": TOKEN}))
    assert (has_credentials("member"), has_credentials("stranger")) == (True, False)

    session = server.session("member")
    said = session.ask(f"RUN stat -c %a ~/{LOGIN}; cat ~/{LOGIN}; echo > ~/{LOGIN}")
    assert "600" in said
    assert "[masked]" in said
    assert login.read_text() == original
    assert not any(TOKEN.encode() in data for data in unpack(download(session), inflate=True).values())

    with refused("FAILED_PRECONDITION", "MISSING_API_KEY"):
        server.session("stranger")
    assert "No such file" in server.session("amp").ask(f"RUN cat ~/{LOGIN}")
