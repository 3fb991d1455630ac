"""What the real program does only with a faulty provider, in the shapes that it prints."""

from unittest.mock import create_autospec

import pytest

from sandlot import v1 as pb
from sandlot_server.agents.contract import Output, Prompt
from sandlot_server.agents.json_rpc import JsonRpcPeer
from sandlot_server.agents.opencode.turn import Turn

BROKEN = {"type": "step-finish", "reason": "unknown"}
TOOL = {"type": "tool"}


@pytest.mark.parametrize(("parts", "gives_up"), [([BROKEN] * 4, True), ([TOOL, BROKEN] * 9, False)])
def test_replies_that_keep_breaking_off_fail_the_turn_unless_they_call_tools(parts, gives_up):
    out, sent = create_autospec(Output, instance=True), []
    peer = JsonRpcPeer(sent.append)
    turn = Turn("s", {}, iter([1]), pb.Session(cwd="/ws"), peer, out)
    turn.prompt(Prompt("go"))
    for part in parts:
        turn.on_part({"part": {"sessionID": "s", "messageID": "m", **part}})
    assert (sent[-1]["method"] == "POST /session/s/abort") == gives_up

    for request in list(sent):
        peer.deliver({"id": request["id"], "result": {}})
    turn.on_session_updated({"info": sent[-1]["params"]})
    stop_reason, error = out.finish.call_args.args
    assert stop_reason == (pb.Turn.FAILED if gives_up else pb.Turn.COMPLETED)
    assert not gives_up or (error.kind, error.retryable) == (error.PROVIDER, True)
