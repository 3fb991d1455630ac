"""What clients were told about a session, to be held against its log and its workspace at the end."""

from collections import Counter
from itertools import takewhile
from pathlib import Path

from sandlot import v1 as pb
from tests.support import transcript
from tests.support.driver import select

# Each leaves its turn's id in a file, which shows how often it really ran.
PROMPTS = {
    "run": "RUN echo {id} >> ran\nSAY {id}",
    "flood": "RUN echo {id} >> ran\nFLOOD 2000",
    "pace": "RUN echo {id} >> ran\nPACE 30 300",
    "child": "RUN echo {id} >> ran\nCHILD",
    "permit": "RUN echo {id} >> ran\nPERMIT echo {id} >> permitted",
    "background": "RUN echo {id} >> ran\nBACKGROUND PACE 20 100",
    "fail": "RUN echo {id} >> ran\nFAIL 500",
    "die": "RUN echo {id} >> ran\nDIE",
    "hang": "RUN echo {id} >> ran\nSAY {id}\nHANG",
}
FLOODED = "".join(f"{index} ".ljust(64, "x") for index in range(2000))
# All that the scripts, kills and restarts account for.
EXPECTED_ERRORS = (0, pb.TurnError.PROVIDER, pb.TurnError.AGENT_EXITED, pb.TurnError.SERVER_RESTART)


class Ledger:
    def __init__(self, session):
        self.session = session
        self.turns = {}  # acknowledged: the kind of prompt, by id
        self.decisions = {}  # acknowledged: by request
        self.seen = []

    def prompt(self, turn_id, kind):
        """Safe to repeat."""
        turn = self.session.start(PROMPTS[kind].format(id=turn_id), id=turn_id)
        self.turns[turn.id] = kind
        return turn

    def resolve(self, request, decision):
        self.decisions[request.id] = self.session.resolve(request, decision).decision

    def follow(self):
        """Goes on from the last event that was seen."""
        for event in self.session.watch(after_sequence=len(self.seen)):
            assert event.sequence == len(self.seen) + 1, "a watcher was given a gap or a repeat"
            self.seen.append(event)
            yield event

    def close(self):
        """Suspends the session, checks it and deletes it. Returns its log."""
        workspace = Path(self.session.call("SuspendSession").cwd)
        events = self.session.events()
        transcript.check(events)
        assert events[: len(self.seen)] == self.seen, "an event that was seen is missing or changed"
        assert [turn.id for turn in select(events, "turn_queued")] == list(self.turns)
        closed = select(events, "permission_resolved")
        assert self.decisions.items() <= {each.id: each.decision for each in closed}.items()

        ran, permitted = (_lines(workspace / name) for name in ("ran", "permitted"))
        assert max([0, *permitted.values()]) <= 1, "an approved call ran twice"
        assert all(count <= 1 + _early_cuts(events, turn) for turn, count in ran.items()), "a turn ran twice"
        unknown = {item.turn_id for item in select(events, "item_completed") if item.outcome_unknown}
        assert set(ran) <= {turn.id for turn in select(events, "turn_started")}
        assert set(permitted) <= {each.turn_id for each in closed if each.decision in transcript.ALLOWING}
        for turn in select(events, "turn_ended"):
            assert turn.error.kind in EXPECTED_ERRORS, turn
            if turn.stop_reason == pb.Turn.COMPLETED:
                assert turn.id in ran or turn.id in unknown
                assert self.turns[turn.id] not in ("fail", "die", "hang")
                assert self.turns[turn.id] != "flood" or turn.output_text == FLOODED
        self.session.call("DeleteSession")
        assert not workspace.exists()
        return events


def _early_cuts(events, turn_id):
    """An agent that does not ask can run a call before the log has it. This one keeps no record itself."""
    own = (event for event in events if event.turn_id == turn_id)
    early = takewhile(lambda event: not event.item_started.HasField("tool_call"), own)
    return sum(event.notice.kind == pb.Notice.PAUSED for event in early)


def _lines(path):
    return Counter(path.read_text().split() if path.exists() else ())
