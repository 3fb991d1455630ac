import pytest

from sandlot import v1 as pb
from tests.support.driver import refused, select


@pytest.fixture
def session(server):
    return server.session("keeper")


def prompts(session):
    return [turn.prompt for turn in session.call("ListTurns").turns]


def test_a_fork_has_the_log_the_model_and_the_usage_of_its_moment(session):
    session.run("SAY one\nUSAGE 10 1")
    turn = session.run("SAY two\nUSAGE 10 1").turn
    session.update(model="large")
    session.run("SAY three\nUSAGE 10 1")
    fork = session.fork(turn_id=turn.id)
    made = fork.get()
    assert (made.forked_from, made.state, made.model) == (session.id, pb.Session.SUSPENDED, "")
    assert made.usage.input_tokens == 20
    assert prompts(fork) == prompts(session)[:2]
    assert fork.ask("RECALL") == "\n".join(prompts(session)[:2])


def test_a_fork_has_the_settings_that_were_changed_since_its_turn(server):
    session = server.session("keeper", permission_policy={"default_action": "ALLOW"}, env={"OLD": "x"})
    turn = session.run("SAY one").turn
    session.update(permission_policy={"default_action": "DENY"}, env={}, budget={"max_tool_calls": 5})
    session.update(model="large")
    latest, named, now = session.fork(), session.fork(turn_id=turn.id), session.get()
    for made in (latest.get(), named.get()):
        assert (made.permission_policy, made.env, made.budget) == (now.permission_policy, {}, now.budget)
    assert (latest.get().model, named.get().model) == ("large", "")
    assert latest.ask("RECALL") == "SAY one"


def test_by_default_it_is_made_at_the_last_turn_that_ended_even_while_another_runs(session):
    session.ask("SAY one")
    running = session.start("SAY busy\nHANG")
    session.start("SAY queued")
    session.wait_for("item_delta", turn=running)
    fork = session.fork()
    assert prompts(fork) == ["SAY one"]
    assert fork.ask("RECALL") == "SAY one"
    with refused("FAILED_PRECONDITION", "NO_SNAPSHOT"):
        session.fork(turn_id=running.id)


def test_a_turn_that_was_queued_at_that_moment_is_left_out(session, tmp_path):
    first, second = session.start(f"AWAIT {tmp_path}/go"), session.start("SAY later")
    (tmp_path / "go").touch()
    session.finish(second)
    assert prompts(session.fork(turn_id=first.id)) == [first.prompt]


def test_it_outlives_its_source_with_its_secrets_and_attachments_and_can_be_forked(server, tmp_path):
    session = server.session("keeper", cwd=tmp_path, secrets={"PASSWORD": "open sesame"})
    first = session.run("SAY one", attachments=[{"name": "a.txt", "data": b"kept"}]).turn
    session.ask("SAY two")
    fork = session.fork()
    session.call("DeleteSession")
    assert fork.content(first.attachments[0].content_id) == b"kept"
    assert fork.ask("ENV PASSWORD") == "[masked]"
    memory = fork.fork(turn_id=first.id).ask("RECALL")
    assert "SAY one" in memory
    assert "SAY two" not in memory


def test_a_fork_from_before_a_swap_has_the_earlier_agent_and_its_own_memory(session):
    turn = session.run("SAY one").turn
    session.update(agent="fake")
    session.ask("SAY two")
    fork = session.fork(turn_id=turn.id)
    assert fork.get().agent == "keeper"
    assert fork.ask("RECALL") == "SAY one"
    assert select(fork.events(), "notice") == []


def test_right_after_a_swap_a_fork_has_the_new_agent(session):
    session.ask("SAY one")
    session.update(agent="fake")
    fork = session.fork()
    assert fork.get().agent == "fake"
    assert [notice.kind for notice in select(fork.events(), "notice")] == [pb.Notice.HANDOVER]
    assert "Assistant: one" in fork.ask("ECHO")
    session.ask("SAY two")
    with refused("INVALID_ARGUMENT", "UNSUPPORTED_FEATURE", saying="'fork'"):
        session.fork()


def test_the_same_id_gives_the_same_fork_and_another_request_is_refused(session):
    turn = session.run("SAY one").turn
    fork = session.fork(id="copy", turn_id=turn.id)
    fork.ask("SAY in the fork")
    later = session.run("SAY two").turn
    assert prompts(session.fork(id="copy", turn_id=turn.id)) == ["SAY one", "SAY in the fork"]
    for clash in {"id": "copy", "turn_id": later.id}, {"id": session.id}:
        with refused("ALREADY_EXISTS", "SESSION_EXISTS"):
            session.fork(**clash)


def test_what_cannot_be_forked_is_refused_and_leaves_nothing(server, session):
    with refused("FAILED_PRECONDITION", "NO_SNAPSHOT", "finish a turn first"):
        session.fork()
    session.ask("SAY one")
    with refused("NOT_FOUND", saying="absent"):
        session.fork(turn_id="absent")
    with refused("NOT_FOUND"):
        server.driver("absent").fork()
    with refused("INVALID_ARGUMENT"):
        session.fork(id="../up")
    assert [each.id for each in server.stub.ListSessions(pb.ListSessionsRequest()).sessions] == [session.id]


def test_an_agent_whose_state_is_unknown_is_not_forked_from_a_transcript(server):
    session = server.session()
    session.ask("SAY one")
    with refused("INVALID_ARGUMENT", "UNSUPPORTED_FEATURE", saying="'fork'"):
        session.fork()
