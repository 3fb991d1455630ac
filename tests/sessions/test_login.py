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


def test_a_renewed_token_is_kept_for_every_session_until_the_user_logs_in_again(start_server, tmp_path):
    server = start_server(CONFIG)
    renewed = TOKEN[::-1]
    server.secrets += [TOKEN, renewed]
    login = server.folder / "home" / LOGIN
    login.parent.mkdir(parents=True)
    login.write_text(original := json.dumps({"apiKey": TOKEN, "url": "home"}))

    def held_by(session):
        session.ask(f"RUN cat ~/{LOGIN} > held")
        return json.loads((tmp_path / "held").read_text())

    session, other = (server.session("member", cwd=tmp_path) for _ in range(2))
    assert held_by(other)["apiKey"] == TOKEN
    (tmp_path / "renewed").write_text(json.dumps({"apiKey": renewed, "url": "elsewhere", "key": "!command"}))
    assert "[masked]" in session.ask(f"RUN cp renewed ~/{LOGIN}; cat renewed")
    assert held_by(other) == {"apiKey": renewed, "url": "home"}, "nothing but tokens is taken"
    server.restart()
    assert held_by(session) == held_by(server.session("member", cwd=tmp_path)) == held_by(other)
    assert login.read_text() == original

    login.write_text(json.dumps(fresh := {"apiKey": "token-of-a-later-login"}))
    assert held_by(session) == fresh
    assert "[masked]" in session.ask("RUN cat renewed")
    login.unlink()
    assert "No such file" in session.ask(f"RUN cat ~/{LOGIN}")
