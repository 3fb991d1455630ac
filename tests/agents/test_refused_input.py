"""No input that a model refuses may fail later turns, and a compaction leaves only its summary."""

import pytest

from sandlot import v1 as pb
from tests.conformance.agents.test_inputs import PNG
from tests.support.driver import ALLOW_ALL, refused, select

AGENTS = ["builtin", "claude", "codex", "opencode", "gemini", "pi"]
IMAGE = [{"data": PNG}]


@pytest.fixture(params=AGENTS)
def session(request, server, tmp_path):
    return server.session(request.param, cwd=tmp_path, permission_policy=ALLOW_ALL)


def notices(events, kind):
    return [notice for notice in select(events, "notice") if notice.kind == kind]


def compact(session, instructions):
    return session.finish(session.call("CompactSession", instructions=instructions))


@pytest.mark.slow
def test_refused_inputs_are_forgotten_and_the_rest_is_remembered(session, tmp_path):
    (tmp_path / "notes.txt").write_text("balderdash\n")
    session.ask("REFUSE images\nREFUSE balderdash\nSAY swordfish")

    image = session.run("SAY Look at this.", attachments=IMAGE)
    # Some agents drop a refused image by themselves.
    assert image.outcome == "COMPLETED" or notices(image.events, pb.Notice.INPUT_DROPPED), image.turn
    assert "Look at this." in session.ask("RECALL")

    assert session.run("RUN touch made\nRUN cat notes.txt").outcome == "FAILED PROVIDER"
    assert "Tool call (completed): touch made" in session.fork().ask("RECALL")

    assert session.run("SAY balderdash").outcome == "FAILED PROVIDER"
    assert session.run("WINDOW 20000\n" + "filler " * 15_000).outcome == "FAILED CONTEXT_OVERFLOW"
    memory = session.ask("RECALL")
    assert "swordfish" in memory and "filler" not in memory
    assert notices(session.events(), pb.Notice.CONTEXT_LOST) == [], "it is still the agent's own memory"


@pytest.mark.slow
def test_an_old_image_that_the_model_now_refuses_is_left_behind(session):
    session.ask("SAY swordfish", attachments=IMAGE)
    assert "swordfish" in session.ask("REFUSE images\nRECALL")
    assert session.ask("IMAGES") == "NOTHING"


@pytest.mark.slow
def test_a_compaction_leaves_the_summary_and_a_failed_one_everything(session):
    session.ask("SAY swordfish", attachments=IMAGE)
    assert compact(session, "QUOTA").outcome == "FAILED RATE_LIMIT"
    memory = session.ask("RECALL")
    assert "swordfish" in memory and "sandlot-compact" not in memory

    session.update(mode="PLAN", check={"command": "false"})
    done = compact(session, "SAY In short.")
    assert (done.outcome, done.turn.output_text, len(done.items("compaction"))) == (
        "COMPLETED",
        "In short.",
        1,
    )
    session.update(mode="DEFAULT", check={"command": "true"})
    memory = session.ask("RECALL\nIMAGES")
    assert "In short." in memory and "swordfish" not in memory and memory.endswith("NOTHING")
    assert notices(session.events(), pb.Notice.CONTEXT_LOST) == []


def test_a_refusal_is_got_past_and_a_compaction_can_be_rewound(server):
    session = server.session("builtin")
    session.ask("REFUSE balderdash\nSAY swordfish")
    assert notices(session.run("SAY balderdash").events, pb.Notice.INPUT_DROPPED)
    done = compact(session, "SAY In short.")
    assert done.outcome == "COMPLETED"
    session.call("RewindSession", turn_id=done.turn.id)
    assert "swordfish" in session.ask("RECALL")
    assert not notices(session.run("FAIL 404").events, pb.Notice.INPUT_DROPPED), "no input is to blame"
    with refused("INVALID_ARGUMENT", "BAD_SETTING"):
        session.start("Keep this.", compact=True, attachments=IMAGE)


def test_an_agent_with_no_snapshots_goes_on_with_the_conversation_as_text(server):
    session = server.session("amp")
    session.ask("SAY swordfish")
    assert compact(session, "FAIL 400").outcome == "FAILED PROVIDER"
    session.ask("REFUSE balderdash\nSAY noted")
    assert session.run("SAY balderdash").outcome == "FAILED PROVIDER"
    result = session.run("RECALL")
    assert result.outcome == "COMPLETED" and "swordfish" in result.text
    assert notices(result.events, pb.Notice.CONTEXT_LOST)
