"""Commands, agent deaths and restarts in any order. Only `watch` waits for their effects."""

import itertools
import signal
from contextlib import suppress

import grpc
import psutil
import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_machine

from sandlot import v1 as pb
from tests.faults.ledger import PROMPTS, Ledger
from tests.support.driver import select
from tests.support.processes import naming

# Choices are numbers, so that what is drawn does not depend on how the server's races turn out.
NUMBER = st.integers(0, 11)
DECISIONS = st.sampled_from(pb.PermissionRequest.Decision.keys()[1:])


def pick(choices, number):
    return list(choices)[-1 - number % len(choices)]


class Sessions(RuleBasedStateMachine):
    def __init__(self, server, logs):
        super().__init__()
        self.server, self.logs, self.ledgers = server, logs, []
        self.turn_ids = (f"turn-{number}" for number in itertools.count())
        self.restarts = 0

    @initialize()
    def begin(self):
        self.create()

    @precondition(lambda self: len(self.ledgers) < 2)
    @rule()
    def create(self):
        self.ledgers.append(Ledger(self.server.session()))

    @rule(which=NUMBER, kinds=st.lists(st.sampled_from(sorted(PROMPTS)), min_size=1, max_size=3))
    def prompt(self, which, kinds):
        for kind in kinds:
            pick(self.ledgers, which).prompt(next(self.turn_ids), kind)

    @rule(which=NUMBER, turn=NUMBER)
    def retry(self, which, turn):
        if (ledger := pick(self.ledgers, which)).turns:
            ledger.prompt(*pick(ledger.turns.items(), turn))

    @rule(which=NUMBER, turn=NUMBER)
    def cancel(self, which, turn):
        if (ledger := pick(self.ledgers, which)).turns:
            ledger.session.call("CancelTurn", turn_id=pick(ledger.turns, turn))

    @rule(which=NUMBER, decision=DECISIONS)
    def resolve(self, which, decision):
        ledger = pick(self.ledgers, which)
        ledger.prompt(next(self.turn_ids), "permit")
        self.watch(which)
        for request in select(ledger.seen, "permission_requested")[-2:]:
            self.answer(ledger, request, decision)

    @rule(which=NUMBER)
    def suspend(self, which):
        session = pick(self.ledgers, which).session
        assert session.call("SuspendSession").state == pb.Session.SUSPENDED
        assert {turn.state for turn in session.call("ListTurns").turns} <= {pb.Turn.ENDED}

    @rule(which=NUMBER)
    def watch(self, which):
        """Until the session needs somebody."""
        ledger = pick(self.ledgers, which)
        head, events = ledger.session.get().last_sequence, ledger.follow()
        while len(ledger.seen) < head or self.is_working(ledger):
            next(events)

    @rule()
    def kill_agents(self):
        for process in naming("acp_agent.py", self.server.process.pid):
            with suppress(psutil.Error):
                process.kill()

    @precondition(lambda self: self.restarts < 1)  # they cost the most
    @rule(number=st.sampled_from([signal.SIGKILL, signal.SIGTERM]))
    def restart(self, number):
        self.restarts += 1
        self.server.restart(number)

    @invariant()
    def what_was_acknowledged_is_there(self):
        for ledger in self.ledgers:
            turns = ledger.session.call("ListTurns", page_size=1000).turns
            assert [turn.id for turn in turns] == list(ledger.turns)
            assert sum(turn.state in (turn.RUNNING, turn.WAITING) for turn in turns) <= 1

    def answer(self, ledger, request, decision):
        try:
            ledger.resolve(request, decision)
        except grpc.RpcError as error:
            assert error.code() == grpc.StatusCode.FAILED_PRECONDITION
            assert ledger.decisions.get(request.id) != request.Decision.Value(decision)

    def is_working(self, ledger):
        ended = {turn.id for turn in select(ledger.seen, "turn_ended")}
        if not (turns := [turn_id for turn_id in ledger.turns if turn_id not in ended]):
            return False
        own = [event for event in ledger.seen if event.turn_id == turns[0]]
        last_step = {"permit": "permission_requested", "hang": "item_delta"}.get(ledger.turns[turns[0]])
        return not (last_step and select(own, last_step))

    def teardown(self):
        for ledger in self.ledgers:
            for turn_id, kind in ledger.turns.items():
                if kind == "hang":
                    ledger.session.call("CancelTurn", turn_id=turn_id)
            for turn_id in ledger.turns:  # whatever came before, each ends without further help
                for event in ledger.session.watch(turn_id=turn_id):
                    if event.HasField("permission_requested"):
                        self.answer(ledger, event.permission_requested, "DENY")
            self.logs += ledger.close()


@pytest.mark.slow
@pytest.mark.timeout(600)  # it is ten times slower on a busy machine
def test_the_guarantees_hold_in_any_order(start_server):
    server, logs = start_server(), []
    options = settings(
        max_examples=10,
        stateful_step_count=30,
        phases=[Phase.generate],  # a race does not shrink
        suppress_health_check=list(HealthCheck),
    )
    run_machine(seed(1)(lambda: Sessions(server, logs)), settings=options)
    reasons = {turn.stop_reason for turn in select(logs, "turn_ended")}
    assert reasons >= {pb.Turn.COMPLETED, pb.Turn.CANCELLED, pb.Turn.FAILED}
    assert select(logs, "permission_resolved")
