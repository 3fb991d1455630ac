"""Whatever an agent prints, its translator raises only ordinary exceptions, and its turn still ends."""

import contextlib
import copy
import itertools
import json
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sandlot import v1 as pb
from sandlot_server.agents.contract import Garbage
from sandlot_server.agents.json_lines import LineReader
from sandlot_server.agents.opencode.channel import EventReader
from tests.agents.recording import HOME, RECORDED, Playback, steps_of

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
every_agent = pytest.mark.parametrize("agent", RECORDED)

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
keys = st.sampled_from(["type", "id", "method", "params", "result", "error", "message"]) | st.text(max_size=3)
values = st.recursive(
    scalars | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=5,
)
objects = st.dictionaries(keys, values, max_size=4)
WRONG_SHAPE = LookupError, TypeError, ValueError, AttributeError
ODD_VALUES = [None, True, -1, 2**70, 1.5, "", "\0", "x" * 5000, [], [None], [[]], {}, {"type": {}}]


def places(value):
    """Each container in a message, with each of its keys."""
    keys = list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def mutated(message, random):
    message = copy.deepcopy(message)
    container, key = random.choice(list(places(message)))
    if random.random() < 0.3:
        del container[key]
    else:
        container[key] = copy.deepcopy(random.choice(ODD_VALUES))
    return message


def offer(playback, *step):
    """The core logs a message that does not have its protocol's shape as `unmapped`."""
    with contextlib.suppress(*WRONG_SHAPE):
        playback.play(*step)


def assert_ended(playback):
    # A damaged copy can be a new request, which the core would have answered.
    for key, *_ in playback.out.all("ask_permission", "propose_plan", "ask_question"):
        offer(playback, "resolve", key, False, "")
    assert playback.out.all("finish", "fail")
    for stop_reason, *_ in playback.out.all("finish"):
        assert stop_reason in pb.Turn.StopReason.values()[1:]


@every_agent
def test_a_recorded_turn_completes_with_nothing_unmapped(agent):
    playback = Playback(agent)
    for step in steps_of(agent):
        playback.play(*step)
    assert [call[0] for call in playback.out.all("finish")] == [pb.Turn.COMPLETED]
    assert playback.out.all("unmapped", "fail") == []


@every_agent
def test_a_recording_names_no_folder_of_the_machine_that_made_it(agent):
    text = json.dumps(steps_of(agent)).replace(f"{HOME}/", "~")
    assert re.findall(r'["\s](?:/home/|/Users/|/tmp/|/var/|/root/\.)[^"\s]*|-tmp-tmp\w+', text) == []


@every_agent
@seeded
@given(junk=st.lists(objects, min_size=1, max_size=8), random=st.randoms(use_true_random=True))
def test_a_turn_ends_with_arbitrary_json_among_its_messages(agent, junk, random):
    playback = Playback(agent)
    for step in steps_of(agent):
        playback.play(*step)
        if playback.out.all("ready") and random.random() < 0.3:
            offer(playback, "receive", random.choice(junk))
    assert_ended(playback)


@every_agent
@seeded
@given(random=st.randoms(use_true_random=True))
def test_a_turn_ends_with_damaged_copies_among_its_messages(agent, random):
    playback, seen = Playback(agent), []
    for step in steps_of(agent):
        offer(playback, *step)
        if step[0] == "receive":
            seen.append(step[1])
            offer(playback, "receive", mutated(random.choice([step[1], random.choice(seen)]), random))
    assert_ended(playback)


@every_agent
@seeded
@given(random=st.randoms(use_true_random=True))
def test_damaged_messages_give_only_replies_that_can_be_sent(agent, random):
    """The turn may now never end, which the core's stall limit is for."""
    playback = Playback(agent)
    for name, *arguments in steps_of(agent):
        damage = name == "receive" and random.random() < 0.15
        offer(playback, name, *([mutated(arguments[0], random)] if damage else arguments))
    for (message,) in playback.out.all("send"):
        assert json.loads(json.dumps(message)).keys() == message.keys()


def fed(reader, data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [message for start, end in itertools.pairwise(edges) for message in reader.feed(data[start:end])]


cuts = st.lists(st.integers(0, 1000), max_size=12)
lines = st.binary(max_size=60) | objects.map(lambda value: json.dumps(value).encode())


@settings(seeded, max_examples=100)
@given(lines=st.lists(lines, max_size=6), cuts=cuts)
def test_any_bytes_read_the_same_however_they_are_split(lines, cuts):
    data = b"\n".join([*lines, b'{"last": true}\n'])

    def read(cuts):
        # A line that is skipped for its length is reported even if it is blank so far.
        return [message for message in fed(LineReader(40), data, cuts) if not is_blank(message)]

    assert read(cuts) == read([])
    assert read(cuts)[-1] == {"last": True}


def is_blank(message):
    return isinstance(message, Garbage) and not message.text.strip()


@settings(seeded, max_examples=50)
@given(events=st.lists(objects, max_size=4), cuts=cuts)
def test_server_sent_events_survive_any_split(events, cuts):
    events = [*events, {"text": "\ndata: "}]
    data = b"".join(b"data: %s\n\n" % json.dumps(event).encode() for event in events)
    assert fed(EventReader(1 << 20), data, cuts) == events
    assert fed(EventReader(1 << 20), data, range(len(data))) == events
