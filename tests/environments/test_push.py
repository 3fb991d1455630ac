import pytest

from sandlot import v1 as pb
from tests.environments.conftest import shell
from tests.support.driver import refused, select
from tests.support.repositories import git, numbered

BRANCH = "sandlot/fix"
SECRET = "secret-of-the-session"


def push(session, **fields):
    return session.call("PushSession", **{"branch": BRANCH, **fields})


def test_the_branch_has_the_agents_commits_and_one_more_and_equals_the_diff(site):
    origin, session = site.start(
        {"old": numbered(9), "gone": "x"}, setup="mkdir venv; touch venv/lib 'a [file]'"
    )
    own = shell(session, "echo 1 > one; git add -A; git commit -qm One; git rev-parse HEAD")
    shell(
        session, r"git mv old new; rm gone; ln -s one link; printf '\0' > bin; chmod +x bin; touch venv/cache"
    )
    diff = session.call("GetDiff")
    pushed = push(session, message="Rest", author="A. Person <a@example.com>", expected_digest=diff.digest)
    assert (pushed.commit, pushed.commits, pushed.digest) == (origin.at(BRANCH), 2, diff.digest)
    assert origin.at(f"{BRANCH}^") == own and origin.at("main") == origin.first
    assert origin.git("log", "-1", "--format=%an <%ae> %s", BRANCH) == "A. Person <a@example.com> Rest"
    git(origin.clone, "apply", "--index", stdin=b"".join(piece.data for piece in session.call("GetPatch")))
    assert git(origin.clone, "write-tree").decode().strip() == origin.at(f"{BRANCH}^{{tree}}")
    assert origin.changed(BRANCH) == ["bin", "gone", "link", "new", "one"]
    assert push(session, message="Rest", author="A. Person <a@example.com>") == pushed
    assert select(session.events(), "session_pushed") == [pushed]


def test_what_set_up_made_is_in_no_commit_even_if_the_agent_commits_it(site):
    setup = "mkdir venv; echo made > venv/lib; echo made >> lock; sed -i 's/line 1$/made/' code"
    origin, session = site.start({"lock": "lock\n", "code": numbered(20)}, setup=setup)
    shell(session, "git add -f venv; git commit -qm Junk; git rm -rq --cached venv; git commit -qm Undo")
    shell(session, "sed -i 's/line 20/fixed/' code; git commit -qam Fix")
    push(session)
    assert origin.subjects(BRANCH) == ["Fix"] and origin.changed(BRANCH) == ["code"]
    assert origin.git("show", f"{BRANCH}:code") == numbered(20, l20="fixed").strip()
    shell(session, "sed -i 's/made/both/' code")
    with refused("FAILED_PRECONDITION", "PUSH_CONFLICT", "code"):
        push(session)


def test_line_endings_follow_the_repositorys_attributes(site):
    origin, session = site.start({".gitattributes": "*.bat text eol=crlf\n", "run.bat": "one\n"})
    assert shell(session, r"printf 'two\r\n' >> run.bat; wc -c < run.bat") == "10"
    push(session)
    assert git(origin.bare, "show", f"{BRANCH}:run.bat") == b"one\ntwo\n"


def test_what_was_rewound_is_not_pushed(site):
    origin, session = site.start()
    shell(session, "touch kept")
    turn = session.run("RUN touch unwanted; git add unwanted; git commit -qm Unwanted").turn
    session.call("RewindSession", turn_id=turn.id)
    push(session)
    assert origin.subjects(BRANCH) == ["RUN touch kept"] and origin.changed(BRANCH) == ["kept"]


def test_it_updates_its_own_branch_and_leaves_anyone_elses(site):
    origin, session = site.start()
    with refused("FAILED_PRECONDITION", "NOTHING_TO_PUSH"):
        push(session)
    shell(session, "touch one")
    reviewed = session.call("GetDiff").digest
    push(session)
    shell(session, "touch two")
    with refused("FAILED_PRECONDITION", "DIFF_CHANGED"):
        push(session, expected_digest=reviewed)
    assert origin.changed(push(session).commit) == ["one", "two"]
    fork = session.fork(copy_workspace=True)
    shell(fork, "touch forked")
    with refused("FAILED_PRECONDITION", "BRANCH_DIVERGED"):
        push(fork)
    assert origin.changed(push(fork, branch="sandlot/fork").commit) == ["forked", "one", "two"]
    theirs = origin.commit({"review": "1"}, BRANCH)
    shell(session, "touch three")
    with refused("FAILED_PRECONDITION", "BRANCH_DIVERGED"):
        push(session)
    assert origin.at(BRANCH) == theirs
    follower = site.session(session.get().environment, ref=BRANCH)
    shell(follower, "touch four")
    assert origin.at(f"{push(follower).commit}^") == theirs


def test_it_goes_only_where_it_may_and_passes_a_refusal_on(site):
    origin, session = site.start()
    shell(session, "touch one")
    for branch in ("main", "refs/heads/main", "sandlot"):
        with refused("PERMISSION_DENIED", "BRANCH_NOT_ALLOWED", "sandlot/*"):
            push(session, branch=branch)
    for branch in ("--delete", "sandlot/x:main", "sandlot/../main", ""):
        with refused("INVALID_ARGUMENT", "BAD_REF"):
            push(session, branch=branch)
    with refused("INVALID_ARGUMENT", "BAD_AUTHOR"):
        push(session, author="nobody")
    token = site.server.stub.CreateToken(pb.CreateTokenRequest(token={"session_id": session.id})).secret
    with refused("PERMISSION_DENIED"):
        site.server.connect(token).PushSession(pb.PushSessionRequest(session_id=session.id, branch=BRANCH))
    (hook := origin.bare / "hooks/pre-receive").write_text("#!/bin/sh\necho Sign your commits; exit 1\n")
    hook.chmod(0o755)
    with refused("FAILED_PRECONDITION", "PUSH_REJECTED", "Sign your commits"):
        push(session)
    hook.write_text("#!/bin/sh\necho Open a pull request\n")
    assert push(session).remote_message == "Open a pull request"


@pytest.mark.parametrize(
    ("line", "place"),
    [
        ("mkdir conf; echo $KEY > conf/.env", "conf/.env"),
        ("cp .npmrc copied", "copied"),
        ("echo $KEY > a; git add a; git commit -qm A; echo clean > a; git commit -qam B", ": a holds"),
        ('touch a; git add a; git commit -qm "with $KEY"', "a commit's message"),
        ("touch $KEY", "a file's name"),
    ],
)
def test_a_secret_is_never_pushed(site, line, place):
    origin = site.origin()
    environment = site.environment(origin, setup="echo $NPM > .npmrc", setup_secrets={"NPM": "secret-of-npm"})
    shell(session := site.session(environment, secrets={"KEY": SECRET}), line)
    with refused("FAILED_PRECONDITION", "SECRET_IN_PUSH", place):
        push(session)
    assert not origin.at(BRANCH)


def test_the_workspaces_own_config_has_no_say(site):
    (origin, session), decoy = site.start(), site.origin()
    line = (
        f"git remote set-url origin {decoy.url}; git config url.{decoy.url}.insteadOf {origin.url}; touch one"
    )
    shell(session, line)
    assert push(session).commit == origin.at(BRANCH) and not decoy.at(BRANCH)
