"""All that can happen to a few sessions, in any order, and the guarantees that must hold through it.

python -m tests.sessions.machine.chaos [CRASHES] [SEED]
"""

import random
import sys
from collections import Counter
from contextlib import suppress

from sandlot import v1 as pb
from sandlot_server.errors import SandlotError
from sandlot_server.sessions.machine import inputs, memory, notes
from sandlot_server.sessions.machine.state import Outcome, Phase, Rewind, Slot, failure
from tests.sessions.machine.simulation import ABILITIES, LIMITS, Permission, Server
from tests.support import transcript
from tests.support.driver import select

SETTINGS = [
    {},
    {"permission_policy": {"timeout": {"seconds": 1000}}},
    {"retry_policy": {"max_retries": 1, "max_backoff": {"seconds": 1}, "fallbacks": [{"agent": "plain"}]}},
]
TURNS = [{}, {}, {"budget": {"max_tool_calls": 1}}, {"check": {"command": "test", "max_retries": 1}}]
ENDINGS = [
    *[Outcome(pb.Turn.COMPLETED)] * 3,
    failure(pb.TurnError.PROVIDER, "Busy.", retryable=True),
    failure(pb.TurnError.CONTEXT_OVERFLOW, "Too long."),
]
ACTIONS = []


def action(weight):
    return lambda method: ACTIONS.extend([method.__name__] * weight) or method


def pick(choices, number):
    return choices[number % len(choices)] if choices else None


class Chaos:
    """Each action takes a number, from which it makes all its choices."""

    def __init__(self, number):
        self.server = Server()
        agent = pick(["native", *ABILITIES], number)
        self.root = self.server.create(agent, delegation={"max_children": 2}, **pick(SETTINGS, number // 4))
        self.cancelled = set()  # acknowledged, of turns that nothing else had stopped
        self.corrections = Counter()
        self.may_give_up = agent == "forgetful"

    def session(self, number):
        return pick(
            [each for each in self.server.sessions.values() if each is self.root or each.state], number
        )

    def agent(self, number):
        agents = [each.agent for each in self.server.live() if each.agent]
        return pick([agent for agent in agents if agent.is_working and not agent.stopped], number)

    @action(12)
    def work(self, number):
        for _ in range(1 + number % 9):
            if session := pick(self.server.live(), number // 9):
                session.work(number)

    @action(4)
    def run(self, _):
        self.server.run()

    @action(2)
    def prompt(self, number):
        if len(self.root.load().state.queue) < 2 and not self.root.state.rewind:
            self.root.start(**pick(TURNS, number))

    @action(1)
    def cancel(self, number):
        session = self.session(number).load()
        if number % 3 == 0 and (turn := session.state.turn):
            if not (turn.stop or turn.is_ending):
                self.cancelled.add((session.id, turn.id))
            session.command(inputs.CancelTurn(turn.id))

    @action(1)
    def steer(self, number):
        with suppress(SandlotError):
            self.root.command(
                inputs.Steer(self.root.load().state.turn_id, f"steer{next(self.server.numbers)}", "turn left")
            )

    @action(4)
    def resolve(self, number):
        waiting = [(each, request) for each in self.server.sessions.values() for request in each.pending()]
        if waiting:
            session, request = pick(waiting, number)
            session.obeys = bool(number % 5)
            line = f"fixed{next(self.server.numbers)}"
            if number % 7:
                session.resolve(request, pick(["ALLOW_ONCE", "ALLOW_ONCE", "DENY"], number // 7))
                return
            with suppress(SandlotError):
                session.resolve(request, "ALLOW_ONCE", updated_input_json=f'{{"command": "{line}"}}')
                self.corrections[line] += 1

    @action(1)
    def rewind(self, number):
        state = self.root.load().state
        if not (state.is_busy or state.rewind):
            point = memory.restore_point(state, "now")
            note = notes.RewindNote(b"", point, 0, restored="then")
            self.root.submit(
                inputs.BeginRewind(Rewind(pb.Rewind(id=f"r{next(self.server.numbers)}"), note, point))
            )

    @action(5)
    def ask(self, number):
        if agent := self.agent(number):
            agent.session.decision = (
                Permission(decision="ALLOW_ONCE", decider="RULE") if number % 4 == 0 else Permission()
            )
            agent.ask(f"command{number % 3}")  # so that a call can be the same as an earlier one

    @action(1)
    def delegate(self, number):
        if (agent := self.agent(number)) and agent.session is self.root:
            agent.delegate(f"task{next(self.server.numbers)}")

    @action(3)
    def end_tool(self, number):
        if (agent := self.agent(number)) and agent.running:
            agent.end_tool()
            agent.use(10)

    @action(2)
    def finish(self, number):
        if agent := self.agent(number):
            agent.session.check_passes = bool(number % 2)
            agent.die() if number % 11 == 0 else agent.finish(pick(ENDINGS, number))

    @action(2)
    def wait(self, number):
        self.server.wait(pick([0.5, 2, LIMITS.park_seconds + 1], number))

    @action(1)
    def deploy(self, number):
        self.server.deploy()
        if number % 2:
            self.server.run()
            for session in self.server.live():
                session.submit(inputs.Unload())
            self.server.run()
            assert not self.server.live(), "a stopping server cannot get rid of a session"
            self.server.crash()

    @action(3)
    def crash(self, number):
        is_long = number % 29 == 0
        self.may_give_up |= is_long
        for session in self.server.sessions.values():
            session.leave_memory()
        waiting = {each: {request.id for request in each.pending()} for each in self.server.sessions.values()}
        self.server.crash(LIMITS.resume_within_seconds + 1 if is_long else 1)
        for session, before in waiting.items():
            turn = session.state and session.state.turn
            if turn and not (turn.stop or turn.is_ending):
                lost = [it for it in select(session.log.events, "permission_resolved") if it.id in before]
                assert all(it.state == it.EXPIRED for it in lost), "a restart closed a request"

    def check(self):
        for session in self.server.live():
            state = session.state
            assert not state.agent or state.slot is Slot.HELD, "an agent runs with no slot"
            assert not (state.agent and state.turn and state.turn.phase is Phase.PAUSED)

    def finish_all(self):
        """Whatever came before, every turn ends once its requests are answered and its agent finishes."""
        server = self.server
        if server.draining:
            server.crash()
        for _ in range(100):
            server.run()
            if not any(each.still_open() for each in server.sessions.values()):
                break
            for session in list(server.sessions.values()):
                for request in session.pending():
                    session.resolve(request, "DENY")
            while agent := self.agent(0):
                agent.finish()
            server.wait(2)
        for session in server.sessions.values():
            self.check_log(session)

    def check_log(self, session):
        transcript.check(events := session.log.events)
        closed = [each for each in select(events, "permission_resolved") if not each.child_session_id]
        allowed = Counter(
            each.tool_call.command.line
            for each in closed
            if each.decision in transcript.ALLOWING and not each.updated_input_json
        )
        assert session.ran <= allowed + self.corrections, "a call ran more often than it was allowed"
        assert session.rewinds_applied <= {each.id for each in select(events, "session_rewound")}, (
            "half a rewind"
        )
        checks = [each.detail.attempt for each in select(events, "notice") if each.kind == each.CHECK]
        assert session.checks_run <= len(checks) + sum(
            turn.stop_reason != turn.COMPLETED for turn in session.turns().values()
        )
        for turn in select(events, "turn_ended"):
            own = [event for event in events if event.turn_id == turn.id]
            assert (session.id, turn.id) not in self.cancelled or turn.stop_reason == turn.CANCELLED, (
                "a cancel was lost"
            )
            calls = [item for item in select(own, "item_completed") if item.HasField("tool_call")]
            ran = sum(item.status == item.COMPLETED or item.outcome_unknown for item in calls)
            assert ran <= turn.usage.tool_calls, "the count of tool calls was lost"
            if turn.error.kind == pb.TurnError.SERVER_RESTART:
                pauses = sum(notice.kind == notice.PAUSED for notice in select(own, "notice"))
                assert self.may_give_up or pauses, "it gave up too soon"


def soak(crashes, seed):
    """Returns what happened, in figures."""
    choices, figures = random.Random(seed), Counter()
    while figures["simulated crashes"] < crashes:
        chaos = Chaos(choices.getrandbits(16))
        for _ in range(120):
            getattr(chaos, choices.choice(ACTIONS))(choices.getrandbits(16))
            chaos.check()
        chaos.finish_all()
        figures["simulated crashes"] += chaos.server.crashes
        for session in chaos.server.sessions.values():
            figures.update(
                line for line in session.story() if line.startswith(("ended", "RESUMED", "rewound"))
            )
    return dict(sorted(figures.items()))


if __name__ == "__main__":
    print(soak(*map(int, sys.argv[1:] or (100_000, 1))))
