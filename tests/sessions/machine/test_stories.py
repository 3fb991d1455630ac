"""The rules of a turn, each as a story: what happens, and what the log then says."""

import pytest

from sandlot import v1 as pb
from sandlot_server.errors import SandlotError
from sandlot_server.sessions.machine import inputs, memory, notes
from sandlot_server.sessions.machine.state import Phase, Rewind, Slot, failure
from tests.sessions.machine.simulation import LIMITS, Permission, Server
from tests.support import transcript
from tests.support.driver import select

A_LONG_WAIT = LIMITS.park_seconds + 1
ALLOWED_BY_RULE = Permission(decision="ALLOW_ONCE", decider="RULE")


@pytest.fixture
def server():
    yield (server := Server())
    for session in server.sessions.values():
        transcript.check(session.log.events)


def working(server, agent="native", turn=None, **settings):
    session = server.create(agent, **settings)
    session.start(**turn or {})
    server.run()
    return session


def ask(session, line):
    session.agent.ask(line)
    session.server.run()
    return session.pending()[-1]


def start_tool(session, line):
    session.decision = ALLOWED_BY_RULE
    session.agent.ask(line)
    session.server.run()
    session.decision = Permission()


def finish(session):
    session.server.run()
    while session.agent.running:
        session.agent.end_tool()
    session.agent.finish()
    session.server.run()


def wait(server, seconds):
    server.wait(seconds)
    server.run()


def crash(server, down_seconds=1):
    server.crash(down_seconds)
    server.run()


def test_an_approved_call_runs_and_the_turn_ends(server):
    session = working(server)
    session.resolve(ask(session, "build"), "ALLOW_ONCE")
    finish(session)
    assert session.story() == ["started", "asked build", "ALLOW_ONCE", "build COMPLETED", "ended COMPLETED"]


def test_a_long_wait_holds_no_agent_no_slot_and_no_memory(server):
    session = working(server)
    request = ask(session, "build")
    wait(server, A_LONG_WAIT)
    assert not server.live() and session.pending() == [request]
    crash(server, down_seconds=10 * LIMITS.resume_within_seconds)
    assert not server.live(), "a restart need not load it"

    session.resolve(request, "ALLOW_ONCE")
    finish(session)
    assert session.ran == {"build": 1}
    assert session.story() == [
        *("started", "asked build", "PAUSED", "ALLOW_ONCE"),
        *("build CANCELLED", "RESUMED", "build COMPLETED", "ended COMPLETED"),
    ]


def test_an_approval_covers_one_call_and_no_other(server):
    session = working(server)
    session.resolve(ask(session, "build"), "ALLOW_ONCE")
    crash(server)
    assert not session.ran, "the agent was lost before it heard, and cannot be known not to have run it"
    again = ask(session, "build")
    wait(server, A_LONG_WAIT)
    session.resolve(again, "ALLOW_ONCE")
    server.run()
    session.agent.end_tool()
    assert ask(session, "build").id != again.id
    finish(session)
    assert session.ran == {"build": 1}


def test_a_model_that_asks_for_something_else_gets_a_new_request(server):
    session = working(server)
    request = ask(session, "build")
    wait(server, A_LONG_WAIT)
    session.obeys = False
    session.resolve(request, "ALLOW_ONCE")
    server.run()
    assert [each.tool_call.command.line for each in session.pending()] == ["build_changed"]
    finish(session)
    assert not session.ran


def test_a_timeout_fires_while_the_turn_is_parked(server):
    session = working(server, permission_policy={"timeout": {"seconds": 1000}})
    ask(session, "build")
    wait(server, A_LONG_WAIT)
    assert not server.live()
    wait(server, 1000)
    finish(session)
    assert session.story()[2:] == ["PAUSED", "request EXPIRED", "build DENIED", "RESUMED", "ended COMPLETED"]


def test_a_turn_is_not_parked_from_under_a_running_command(server):
    session = working(server)
    start_tool(session, "serve")
    ask(session, "build")
    wait(server, A_LONG_WAIT)
    assert session.state.turn.phase is Phase.WORKING
    session.agent.end_tool()
    wait(server, 1)
    assert not server.live()
    session.command(inputs.CancelTurn(*session.turns()))
    server.run()
    assert session.story()[-3:] == ["request CANCELLED", "build CANCELLED", "ended CANCELLED"]


def test_a_deploy_lets_the_running_tool_finish_and_starts_no_other(server):
    session = working(server)
    start_tool(session, "first")
    server.deploy()
    start_tool(session, "second")
    assert session.ran == {"first": 1} and session.state.slot is Slot.HELD
    session.agent.end_tool()
    server.run()
    assert not server.live()

    session.decision = ALLOWED_BY_RULE
    crash(server)
    finish(session)
    assert session.ran == {"first": 1, "second": 1}
    assert "first COMPLETED" in session.story() and session.story()[-1] == "ended COMPLETED"


def test_a_crash_costs_the_tool_that_was_running(server):
    session = working(server)
    start_tool(session, "migrate")
    crash(server)
    finish(session)
    assert session.ran == {"migrate": 1}
    assert session.story()[3:] == ["PAUSED", "migrate UNKNOWN", "RESUMED", "ended COMPLETED"]


@pytest.mark.parametrize(
    ("agent", "crashes", "down_seconds"),
    [("native", 3, 1), ("native", 1, LIMITS.resume_within_seconds + 1), ("forgetful", 1, 1)],
)
def test_when_a_turn_is_given_up(server, agent, crashes, down_seconds):
    session = working(server, agent)
    for _ in range(crashes):
        assert session.state.turn
        crash(server, down_seconds)
    assert session.story()[-1] == "ended FAILED SERVER_RESTART"


def test_a_turn_that_makes_progress_outlives_any_number_of_crashes(server):
    session = working(server)
    for _ in range(10):
        start_tool(session, "step")
        session.agent.end_tool()
        session.commit()
        crash(server)
    finish(session)
    assert session.story()[-1] == "ended COMPLETED"


def test_a_cancel_that_was_acknowledged_outlives_a_crash(server):
    session = working(server)
    session.command(inputs.CancelTurn(session.state.turn_id))
    crash(server)
    assert session.story() == ["started", "ended CANCELLED"]


def test_a_crash_does_not_refill_a_budget(server):
    session = working(server, turn={"budget": {"max_tool_calls": 2}})
    for line in "one", "two":
        start_tool(session, line)
        session.agent.end_tool()
    session.commit()
    crash(server)
    start_tool(session, "three")
    assert session.ran == {"one": 1, "two": 1} and session.story()[-1] == "ended LIMIT_REACHED LIMIT"


def test_a_crash_does_not_reset_the_working_time(server):
    session = working(server, turn={"budget": {"max_working_time": {"seconds": 60}}})
    wait(server, 40)
    crash(server, down_seconds=600)
    wait(server, 15)
    assert session.state.turn, "the time without a server does not count"
    wait(server, 10)
    assert session.story()[-1] == "ended LIMIT_REACHED LIMIT"


def test_a_crash_does_not_reset_the_attempts(server):
    session = working(server, retry_policy={"max_retries": 1, "max_backoff": {"seconds": 1}})
    busy = failure(pb.TurnError.PROVIDER, "Busy.", retryable=True)
    session.agent.finish(busy)
    server.run()
    crash(server)
    session.agent.finish(busy)
    server.run()
    assert session.story() == ["started", "BACKOFF", "PAUSED", "RESUMED", "ended FAILED PROVIDER"]


def test_a_check_that_was_cut_off_runs_again(server):
    session = working(server, turn={"check": {"command": "make test"}})
    session.agent.finish()
    while session.state.turn.phase is not Phase.CHECKING:
        session.work()
    session.commit()
    crash(server)
    assert session.story()[-1] == "ended COMPLETED" and len(session.prompts) == session.checks_run == 1
    assert select(session.log.events, "turn_ended")[0].check_result.passed


def test_a_rewind_that_was_cut_off_is_finished(server):
    finish(session := working(server))
    point = memory.restore_point(session.state, "now")
    note = notes.RewindNote(b"", point, 0, restored="then")
    session.command(inputs.BeginRewind(Rewind(pb.Rewind(id="back"), note, point)))
    crash(server)
    assert session.rewinds_applied == {"back"} and session.story()[-1] == "rewound"


@pytest.mark.parametrize("agent", ["native", "plain"])
def test_only_the_corrected_call_runs(server, agent):
    session = working(server, agent)
    session.resolve(ask(session, "wrong"), "ALLOW_ONCE", updated_input_json='{"command": "right"}')
    finish(session)
    assert session.ran == {"right": 1}
    assert [line for line in session.story() if line.startswith("asked")] == ["asked wrong"]


def test_the_policy_judges_the_corrected_call(server):
    session = working(server)
    request = ask(session, "wrong")
    session.decision = Permission(decision="DENY", decider="RULE")
    session.resolve(request, "ALLOW_ONCE", updated_input_json='{"command": "forbidden"}')
    finish(session)
    assert not session.ran


def test_a_correction_that_cannot_be_applied_leaves_the_request_open(server):
    session = working(server, "forgetful")
    request = ask(session, "wrong")
    with pytest.raises(SandlotError, match="cannot be corrected"):
        session.resolve(request, "ALLOW_ONCE", updated_input_json='{"command": "right"}')
    assert session.pending() == [request]
    finish(session)


@pytest.mark.parametrize("agent", ["native", "plain"])
@pytest.mark.parametrize("cancels", [False, True])
def test_a_steer_is_given_to_the_model_or_marked(server, agent, cancels):
    session = working(server, agent)
    session.command(inputs.Steer(turn_id := session.state.turn_id, "steer", "turn left"))
    crash(server)
    if cancels:
        session.command(inputs.CancelTurn(turn_id))
        server.run()
    while session.state and session.state.turn:
        finish(session)
    (item,) = [each for each in select(session.log.events, "item_completed") if each.id == "steer"]
    assert item.status == (item.CANCELLED if cancels else item.COMPLETED)
    assert cancels or "turn left" in session.prompts[-1]


def test_a_child_that_waits_is_parked_with_its_parent_and_both_go_on(server):
    parent = working(server, delegation={"max_children": 1})
    parent.agent.delegate("task")
    server.run()
    (child,) = parent.children.values()
    ask(child, "build")
    wait(server, A_LONG_WAIT)
    assert not server.live()
    crash(server)

    parent.resolve(*parent.pending(), "ALLOW_ONCE")
    finish(child)
    finish(parent)
    assert child.ran == {"build": 1} and len(server.sessions) == 2
    assert parent.story()[-1] == child.story()[-1] == "ended COMPLETED"


def test_a_parent_that_waits_for_its_child_does_not_stall(server):
    parent = working(server, delegation={"max_children": 1})
    parent.agent.delegate("task")
    server.run()
    (child,) = parent.children.values()
    for _ in range(3):
        child.submit(inputs.Tick(heard=server.seconds))
        wait(server, LIMITS.stall_seconds - 1)
    finish(child)
    finish(parent)
    assert parent.story() == ["started", "delegate COMPLETED", "ended COMPLETED"]
