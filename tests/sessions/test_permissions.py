"""Policies, decisions and grants, from the request to whether the tool really ran."""

from sandlot import v1 as pb
from tests.support.driver import ALLOW_ALL, refused

Request = pb.PermissionRequest


def decided(result):
    """Such as "DENY CALLER main"."""
    [request] = result.all("permission_resolved")
    names = Request.Decision.Name(request.decision), Request.Decider.Name(request.decider), request.decided_by
    return " ".join(names).strip()


def test_the_first_matching_rule_decides_and_covers_no_more_than_its_command(server, tmp_path):
    rules = [
        {"action": "DENY", "command": "touch secret*"},
        {"action": "ALLOW", "command": "touch *"},
        {"action": "ALLOW", "command": "git status*"},
        {"action": "ALLOW", "category": "EDIT", "path": "*.md"},
    ]
    session = server.session(cwd=tmp_path, permission_policy={"rules": rules})
    for prompt, expected in [
        ("PERMIT touch x", "ALLOW_ONCE RULE rules[1]"),
        ("PERMIT touch secret", "DENY RULE rules[0]"),
        ("PERMIT git status", "ALLOW_ONCE RULE rules[2]"),
        ("PERMIT git status; rm -rf x", "DENY CALLER main"),
        ("PERMIT git status $(rm -rf x)", "DENY CALLER main"),
        ("WRITE notes.md hello", "ALLOW_ONCE RULE rules[3]"),
        ("WRITE run.sh hello", "DENY CALLER main"),
    ]:
        assert decided(session.run(prompt, "DENY")) == expected, prompt
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes.md", "x"]


def test_a_default_of_deny_asks_nobody(server, tmp_path):
    result = server.session(cwd=tmp_path, permission_policy={"default_action": "DENY"}).run("PERMIT touch x")
    assert (decided(result), result.items("tool_call")[0].status) == ("DENY DEFAULT_ACTION", pb.Item.DENIED)
    assert not (tmp_path / "x").exists()


def test_expiry_denies(server, tmp_path):
    session = server.session(cwd=tmp_path, permission_policy={"timeout": {"nanos": 200_000_000}})
    result = session.run("PERMIT touch x")
    assert (decided(result), result.outcome, result.text) == ("DENY TIMEOUT", "COMPLETED", "denied")
    with refused("FAILED_PRECONDITION", "REQUEST_CLOSED", "EXPIRED"):
        session.resolve(result.all("permission_requested")[0], "ALLOW_ONCE")
    assert not (tmp_path / "x").exists()


def test_deny_and_cancel_ends_the_turn(server, tmp_path):
    result = server.session(cwd=tmp_path).run("PERMIT touch x\nHANG", "DENY_AND_CANCEL")
    assert (result.outcome, result.items("tool_call")[0].status) == ("CANCELLED", pb.Item.DENIED)
    assert not (tmp_path / "x").exists()


def test_a_new_policy_settles_what_waits(server):
    session = server.session()
    turn = session.start("PERMIT")
    request = session.wait_for("permission_requested")
    with refused("INVALID_ARGUMENT", "BAD_DECISION"):
        session.resolve(request, 0)
    with refused("NOT_FOUND", "PERMISSION_REQUEST_NOT_FOUND"):
        server.session().resolve(request, "ALLOW_ONCE")
    session.update(permission_policy=ALLOW_ALL)
    assert decided(session.finish(turn)) == "ALLOW_ONCE DEFAULT_ACTION"


def test_a_grant_covers_that_command_in_that_session_outlives_a_crash_and_yields_to_a_deny(start_server):
    server = start_server()
    session = server.session()
    assert decided(session.run("PERMIT echo a", "ALLOW_FOR_SESSION")) == "ALLOW_FOR_SESSION CALLER main"
    server.restart()
    assert decided(session.run("PERMIT echo a", "DENY")) == "ALLOW_ONCE GRANT"
    assert decided(session.run("PERMIT echo a; echo b", "DENY")) == "DENY CALLER main"
    assert decided(server.session().run("PERMIT echo a", "DENY")) == "DENY CALLER main"
    session.update(permission_policy={"rules": [{"action": "DENY", "command": "echo *"}]})
    assert decided(session.run("PERMIT echo a")) == "DENY RULE rules[0]"
