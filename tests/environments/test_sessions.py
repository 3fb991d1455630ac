"""Starting from an environment, with the default provider, which sets up in place."""

import signal

import pytest

from sandlot import v1 as pb
from tests.environments.conftest import folder_of, shell
from tests.support.driver import refused, select
from tests.support.git_servers import GIT_TOKEN
from tests.support.repositories import git
from tests.support.server import until

SECRET = "secret-of-the-set-up"
WAITS = "echo waiting; while [ ! -e go ]; do sleep 0.02; done"


def is_waiting(notice):
    return notice.message == "> waiting"


def test_a_session_starts_from_the_newest_commit_after_set_up(site):
    origin = site.origin({".gitignore": "out/\n"})
    setup = '\ufeffmkdir out\r\necho "$GREETING ${#KEY}" > out/made\r\necho $KEY\r\necho $KEY > ~/.npmrc'
    environment = site.environment(origin, setup=setup, setup_secrets={"KEY": SECRET}, env={"GREETING": "hi"})
    newest = origin.commit({"new.txt": "new\n"})
    session = site.session(environment)
    seen = shell(
        session, "cat out/made new.txt; git log --format=%H -1; git branch --show-current; echo $GREETING"
    )
    assert seen.split("\n") == [f"hi {len(SECRET)}", "new", newest, "main", "hi"]
    assert (session.get().base_commit, session.get().git_url) == (newest, origin.url)
    assert "> [masked]" in [it.message for it in select(session.events(), "notice") if it.kind == it.SETUP]
    assert "KEY" not in shell(session, "env | cut -d= -f1; git status --short").split()
    kept = [file for file in site.server.data_dir.rglob("*") if file.is_file()]
    assert [
        f for f in kept if SECRET.encode() in f.read_bytes() or GIT_TOKEN.encode() in f.read_bytes()
    ] == []


def test_a_ref_is_a_branch_a_tag_a_commit_or_a_full_name(site):
    origin = site.origin()
    side = origin.commit({"side": "1"}, "side")
    origin.git("tag", "-a", "-m", "one", "v1", origin.first)
    origin.git("update-ref", "refs/pull/1/head", hidden := origin.commit({"pull": "1"}, "gone"))
    origin.git("branch", "-D", "gone")
    environment = site.environment(origin)
    for ref, commit in {"side": side, "v1": origin.first, side: side, "refs/pull/1/head": hidden}.items():
        assert (
            site.session(environment, ref=ref)
            .wait_for("session_updated", lambda it: it.base_commit)
            .base_commit
            == commit
        )
    assert "no branch or tag 'nope'" in site.session(environment, ref="nope").run("SAY hi").turn.error.message
    with refused("INVALID_ARGUMENT", "BAD_REF"):
        site.session(environment, ref="--upload-pack=touch x")


def test_a_failed_set_up_fails_the_turn_and_the_next_starts_afresh(site):
    origin, session = site.start(
        setup="test ! -e half; touch half; echo no compiler; test -e fixed || exit 7"
    )
    result = session.run("SAY hi")
    assert result.outcome == "FAILED START_FAILED"
    assert "code 7" in result.turn.error.message and result.turn.error.message.endswith("no compiler")
    origin.commit({"fixed": ""})
    assert session.ask("SAY hi") == "hi" and not session.call("GetDiff").file_changes


def test_creation_returns_at_once_and_a_turn_that_waits_can_be_cancelled(site):
    _, session = site.start(setup=WAITS)
    turn = session.start("SAY hi")
    session.wait_for("notice", is_waiting)
    assert not session.get().base_commit
    with refused("FAILED_PRECONDITION", "WORKSPACE_NOT_READY"):
        session.call("SteerTurn", turn_id=turn.id, prompt="more")
    session.call("CancelTurn", turn_id=turn.id)
    assert session.finish(turn).outcome == "CANCELLED"
    assert len(site.server.stub.ListSandboxes(pb.ListSandboxesRequest()).sandboxes) == 1
    (folder_of(session) / "go").touch()
    assert session.ask("SAY hi") == "hi" and not session.call("GetDiff").file_changes


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_restart_during_set_up_begins_it_again(start_site, number):
    site = start_site()
    origin, session = site.start(setup=f"test ! -e half; touch half; {WAITS}")
    turn = session.start("SAY hi")
    session.wait_for("notice", is_waiting)
    origin.commit({"go": ""})
    site.server.restart(number)
    assert session.finish(turn).text == "hi"


def test_a_build_streams_and_reports_how_it_ended(site):
    origin = site.origin()
    environment = site.environment(origin, setup="echo one; echo two >&2; test -e fixed || exit 3")
    responses = []
    with refused("FAILED_PRECONDITION", "BUILD_FAILED", "exited with code 3. Its output ended:\none\ntwo"):
        responses.extend(site.server.http_stub.BuildEnvironment(pb.BuildEnvironmentRequest(id=environment)))
    assert "".join(each.output for each in responses) == "one\ntwo\n"
    failed = site.latest_build(environment)
    assert (failed.state, failed.exit_code, failed.output) == (failed.FAILED, 3, "one\ntwo\n")
    fixed = origin.commit({"fixed": ""})
    done = list(site.build(environment))[-1].build
    assert (done.state, done.commit) == (done.SUCCEEDED, fixed)


@pytest.mark.parametrize("how", ["leaving", "call", "time"])
def test_a_build_can_be_stopped(site, how):
    environment = site.environment(
        site.origin(), setup=WAITS, setup_timeout={"seconds": 1 if how == "time" else 600}
    )
    stream = site.build(environment)
    next(each for each in stream if each.output)
    if how == "leaving":
        stream.cancel()
    else:
        if how == "call":
            site.server.stub.CancelBuild(pb.CancelBuildRequest(id=environment))
        with refused("FAILED_PRECONDITION", saying="cancelled" if how == "call" else "took over 1 s"):
            list(stream)
    until(
        lambda: (
            site.latest_build(environment).state == (pb.Build.FAILED if how == "time" else pb.Build.CANCELLED)
        )
    )


def with_submodule(site, url):
    library, origin = site.origin({"lib.txt": "lib\n"}), site.origin()
    git(origin.clone, "submodule", "add", "-q", library.bare, "lib")
    origin.commit({".gitmodules": f'[submodule "lib"]\npath = lib\nurl = {url.format(library.bare.name)}\n'})
    return origin


def test_submodules_are_checked_out_and_not_pushed_into(site):
    session = site.session(site.environment(with_submodule(site, "../{}"), setup="touch lib/built.o"))
    assert (
        shell(session, "cat lib/lib.txt; git status --short; git submodule status | cut -c1,43-45")
        == "lib\n lib"
    )
    shell(session, "echo more >> lib/lib.txt")
    with refused("FAILED_PRECONDITION", "SUBMODULE_CHANGED", "lib/lib.txt"):
        session.call("PushSession", branch="sandlot/x")


def test_only_covered_addresses_are_fetched(site):
    other = site.origin(owner="team-other")
    with refused("PERMISSION_DENIED", "REPOSITORY_NOT_ALLOWED"):
        site.environment(other)
    with refused("PERMISSION_DENIED", "REPOSITORY_NOT_ALLOWED"):
        site.environment(type(other)(site.host.root, "team/local", {}, other.bare.as_uri()))
    moved, renamed, target = site.origin(), site.origin(), site.origin({"where": "new\n"})
    site.host.moved |= {
        moved.url.removeprefix(site.host.url): other.url,
        renamed.url.removeprefix(site.host.url): target.url,
    }
    for origin in (with_submodule(site, other.url), moved):
        error = site.session(site.environment(origin)).run("SAY hi").turn.error
        assert f"No [git.NAME] table covers {other.url}" in error.message
    assert not [path for path in site.host.paths if "team-other" in path]
    assert shell(site.session(site.environment(renamed)), "cat where") == "new"


def test_lfs_is_refused_by_name(site):
    _, session = site.start({"art/.gitattributes": "*.psd filter=lfs diff=lfs -text\n"})
    assert "Git LFS (art/.gitattributes)" in session.run("SAY hi").turn.error.message


def test_a_wrong_token_names_the_remedy(start_site):
    _, session = start_site(env={"GIT_TOKEN": "a-token-that-has-expired"}).start()
    assert "token_env" in session.run("SAY hi").turn.error.message


def test_environments_are_stored_changed_and_deleted(site):
    origin, stub = site.origin(), site.server.http_stub
    fields = {"id": "stored", "setup": "echo 1 > made", "setup_secrets": {"KEY": SECRET}}
    assert site.environment(origin, **fields) == site.environment(origin, **fields) == "stored"
    with refused("ALREADY_EXISTS"):
        site.environment(origin, id="stored")
    got = stub.UpdateEnvironment(
        pb.UpdateEnvironmentRequest(id="stored", environment={"setup": "echo ${#KEY} > made"})
    )
    assert got.setup_secret_names == ["KEY"] and not got.setup_secrets
    assert got in stub.ListEnvironments(pb.ListEnvironmentsRequest()).environments
    session = site.session("stored")
    assert shell(session, "cat made; touch mine") == str(len(SECRET))
    stub.DeleteEnvironment(pb.DeleteEnvironmentRequest(id="stored"))
    assert origin.changed(session.call("PushSession", branch="sandlot/x").commit) == ["mine"]
    with refused("INVALID_ARGUMENT", "UNKNOWN_ENVIRONMENT"):
        site.session("stored")


def test_settings_that_cannot_hold_are_refused_at_once(site, tmp_path):
    origin = site.origin()
    with refused("INVALID_ARGUMENT", "NOT_ENFORCEABLE", "setup_network"):
        site.session(site.environment(origin, setup_allowed_hosts=["example.com"]))
    with refused("INVALID_ARGUMENT", saying="Leave `cwd`"):
        site.session(site.environment(origin), cwd=tmp_path)
    with refused("INVALID_ARGUMENT", "SECRET_IN_SETTINGS"):
        site.environment(origin, setup=f"login {SECRET}", setup_secrets={"KEY": SECRET})


def test_the_config_file_has_environments_and_profiles_name_them(start_site, host):
    origin = host.origin("team/configured")
    config = f"""
        [environments.app]
        git_url = "{origin.url}"
        setup = "echo ${{#KEY}} > made"
        setup_secrets = {{ KEY = "${{NPM_TOKEN}}" }}
        [profiles.fixer]
        environment = "app"
    """
    site = start_site(config, {"NPM_TOKEN": SECRET})
    assert shell(site.session("", profile="fixer"), "cat made") == str(len(SECRET))
    with refused("FAILED_PRECONDITION", "FROM_CONFIG"):
        site.server.stub.DeleteEnvironment(pb.DeleteEnvironmentRequest(id="app"))
