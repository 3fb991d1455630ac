"""Questions, and plans that wait for approval."""

import pytest

from sandlot import v1 as pb
from tests.support.driver import ALLOW_ALL


def asked(session, directive):
    turn = session.start(directive)
    question = session.wait_for("question_asked", turn=turn)
    assert list(session.call("ListQuestions", state="PENDING").questions) == [question]
    assert session.get().state == pb.Session.WAITING
    return turn, question


@pytest.mark.needs("questions")
@pytest.mark.parametrize(
    ("directive", "answer", "heard"),
    [
        ("ASK", {"choices": ["Blue"]}, ["Blue"]),
        ("ASK multi", {"choices": ["Red", "Blue"]}, ["Red", "Blue"]),
        ("ASK", {"text": "sea green"}, ["sea green"]),
    ],
    ids=["choice", "several", "own words"],
)
def test_an_answer_reaches_the_model(session, directive, answer, heard):
    turn, question = asked(session, directive)
    [part] = question.parts
    assert (part.text, part.multiple) == ("Which colour?", directive == "ASK multi")
    assert [choice.label for choice in part.choices] == ["Red", "Blue"]
    session.call("AnswerQuestion", id=question.id, answers=[answer])
    said = session.finish(turn).text
    assert [word for word in ("Red", "Blue", "sea green") if word in said] == heard


@pytest.mark.needs("questions")
def test_a_turn_goes_on_when_its_question_is_declined(session):
    turn, question = asked(session, "ASK\nSAY went on")
    assert session.call("AnswerQuestion", id=question.id, decline=True).state == pb.Question.DECLINED
    result = session.finish(turn)
    assert (result.outcome, result.text) == ("COMPLETED", "went on")


def next_plan(session, turn, text):
    return session.wait_for("permission_requested", lambda request: text in request.plan, turn=turn)


@pytest.mark.needs("plan_mode")
def test_nothing_is_edited_until_a_plan_is_approved(session, file):
    session.update(mode="PLAN", permission_policy=ALLOW_ALL)
    session.run(f"WRITE {file} too early\nSAY No plan yet.", "DENY")
    assert not file.path.exists(), "plan mode outranks the policy"
    assert session.get().mode == pb.Session.PLAN

    turn = session.start(f"PLAN First draft.\nPLAN Second draft.\nWRITE {file} planned\nSAY Carried out.")
    session.resolve(next_plan(session, turn, "First draft."), "DENY", "Think again.")
    second = next_plan(session, turn, "Second draft.")
    assert not file.path.exists()
    session.resolve(second, "ALLOW_ONCE")
    result = session.finish(turn)
    assert (result.outcome, result.turn.output_text) == ("COMPLETED", "Carried out.")
    assert file.path.read_text() == "planned\n"
    assert session.get().mode == pb.Session.DEFAULT
