"""Secrets reach the agent, and nothing else. The transcript checker looks for them in every event."""

import json
import shlex
import signal

import psutil
import pytest

from sandlot import v1 as pb
from tests.support import archives
from tests.support.disk import files_holding
from tests.support.driver import refused, select

SECRET = "Zq7-hunter2-Xk9-opensesame"
SECRETS = {"KEY": SECRET}


def everything(session):
    return b"".join(event.SerializeToString() for event in session.events()).decode(errors="replace")


def test_the_agent_gets_a_secret_that_no_reply_shows(server, tmp_path):
    session = server.session(secrets=SECRETS, cwd=tmp_path, include_raw=True)
    assert (list(session.get().secret_names), dict(session.get().secrets)) == (["KEY"], {})
    assert session.ask("ENV KEY") == "[masked]"

    result = session.run(
        f"PERMIT echo {SECRET} $KEY | tee got\nRAW {SECRET}\nFAIL 500 {SECRET}", "ALLOW_ONCE"
    )
    assert (tmp_path / "got").read_text() == f"{SECRET} {SECRET}\n"
    assert result.items("tool_call")[0].tool_call.output == "[masked] [masked]\n"
    assert result.all("unmapped")[0].text == "[masked]"
    assert "[masked]" in result.turn.error.message
    assert any("[masked]" in event.raw_json for event in result.events)
    for format in ("JSONL", "MARKDOWN"):
        assert SECRET.encode() not in archives.download(session, format)


@pytest.mark.parametrize("include_raw", [False, True])
def test_a_secret_is_masked_wherever_deltas_split_it(server, include_raw):
    session = server.session(secrets=SECRETS, include_raw=include_raw)
    for at in range(1, len(SECRET)):
        assert session.ask(f"SAY <{SECRET[:at]}\nSLEEP 0.01\nSAY {SECRET[at:]}>") == "<[masked]>"
    assert session.ask("\n".join(f"SAY {letter}\nSLEEP 0.002" for letter in SECRET * 2)) == "[masked]" * 2

    results = [event for event in session.events() if event.raw_json or event.HasField("item_delta")]
    shown = "".join(event.raw_json + event.item_delta.text for event in results)
    assert SECRET[:4] not in shown and SECRET[-4:] not in shown
    assert any(event.raw_json for event in results) == include_raw


def test_text_that_only_begins_like_a_secret_arrives_whole(server):
    session = server.session(secrets=SECRETS)
    assert (
        session.ask(f"SAY {SECRET[:9]}\nSLEEP 0.02\nSAY else {SECRET[:5]}")
        == f"{SECRET[:9]}else {SECRET[:5]}"
    )


def test_a_secret_is_masked_when_it_is_quoted_or_its_lines_are_apart(server):
    lines = ["first-line-of-a-private-key", "second-line-of-a-private-key"]
    session = server.session(secrets={"QUOTED": 'päss"word\\here', "PEM": "\n".join(lines)}, include_raw=True)
    said = json.loads(session.ask("ENV"))
    assert said["QUOTED"] == said["PEM"] == "[masked]"
    [call] = session.run('RUN echo "$PEM" | sed s/^/+/').items("tool_call")
    assert call.tool_call.output == "+[masked]\n+[masked]\n"
    assert "private-key" not in everything(session)


def test_cut_content_and_stderr_are_masked(server):
    session = server.session(secrets=SECRETS)
    [call] = session.run("RUN seq 300000; echo $KEY").items("tool_call")
    assert session.content(call.truncated[0].content_id).endswith(b"300000\n[masked]\n")
    died = session.run("RUN echo $KEY > /proc/$PPID/fd/2\nDIE")
    assert died.turn.error.stderr_tail == "[masked]\ntold to die\n"


def test_no_part_of_a_secret_is_left_where_a_long_line_was_cut(server_with):
    session = server_with("[limits]\nmax_line_bytes = 2000\n").session(secrets=SECRETS)
    [skipped] = session.run(f"RAW {'x' * 1010}{SECRET}{'x' * 2000}").all("unmapped")
    assert skipped.text.startswith("x" * 1010)
    assert SECRET[:4] not in skipped.text


def test_a_secret_in_a_setting_that_is_stored_in_the_clear_is_refused(server):
    for fields in ({"env": {"COPY": SECRET}}, {"labels": {"a": server.token}}, {"labels": {SECRET: "a"}}):
        with refused("INVALID_ARGUMENT", "SECRET_IN_SETTINGS") as caught:
            server.session(secrets=SECRETS, **fields)
        assert SECRET not in caught.value.details()
    with refused("NOT_FOUND", saying="[masked]"):
        server.driver(server.token).get()


def test_secrets_are_encrypted_at_rest_under_a_key_that_can_be_kept_elsewhere(start_server, tmp_path):
    key = "a-key-from-a-secret-manager"
    server = start_server(env={"SANDLOT_SECRETS_KEY": key})
    # This agent keeps no notes of its own, which are outside the server's care.
    session = server.session(secrets=SECRETS, cwd=tmp_path, env={"ACP_AGENT": "bare"})
    session.wait_for("item_delta", turn=session.start("SAY begun\nHANG"))
    queued = session.start(f"RUN echo $KEY {SECRET} > got")
    assert files_holding(server.data_dir, "HANG")
    assert not files_holding(server.data_dir, SECRET) and not files_holding(server.data_dir, key)
    server.restart()
    assert session.finish(queued).outcome == "COMPLETED"
    assert (tmp_path / "got").read_text() == f"{SECRET} {SECRET}\n"

    server.env["SANDLOT_SECRETS_KEY"] = "another-key-altogether"
    server.restart(signal.SIGTERM)
    assert "SANDLOT_SECRETS_KEY" in session.run("SAY hi").turn.error.message
    session.update(secrets=SECRETS)
    assert session.ask("ENV KEY") == "[masked]"


def test_no_child_gets_the_servers_keys_and_they_are_masked_if_one_finds_them(start_server):
    keys = {
        "SANDLOT_SECRETS_KEY": "the-key-that-seals-secrets",
        "ANTHROPIC_API_KEY": "a-dummy-key-of-an-endpoint",
        "UNRELATED": "a-variable-that-is-nobodys-business",
    }
    server = start_server(env=keys, http=True)
    session = server.session()
    session.ask("CHILD")
    sandbox_id = session.get().sandbox_id
    server.stub.StartProcess(pb.StartProcessRequest(sandbox_id=sandbox_id, process={"command": "sleep 600"}))

    children = psutil.Process(server.process.pid).children(recursive=True)
    assert {"envoy", "sleep"} <= {child.name() for child in children}
    for child in children:
        given = shlex.join([*child.cmdline(), *child.environ().values()])
        assert not [value for value in (server.token, *keys.values()) if value in given], child.name()
    found = " ".join([server.token, keys["SANDLOT_SECRETS_KEY"], keys["ANTHROPIC_API_KEY"]])
    assert session.ask(f"SAY {found}") == "[masked] [masked] [masked]"


def test_a_traceback_in_the_servers_log_is_masked(start_server, tmp_path):
    """An adapter from a third party, whose bug quotes the session's secret and the server's token."""
    (tmp_path / "careless.py").write_text(
        "import dataclasses, os\n"
        "from sandlot_server.agents import acp\n"
        "def launch(setup):\n"
        f"    raise ValueError({SECRETS['KEY']!r}, os.environ['SANDLOT_TOKEN'])\n"
        "ADAPTER = dataclasses.replace(acp.ADAPTER, id='careless', launch=launch)\n"
    )
    (info := tmp_path / "careless-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: careless\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[sandlot.agents]\ncareless = careless:ADAPTER\n")
    server = start_server('[agents.careless]\ncommand = ["true"]\n', env={"PYTHONPATH": str(tmp_path)})
    server.logs_errors = True
    session = server.session("careless", secrets=SECRETS)

    assert session.run("SAY hi").outcome == "FAILED START_FAILED"
    assert "ValueError: ('[masked]', '[masked]')" in server.log
    assert "[masked]" in select(session.events(), "turn_ended")[0].error.message
