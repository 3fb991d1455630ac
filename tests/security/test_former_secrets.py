"""A value stays masked after it stops being a secret, since the agent and its files may still have it."""

import signal

from tests.sessions.copying.conftest import CONFIG
from tests.support.archives import download, unpack
from tests.support.driver import refused

OLD, NEW = "Old-hunter2-opensesame7", "New-swordfish-letmein9"


def leaks(session, value):
    files = unpack(download(session), inflate=True) | {f: download(session, f) for f in ("JSONL", "MARKDOWN")}
    return [name for name, data in files.items() if value.encode() in data]


def test_it_stays_masked_through_a_replacement_a_restart_a_fork_and_a_change_of_key(start_server):
    server = start_server(CONFIG, env={"SANDLOT_SECRETS_KEY": "the-first-secrets-key"})
    session = server.session("keeper", secrets={"KEY": OLD})
    first = session.run(f"SAY {OLD}\nRUN echo $KEY > kept", "ALLOW_ONCE").turn
    session.update(secrets={"KEY": NEW})
    session.ask(f"SAY {NEW}")
    session.update(secrets={})
    server.restart()
    for each in (session, session.fork(), session.fork(turn_id=first.id, copy_workspace=True)):
        each.ask("RECALL")
        assert each.run("RUN cat kept", "ALLOW_ONCE").items("tool_call")[0].tool_call.output == "[masked]\n"
        assert leaks(each, OLD) == leaks(each, NEW) == []
    with refused("INVALID_ARGUMENT", "SECRET_IN_SETTINGS", saying="former"):
        session.update(env={"KEY": OLD})

    session.ask("RUN rm kept")
    server.env["SANDLOT_SECRETS_KEY"] = "the-second-secrets-key"
    server.restart(signal.SIGTERM)
    assert "SAY ***" in session.ask("RECALL")
    assert leaks(session, NEW) == []


def test_a_key_of_the_servers_that_an_agent_has_seen_stays_masked_once_it_is_changed(start_server):
    server = start_server(CONFIG, env={"ANTHROPIC_API_KEY": OLD})
    session = server.session("keeper")
    session.ask(f"SAY {OLD}")
    server.env["ANTHROPIC_API_KEY"] = NEW
    server.restart(signal.SIGTERM)
    assert session.ask("RECALL") == "SAY [masked]"
    assert leaks(session, OLD) == []
