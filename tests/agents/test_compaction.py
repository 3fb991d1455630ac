"""An agent's own compaction, which a reply that reports a full context sets off."""

import pytest

from sandlot import v1 as pb
from tests.support.driver import ALLOW_ALL

pytestmark = pytest.mark.slow


def statuses(result):
    return [item.status for item in result.items("compaction")]


def test_opencode_keeps_the_answer_and_goes_on_with_unfinished_work(server):
    session = server.session("opencode", permission_policy=ALLOW_ALL)
    result = session.run("USAGE 5000000 0 0 20\nSAY The answer.")
    assert (result.outcome, result.turn.output_text) == ("COMPLETED", "The answer.")
    assert (result.text, statuses(result)) == ("The answer.", [pb.Item.COMPLETED])

    result = session.run("USAGE 5000000 0 0 20\nRUN true")
    assert (result.outcome, statuses(result)) == ("COMPLETED", [pb.Item.COMPLETED])
    assert result.text, "it was told to continue"
    assert session.ask("SAY Next.") == "Next."


def test_geminis_is_shown_once(server):
    session = server.session("gemini", permission_policy=ALLOW_ALL)
    session.ask("SAY one\n" + "filler " * 1000)
    assert statuses(session.run("USAGE 600000 0 0 20\nSAY two")) == []
    result = session.run("RUN true\nSAY three")
    assert (result.outcome, result.turn.output_text) == ("COMPLETED", "three")
    [item] = result.items("compaction")
    assert item.compaction.tokens_before == 600_020
    assert statuses(session.run("SAY four")) == []
