"""The walls around a project, and the limits that it cannot lift."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import pytest

from sandlot import v1 as pb
from tests.projects.conftest import change, delegating, new_team
from tests.support.archives import download, upload
from tests.support.driver import ALLOW_ALL, refused
from tests.support.repositories import commit_all
from tests.support.sandboxes import NEEDS_LANDLOCK
from tests.support.server import until

pytestmark = NEEDS_LANDLOCK  # a project has no `host`


def test_two_projects_each_have_a_session_of_one_id(pair):
    teams = [new_team(pair[0]), new_team(pair[0]), pair[0]]
    for number, team in enumerate(teams):
        team.session("forkable", id="T-1", permission_policy=ALLOW_ALL).ask(f"RUN echo {number} > mine")
    for number, team in enumerate(teams):
        elsewhere = pair[1].seen_with(team.token)
        fork = elsewhere.driver("T-1").fork(id="T-2", copy_workspace=True)
        assert fork.run("RUN cat mine").items("tool_call")[0].tool_call.output == f"{number}\n"
        copy = upload(elsewhere, download(fork), id="T-3")
        assert (copy.get().id, fork.get().forked_from) == ("T-3", "T-1")
        page = elsewhere.stub.ListSessions(pb.ListSessionsRequest()).sessions
        assert [each.id for each in page] == ["T-3", "T-2", "T-1"]
    teams[0].driver("T-1").call("DeleteSession")
    assert teams[1].driver("T-1").ask("SAY still here") == "still here"


def test_no_folder_or_sandbox_leads_into_another_project(server, tmp_path):
    ours, theirs = new_team(server), new_team(server)
    session = theirs.session().get()
    theirs.stub.CreateSandbox(pb.CreateSandboxRequest(sandbox={"id": "shared"}))
    for stranger in (ours, server):
        with refused("PERMISSION_DENIED", "CWD_NOT_ALLOWED"):
            stranger.session(cwd=session.cwd)
        with refused("PERMISSION_DENIED", "CWD_NOT_ALLOWED"):
            stranger.stub.CreateSandbox(pb.CreateSandboxRequest(sandbox={"workspace": session.cwd}))
        for name in ("shared", f"{theirs.key.project}~shared"):
            with refused("NOT_FOUND"):
                stranger.session(sandbox_id=name)
        with refused("INVALID_ARGUMENT", "BAD_ID"):
            stranger.session(id=f"{theirs.key.project}~planted")
    assert theirs.session(sandbox_id="shared").get().sandbox_id == "shared"
    with refused("NOT_FOUND", "PROJECT_NOT_FOUND"):
        server.seen_with(ours.token, theirs.key.project).stub.ListSessions(pb.ListSessionsRequest())

    (root := tmp_path / "root").mkdir()
    (root / "out").symlink_to(tmp_path)
    with refused("PERMISSION_DENIED", "CWD_NOT_ALLOWED"):
        ours.session(cwd=root)
    change(server, ours, workspace_roots=[str(root)])
    assert ours.session(cwd=root).get().cwd == str(root)
    with refused("PERMISSION_DENIED", "CWD_NOT_ALLOWED"):
        ours.session(cwd=root / "out")
    commit_all(tmp_path)
    with refused("PERMISSION_DENIED", "CWD_NOT_ALLOWED", "repository"):
        ours.session(cwd=root)


def test_a_new_project_has_no_host_and_no_git(server):
    team = new_team(server)
    with refused("PERMISSION_DENIED", "PROVIDER_NOT_ALLOWED"):
        team.session(sandbox={"provider": "host"})
    with refused("PERMISSION_DENIED", "PROVIDER_NOT_ALLOWED"):
        team.stub.CreateSandbox(pb.CreateSandboxRequest(sandbox={"provider": "host"}))
    (trusted := server.session("forkable", sandbox={"provider": "host"})).ask("SAY hi")
    with refused("PERMISSION_DENIED", "PROVIDER_NOT_ALLOWED"):
        upload(team, download(trusted), trust_settings=True)
    with refused("PERMISSION_DENIED", "REPOSITORY_NOT_ALLOWED"):
        request = pb.CreateEnvironmentRequest(environment={"git_url": "https://git.example/a"})
        server.as_key(team.key.project, "ADMIN").stub.CreateEnvironment(request)
    change(server, team, providers=["host"])
    session = team.session()
    assert session.get().sandbox.provider == "host"
    change(server, team, providers=[], networks=["MODEL_ONLY"])
    assert "may not use the sandbox provider 'host'" in session.run("SAY hi").turn.error.message
    with refused("PERMISSION_DENIED", "PROVIDER_NOT_ALLOWED"):
        team.stub.Exec(pb.ExecRequest(sandbox_id=session.get().sandbox_id, command="true"))
    with refused("PERMISSION_DENIED", "NETWORK_NOT_ALLOWED"):
        team.session()


def test_updates_fallbacks_routes_and_children_obey_the_lists(server):
    team = new_team(server, endpoints=["scripted"], profiles=["router", "premium", "helper"])
    for fields in (
        {"endpoint": "premium"},
        {"retry_policy": {"fallbacks": [{"endpoint": "premium"}]}},
        {"delegation": {"profiles": ["premium"]}},
    ):
        with refused("PERMISSION_DENIED", "ENDPOINT_NOT_ALLOWED"):
            team.session("builtin", **fields)
    for fields in ({"profile": "secret"}, {"delegation": {"profiles": ["secret"]}}):
        with refused("PERMISSION_DENIED", "PROFILE_NOT_ALLOWED"):
            team.session(**fields)
    assert "secret" not in [each.id for each in team.stub.ListProfiles(pb.ListProfilesRequest()).profiles]
    routed = team.session("builtin", profile="router")
    assert (
        "passed over" in routed.run("SAY hi").all("notice")[0].message and routed.get().endpoint == "scripted"
    )
    with refused("PERMISSION_DENIED", "ENDPOINT_NOT_ALLOWED"):
        routed.update(endpoint="premium")


def test_the_projects_policy_binds_sessions_and_children_also_once_they_run(pair):
    team = new_team(pair[0], permission_policy={"rules": [{"command": "rm *", "action": "DENY"}]})
    session = pair[1].seen_with(team.token).session(permission_policy=ALLOW_ALL)
    assert session.ask("PERMIT true", None) == "allowed"
    [request] = session.run("PERMIT rm x").all("permission_resolved")
    assert (request.decision, request.decided_by) == (request.DENY, "project_policy.rules[0]")
    parent = team.session("claude", permission_policy=ALLOW_ALL, delegation={"profiles": ["helper"]})
    assert "denied" in [
        it.tool_call.output for it in parent.run(delegating("PERMIT rm x")).items("tool_call")
    ]
    session.update(permission_policy={})
    session.wait_for("permission_requested", turn=(turn := session.start("PERMIT touch x")))
    change(pair[0], team, permission_policy={"default_action": "DENY"})
    assert session.finish(turn).text == "denied"


@pytest.mark.parametrize("agent", ["fake", "builtin"])
def test_the_monthly_budget_holds_across_sessions_and_replicas(pair, agent):
    team, other = new_team(pair[0], monthly_budget={"max_tokens": 30}), new_team(pair[0])
    prompt = "USAGE 10 10" if agent == "fake" else "SAY hi"
    first, second = team.session(agent), pair[1].seen_with(team.token).session(agent)
    used = first.run(prompt).turn.usage
    first.call("DeleteSession")
    change(pair[1], team, monthly_budget={"max_tokens": used.input_tokens + used.output_tokens})
    turn = second.run(prompt).turn
    assert "The project's budget is spent" in turn.error.message and not turn.usage.input_tokens
    assert other.session(agent).run(prompt).outcome == "COMPLETED"
    change(pair[1], team, monthly_budget={"max_tokens": 10**9})
    assert second.run(prompt).outcome == "COMPLETED"


def test_live_agents_are_bounded_across_replicas_and_starve_nobody(pair):
    team, other = new_team(pair[0], max_live_agents=1), new_team(pair[0])
    elsewhere = pair[1].seen_with(team.token)
    (first := team.session()).wait_for_state("IDLE")
    with refused("RESOURCE_EXHAUSTED", "TOO_MANY_AGENTS", "project"):
        elsewhere.session()
    assert other.session().ask("SAY hi") == "hi"
    first.call("SuspendSession")

    def create():
        with suppress(grpc.RpcError):
            return elsewhere.session()

    assert until(create).ask("SAY hi") == "hi"
    with refused("RESOURCE_EXHAUSTED", "TOO_MANY_AGENTS"):
        first.start("SAY hi")


def test_creations_that_race_never_run_more_agents_than_the_limit(pair):
    team = new_team(pair[0], max_live_agents=2)
    views = [server.seen_with(team.token) for server in pair] * 3
    request = pb.CreateSessionRequest(session={"agent": "fake"})

    def create(view):
        with suppress(grpc.RpcError):
            return view.stub.CreateSession(request)

    def states():
        return [each.state for each in team.stub.ListSessions(pb.ListSessionsRequest()).sessions]

    with ThreadPoolExecutor(len(views)) as threads:
        assert len([each for each in threads.map(create, views) if each]) >= 2
    until(
        lambda: (
            (idle := states().count(pb.Session.IDLE)) > 2 or (idle and pb.Session.STARTING not in states())
        )
    )
    assert states().count(pb.Session.IDLE) <= 2
