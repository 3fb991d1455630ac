"""Profiles with `warm`."""

import re
import signal

import httpx
import psutil
import pytest

from sandlot import v1 as pb
from tests.environments.conftest import config_for
from tests.support.git_servers import GIT_TOKEN, http_host
from tests.support.server import FORKABLE_AGENT, install, until

PROFILE = '[profiles.ready]\nagent = "forkable"\nwarm = 1\n'


def agents(server):
    found = psutil.Process(server.process.pid).children(recursive=True)
    return {each.pid for each in found if is_agent(each)}


def is_agent(process):
    try:
        return any(word.endswith("acp_agent.py") for word in process.cmdline()[:3])
    except psutil.Error:
        return False


def warm_session(server, **fields):
    """Tries until the pool has one."""

    def attempt():
        session = server.session("", profile="ready", **fields)
        if session.get().started_warm:
            return session
        session.call("DeleteSession")
        return None

    return until(attempt)


def test_a_warm_session_is_like_any_other(start_server):
    server = start_server(PROFILE + FORKABLE_AGENT)
    until(lambda: agents(server))
    assert not server.stub.ListSessions(pb.ListSessionsRequest()).sessions
    session = warm_session(server, id="T-1", labels={"a": "b"}, permission_policy={"default_action": "DENY"})
    assert session.events()[0].session_updated.state == pb.Session.IDLE
    assert session.ask("RUN echo one > made\nPERMIT true") == "denied"
    assert [change.path for change in session.call("GetDiff").file_changes] == ["made"]
    assert {event.session_id for event in session.events()} == {"T-1"}
    assert (session.get().labels, session.get().sandbox.owner_session_id) == ({"a": "b"}, "T-1")

    other = warm_session(server)
    assert "made" not in other.ask("RECALL") and other.get().cwd != session.get().cwd
    server.restart()
    assert "echo one" in session.ask("RECALL") and "echo one" in session.fork().ask("RECALL")


@pytest.mark.parametrize("own", [{"secrets": {"KEY": "a-callers-secret"}}, {"env": {"A": "b"}}])
def test_settings_that_the_agent_would_see_start_cold(start_server, own):
    server = start_server(PROFILE + FORKABLE_AGENT)
    warm_session(server).call("DeleteSession")
    waiting = until(lambda: agents(server))
    assert not server.session("", profile="ready", **own).get().started_warm
    assert waiting < until(lambda: len(found := agents(server)) > 1 and found)


def test_hits_and_misses_are_counted(start_server):
    server = start_server(f'[telemetry]\nprometheus = "127.0.0.1:0"\n{PROFILE}{FORKABLE_AGENT}')
    warm_session(server)
    server.session("", profile="ready", env={"A": "b"})
    text = httpx.get(re.search(r"http://\S+/metrics", server.log)[0], trust_env=False).text
    counts = dict(re.findall(r'sandlot_warm_requests_total{.*sandlot_warm_result="(\w+)".*} (\S+)', text))
    assert float(counts["hit"]) == 1 and float(counts["miss"]) >= 1


def test_it_counts_against_the_limit_and_yields(start_server):
    server = start_server(f"[limits]\nmax_live_agents = 1\n{PROFILE}{FORKABLE_AGENT}")
    waiting = until(lambda: agents(server))
    session = server.session()
    assert session.ask("SAY real") == "real"
    assert len(agents(server)) == 1 and agents(server) != waiting
    session.call("DeleteSession")
    until(lambda: agents(server))


def test_a_crash_leaves_no_sandbox_and_a_dead_agent_is_replaced(start_server):
    server = start_server(PROFILE + FORKABLE_AGENT)
    warm_session(server).call("DeleteSession")
    [first] = until(lambda: agents(server))
    psutil.Process(first).kill()
    until(lambda: agents(server) - {first})
    server.config = FORKABLE_AGENT
    server.restart(signal.SIGKILL)
    assert not server.stub.ListSandboxes(pb.ListSandboxesRequest()).sandboxes


def test_a_new_commit_is_never_missed_and_projects_have_their_own(start_server, tmp_path):
    with http_host(tmp_path) as host:
        origin = host.origin("team/shop", {"version": "1"})
        tables = f'{PROFILE}environment = "shop"\n[environments.shop]\ngit_url = "{origin.url}"\n'
        tables += '[projects.search]\ngit = ["team"]\n'
        server = start_server(config_for(host, tables), env={"GIT_TOKEN": GIT_TOKEN})
        first = warm_session(server)
        assert any(event.notice.kind == pb.Notice.SETUP for event in first.events())
        until(lambda: len(agents(server)) == 2)
        origin.commit({"version": "2"})
        second = server.session("", profile="ready")
        second.ask("SAY hi")
        assert second.get().base_commit == warm_session(server).get().base_commit == origin.at("main")

        team = server.as_key("search", "ADMIN")
        team.stub.CreateEnvironment(
            pb.CreateEnvironmentRequest(environment={"id": "shop", "git_url": origin.url})
        )
        assert warm_session(team).ask("SAY ours") == "ours"


def test_a_real_agent_answers_from_the_pool(start_server):
    install("claude")
    server = start_server('[profiles.ready]\nagent = "claude"\nendpoint = "scripted"\nwarm = 1\n')
    session = warm_session(server)
    session.ask("RUN touch made\nSAY first")
    session.call("SuspendSession")
    assert "SAY first" in session.ask("RECALL")
