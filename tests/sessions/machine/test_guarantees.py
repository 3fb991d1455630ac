"""Hypothesis chooses what happens to the real machine, and when it crashes."""

import pytest
from hypothesis import settings, strategies
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from sandlot_server.sessions.machine import held, storage
from sandlot_server.sessions.machine.state import Meter
from sandlot_server.sessions.machine.transition import Transition
from tests.sessions.machine.chaos import ACTIONS, Chaos, soak

NUMBERS = strategies.integers(0, 1 << 16)


class Sessions(RuleBasedStateMachine):
    chaos = None

    @initialize(number=NUMBERS)
    def begin(self, number):
        self.chaos = Chaos(number)
        self.chaos.prompt(number)

    @rule(action=strategies.sampled_from(ACTIONS), number=NUMBERS)
    def act(self, action, number):
        getattr(self.chaos, action)(number)

    @invariant()
    def agents_hold_slots(self):
        self.chaos.check()

    def teardown(self):
        if self.chaos:
            self.chaos.finish_all()


TestSessions = Sessions.TestCase
TestSessions.settings = settings(max_examples=60, stateful_step_count=80, derandomize=True, deadline=None)


def test_a_thousand_crashes():
    happened = soak(1000, seed=1)
    assert {"RESUMED", "rewound", "ended COMPLETED", "ended CANCELLED", "ended LIMIT_REACHED LIMIT"} <= set(
        happened
    )


def cancels_are_not_stored(monkeypatch):
    stop_turn = Transition.stop_turn

    def faulty(t, outcome):
        stopped, t.must_store = stop_turn(t, outcome), False
        return stopped

    monkeypatch.setattr(Transition, "stop_turn", faulty)


def meters_are_not_loaded(monkeypatch):
    decode = storage.decode

    def faulty(*arguments):
        state = decode(*arguments)
        state.meter = Meter()
        return state

    monkeypatch.setattr(storage, "decode", faulty)


def an_answer_covers_any_call(monkeypatch):
    monkeypatch.setattr(held, "find", lambda state, *_: next(iter(state.held), None))


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (cancels_are_not_stored, "a cancel was lost"),
        (meters_are_not_loaded, "the count of tool calls was lost"),
        (an_answer_covers_any_call, "a call ran more often than it was allowed"),
    ],
)
def test_a_planted_fault_is_found(monkeypatch, plant, symptom):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=symptom):
        soak(20_000, seed=1)
