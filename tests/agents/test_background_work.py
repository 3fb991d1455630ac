"""Work that outlives its turn, on the agents that leave any."""

import json

import pytest

from sandlot import v1 as pb
from tests.support.driver import ALLOW_ALL, select

WAIT = "until test -e go; do sleep 0.1; done"


@pytest.mark.parametrize(
    ("agent", "directive"),
    [
        ("claude", f"AGENT RUN {WAIT}"),
        ("claude", f"TOOL Bash {json.dumps({'command': WAIT, 'run_in_background': True})}"),
        ("codex", f"TOOL exec_command {json.dumps({'cmd': WAIT, 'yield_time_ms': 250})}"),
        ("fake", "BACKGROUND AWAIT go"),
    ],
    ids=["claude sub-agent", "claude command", "codex command", "ACP sub-agent"],
)
def test_it_is_detached_and_completes_later_outside_any_turn(server, tmp_path, agent, directive):
    session = server.session(agent, cwd=tmp_path, permission_policy=ALLOW_ALL)
    result = session.run(f"{directive}\nSAY left running")
    assert result.outcome == "COMPLETED"
    [work] = [i for i in result.all("item_updated") if i.status == i.DETACHED and not i.parent_item_id]
    assert session.ask("SAY meanwhile") == "meanwhile"

    (tmp_path / "go").touch()
    assert session.wait_for("item_completed", lambda item: item.id == work.id).status == pb.Item.COMPLETED
    assert [event.turn_id for event in session.events() if event.item_completed.id == work.id] == [""]
    assert session.run("SAY afterwards").turn.output_text == "afterwards"
    assert select(session.events(), "unmapped") == []
