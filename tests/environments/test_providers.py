"""Cached builds on bubblewrap and Docker, and set-up in place on another machine."""

import os
import time
from contextlib import ExitStack

import pytest

from sandlot import v1 as pb
from tests.environments.conftest import folder_of, shell
from tests.support import container_engine
from tests.support.driver import refused
from tests.support.hosted import places
from tests.support.server import until

STAMP = "cat /proc/sys/kernel/random/uuid > stamp"


@pytest.fixture
def cached(start_site):
    container_engine.require({"bwrap": "bubblewrap"})
    return start_site('[sandboxes]\ndefault = "bubblewrap"\n')


def execute(site, session, line):
    session.wait_for("session_updated", lambda it: it.base_commit or it.error.message)
    done = site.server.stub.Exec(pb.ExecRequest(sandbox_id=session.get().sandbox_id, command=line))
    assert done.exit_code == 0, (done, session.get().error)
    return done.stdout.strip()


@pytest.mark.system
@pytest.mark.parametrize("provider", ["bubblewrap", "docker"])
def test_one_build_serves_many_sessions_and_a_new_commit_costs_a_refresh(start_site, provider):
    with ExitStack() as stack:
        env = (
            stack.enter_context(container_engine.run_engine(provider)).environ if provider == "docker" else {}
        )
        site, image = start_site(env=env), container_engine.IMAGE if env else ""
        origin = site.origin({"lock": "1\n", "old": "", "kept": "kept\n"})
        setup = f"{STAMP}; pwd -P > place; echo made >> kept; echo made >> lock; touch .git/hooks/mine"
        sandbox = {"provider": provider, "image": image}
        environment = site.environment(origin, setup=setup, refresh="cp lock refreshed", sandbox=sandbox)
        sessions = [site.session(environment, "claude") for _ in range(4)]
        [stamp] = {execute(site, session, "cat stamp; test ! -e refreshed") for session in sessions}
        assert (
            execute(site, sessions[0], "cat place; pwd -P; echo mine > stamp").split() == ["/workspace"] * 2
        )
        assert sessions[0].get().cwd == "/workspace"

        newest = origin.commit({"lock": "2\n", "old": None, "new/file": ""})
        later = site.session(environment, "claude")
        line = "cat stamp refreshed kept; git rev-parse HEAD; git status -s; "
        line += "ls new .git/hooks/mine; test ! -e old"
        assert execute(site, later, line).split() == [
            stamp,
            "2",
            "kept",
            "made",
            newest,
            "M",
            "kept",
            ".git/hooks/mine",
            "new:",
            "file",
        ]
        later.ask("RUN echo fixed > /workspace/fix && git add -A && git commit -qm Fix")
        assert origin.changed(later.call("PushSession", branch="sandlot/x").commit, newest) == ["fix"]
        site.server.check_and_clear()


@pytest.mark.system
def test_a_failed_build_leaves_the_good_one_and_old_ones_go(cached):
    origin, builds = cached.origin(), cached.server.data_dir / "builds"
    environment = cached.environment(origin, setup=f"test ! -e broken; {STAMP}")
    first = shell(session := cached.session(environment), "cat stamp")
    origin.commit({"broken": ""})
    with refused("FAILED_PRECONDITION", "BUILD_FAILED"):
        list(cached.build(environment))
    assert shell(cached.session(environment), "cat stamp") == first
    origin.commit({"broken": None})
    list(cached.build(environment))
    assert shell(cached.session(environment), "cat stamp") != first == shell(session, "cat stamp")
    [build] = builds.glob("*/*")
    os.utime(build.parent, (time.time() - 8 * 86_400,) * 2)
    cached.server.restart()
    until(lambda: not any(builds.iterdir()))
    assert shell(session, "cat stamp") == first


@pytest.mark.system
def test_set_up_has_its_own_network_and_the_agent_has_not(cached):
    reach = f"curl -s -o /dev/null --noproxy '' -w '%{{http_code}}' {cached.host.url} || true"
    for rule, expected in (
        ({}, "401"),
        ({"setup_allowed_hosts": [cached.host.url.removeprefix("http://")]}, "401"),
        ({"setup_allowed_hosts": ["example.com"]}, "403"),
        ({"setup_network": "MODEL_ONLY"}, "000"),
    ):
        _, session = cached.start(setup=f"({reach}) > reached", **rule)
        assert shell(session, f"cat reached; {reach}") == f"{expected}000"


@pytest.mark.system
def test_rules_files_instructions_and_forks_work_at_the_mounted_path(cached):
    files = {"AGENTS.md": "Be brief.\n", "private/key": "x"}
    environment = cached.environment(cached.origin(files), setup="ln -s /workspace/private alias")
    policy = {"default_action": "ALLOW", "rules": [{"path": "private/**", "action": "DENY"}]}
    session = cached.server.session("forkable", environment=environment, permission_policy=policy)
    assert "Be brief." in session.ask("ECHO")
    assert session.ask("PERMIT cat alias/key") == "denied" and session.ask("PERMIT cat README") == "allowed"
    read = pb.ReadFileRequest(sandbox_id=session.get().sandbox_id, path="/workspace/alias/key")
    assert [piece.data for piece in cached.server.stub.ReadFile(read)] == [b"x"]
    fork = session.fork(copy_workspace=True)
    assert shell(fork, "pwd -P") == "/workspace" and folder_of(fork) != folder_of(session)
    assert folder_of(session.fork()) == folder_of(session)


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_rented_sandbox_gets_a_clone_and_pushes_from_the_server(start_site, stand_ins):
    with places.pointed_at(stand_ins("e2b")) as cloud:
        site = start_site(
            f'[sandboxes]\ndefault = "e2b"\nremote_folder = "{cloud.config["remote_folder"]}"\n',
            cloud.environ,
        )
        origin = site.origin()
        environment = site.environment(
            origin, setup="echo ${#KEY} > made", setup_secrets={"KEY": "0123456789"}
        )
        session = site.session(environment, "builtin")
        session.ask("RUN cp made one && git add -A && git commit -qm One && touch two")
        assert session.call("PushSession", branch="sandlot/x").commits == 2
        assert origin.changed("sandlot/x") == ["one", "two"] and origin.git("show", "sandlot/x:one") == "10"
        site.server.check_and_clear()
