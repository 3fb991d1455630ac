"""The checker that every other test relies on must itself notice each kind of damage."""

import pytest

from sandlot import v1 as pb
from tests.support import transcript

SOUND = {
    "session": ("", {"session_updated": {"id": "s"}}),
    "queued": ("t", {"turn_queued": {"id": "t"}}),
    "second queued": ("u", {"turn_queued": {"id": "u"}}),
    "started": ("t", {"turn_started": {"id": "t"}}),
    "call": ("t", {"item_started": {"id": "call", "tool_call": {}}}),
    "asked": ("t", {"permission_requested": {"id": "p", "item_id": "call", "tool_call": {}}}),
    "denied": (
        "t",
        {
            "permission_resolved": {"id": "p", "item_id": "call", "tool_call": {}}
            | {"state": "RESOLVED", "decision": "DENY", "decider": "CALLER"}
        },
    ),
    "message": ("t", {"item_started": {"id": "m", "parent_item_id": "call", "agent_message": {}}}),
    "delta": ("t", {"item_delta": {"item_id": "m", "text": "hello"}}),
    "said": ("t", {"item_completed": {"id": "m", "status": "COMPLETED", "agent_message": {"text": "hello"}}}),
    "called": ("t", {"item_completed": {"id": "call", "status": "DENIED", "tool_call": {}}}),
    "paused": ("t", {"notice": {"kind": "PAUSED"}}),
    "resumed": ("t", {"notice": {"kind": "RESUMED"}}),
    "ended": ("t", {"turn_ended": {"id": "t", "state": "ENDED", "stop_reason": "COMPLETED"}}),
    "second started": ("u", {"turn_started": {"id": "u"}}),
    "second ended": ("u", {"turn_ended": {"id": "u", "state": "ENDED", "stop_reason": "CANCELLED"}}),
}


def log(names=SOUND):
    return [
        pb.Event(session_id="s", sequence=at, time={"seconds": at}, turn_id=SOUND[name][0], **SOUND[name][1])
        for at, name in enumerate(names, 1)
    ]


def without(name):
    return log(each for each in SOUND if each != name)


def repeated(name, *, after):
    names = list(SOUND)
    names.insert(names.index(after) + 1, name)
    return log(names)


def moved(name, *, after):
    names = [each for each in SOUND if each != name]
    names.insert(names.index(after) + 1, name)
    return log(names)


def changed(name, **fields):
    events = log()
    event = events[list(SOUND).index(name)]
    for field, value in fields.items():
        setattr(event if hasattr(event, field) else getattr(event, event.WhichOneof("payload")), field, value)
    return events


BROKEN = {
    "paused_turns_rest": [
        without("paused"),
        repeated("resumed", after="resumed"),
        changed("called", outcome_unknown=True),
    ],
    "gapless": [log()[:3] + log()[4:], log() + log()[-1:], changed("session", sequence=0)],
    "well_formed": [
        without("session"),
        changed("delta", session_id="other"),
        changed("delta", raw_json="x" * (1 << 20)),
        [*log(), pb.Event(session_id="s", sequence=len(SOUND) + 1, time={})],
    ],
    "turns_end_once": [without("second ended"), repeated("ended", after="ended"), without("queued")],
    "turns_say_why": [changed("ended", stop_reason=0), changed("ended", stop_reason=pb.Turn.FAILED)],
    "turns_run_one_at_a_time": [
        moved("second started", after="called"),
        moved("queued", after="second queued"),
    ],
    "events_stay_in_their_turn": [changed("delta", turn_id="u"), moved("said", after="ended")],
    "items_complete_once": [
        without("said"),
        without("message"),
        repeated("said", after="said"),
        repeated("delta", after="said"),
        changed("said", status=pb.Item.IN_PROGRESS),
    ],
    "parents_come_first": [moved("call", after="message")],
    "deltas_are_exact": [without("delta"), repeated("delta", after="delta"), changed("delta", text="hell")],
    "requests_close_once": [without("denied"), without("asked"), repeated("denied", after="denied")],
    "turns_leave_nothing_open": [moved("called", after="ended"), moved("denied", after="ended")],
    "permissions_fail_closed": [
        changed("called", status=pb.Item.COMPLETED),
        changed("denied", decider=0),
        changed("denied", state=pb.PermissionRequest.EXPIRED, decision=pb.PermissionRequest.ALLOW_ONCE),
    ],
}


def test_a_sound_log_passes():
    assert transcript.violations(log(), ["a secret"]) == []


@pytest.mark.parametrize("rule", transcript.RULES)
def test_each_rule_notices_its_damage(rule):
    for number, events in enumerate(BROKEN[rule]):
        assert any(found.startswith(f"{rule}:") for found in transcript.violations(events)), number


def test_a_secret_in_any_field_is_noticed():
    with pytest.raises(AssertionError, match="secrets_stay_out"):
        transcript.check(changed("delta", raw_json='"a secret"'), ["a secret"])
