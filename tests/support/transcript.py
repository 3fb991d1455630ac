"""Checks a session's log against the guarantees. Each rule has a name, which its violations start with."""

from collections import defaultdict

from sandlot import v1 as pb

MAX_EVENT_BYTES = 1 << 20
FINAL = (pb.Item.COMPLETED, pb.Item.FAILED, pb.Item.DENIED, pb.Item.CANCELLED)
ALLOWING = (pb.PermissionRequest.ALLOW_ONCE, pb.PermissionRequest.ALLOW_FOR_SESSION)
OPENERS = ("permission_requested", "question_asked", "tool_requested")
CLOSERS = ("permission_resolved", "question_resolved", "tool_resolved")

RULES = {}


def rule(function):
    RULES[function.__name__] = function
    return function


def violations(events, secrets=()):
    """For the whole log of a session in which nothing is running."""
    found = [f"{name}: {fault}" for name, check in RULES.items() for fault in check(events)]
    return found + [
        f"secrets_stay_out: event {event.sequence} holds one"
        for event in events
        if any(secret.encode() in event.SerializeToString() for secret in secrets)
    ]


def check(events, secrets=()):
    found = violations(events, secrets)
    assert not found, "\n".join([f"the log of {events[0].session_id} breaks rules", *found[:20]])


def payloads(events, *kinds):
    for event in events:
        if (kind := event.WhichOneof("payload")) in kinds:
            yield kind, getattr(event, kind), event


def histories(events, *kinds):
    """For each id, the kinds of its events, in order."""
    by_id = defaultdict(list)
    for kind, payload, _ in payloads(events, *kinds):
        by_id[payload.item_id if kind == "item_delta" else payload.id].append(kind)
    return by_id.items()


@rule
def gapless(events):
    for expected, event in enumerate(events, 1):
        if event.sequence != expected:
            yield f"event {event.sequence} is in place {expected}"
            return


@rule
def well_formed(events):
    if events and not events[0].HasField("session_updated"):
        yield "the first event is not the session"
    for event in events:
        if event.session_id != events[0].session_id or not event.HasField("time"):
            yield f"event {event.sequence} lacks its session or its time"
        if not event.WhichOneof("payload") or event.ByteSize() > MAX_EVENT_BYTES:
            yield f"event {event.sequence} is empty or over 1 MiB"


@rule
def turns_end_once(events):
    for turn_id, kinds in histories(events, "turn_queued", "turn_started", "turn_ended"):
        if kinds not in (["turn_queued", "turn_started", "turn_ended"], ["turn_queued", "turn_ended"]):
            yield f"{turn_id} has {kinds}"


@rule
def turns_say_why(events):
    for _, turn, _ in payloads(events, "turn_ended"):
        went_wrong = turn.stop_reason in (pb.Turn.FAILED, pb.Turn.LIMIT_REACHED)
        if not turn.stop_reason or turn.state != pb.Turn.ENDED:
            yield f"{turn.id} has no stop reason"
        elif (
            went_wrong != bool(turn.error.kind and turn.error.message) and turn.stop_reason != pb.Turn.REFUSED
        ):
            yield f"{turn.id} is {pb.Turn.StopReason.Name(turn.stop_reason)}, with the error {turn.error}"


@rule
def turns_run_one_at_a_time(events):
    queue, running = [], None
    for kind, turn, _ in payloads(events, "turn_queued", "turn_started", "turn_ended"):
        if kind == "turn_queued":
            queue.append(turn.id)
            continue
        if kind == "turn_started":
            if running or queue[:1] != [turn.id]:
                yield f"{turn.id} started out of turn"
            running = turn.id
        elif running == turn.id:
            running = None
        queue = [waiting for waiting in queue if waiting != turn.id]


@rule
def events_stay_in_their_turn(events):
    running = None
    for event in events:
        if event.HasField("turn_started"):
            running = event.turn_id
        elif event.HasField("turn_ended"):
            running = None if running == event.turn_id else running
        elif event.turn_id not in ("", running) and not event.HasField("turn_queued"):
            yield f"event {event.sequence} is of {event.turn_id}, which is not running"


@rule
def items_complete_once(events):
    for item_id, kinds in histories(events, "item_started", "item_delta", "item_updated", "item_completed"):
        middle = set(kinds[1:-1]) - {"item_delta", "item_updated"}
        if kinds[0] != "item_started" or kinds[-1] != "item_completed" or middle:
            yield f"{item_id} has {kinds[:3]} ... {kinds[-3:]}"
    for kind, item, _ in payloads(events, "item_started", "item_updated", "item_completed"):
        if (item.status in FINAL) != (kind == "item_completed"):
            yield f"{item.id} is {pb.Item.Status.Name(item.status)} in {kind}"


@rule
def parents_come_first(events):
    seen = {""}
    for _, item, _ in payloads(events, "item_started"):
        if item.parent_item_id not in seen:
            yield f"{item.id} has an unknown parent"
        seen.add(item.id)


@rule
def deltas_are_exact(events):
    deltas = defaultdict(list)
    for kind, payload, _ in payloads(events, "item_delta", "item_completed"):
        if kind == "item_delta":
            deltas[payload.item_id].append(payload.text)
        elif (field := payload.WhichOneof("kind")) in ("agent_message", "reasoning"):
            text, joined = getattr(payload, field).text, "".join(deltas[payload.id])
            cut = [mark.size_bytes for mark in payload.truncated if mark.field == f"{field}.text"]
            if not (joined.startswith(text) and cut == [len(joined.encode())] if cut else joined == text):
                yield f"{payload.id} says {text[:80]!r}, and its deltas {joined[:80]!r}"


@rule
def requests_close_once(events):
    for request_id, kinds in histories(events, *OPENERS, *CLOSERS):
        if tuple(kinds) not in zip(OPENERS, CLOSERS, strict=True):
            yield f"{request_id} has {kinds}"


@rule
def turns_leave_nothing_open(events):
    still_open = {}
    kinds = ("item_started", "item_updated", "item_completed", "turn_ended", *OPENERS, *CLOSERS)
    for kind, payload, event in payloads(events, *kinds):
        if kind == "turn_ended":
            yield from (f"{payload.id} left {id_}" for id_, turn in still_open.items() if turn == payload.id)
        elif kind == "item_started" or kind in OPENERS:
            still_open[payload.id] = event.turn_id
        elif kind != "item_updated" or payload.status == pb.Item.DETACHED:
            still_open.pop(payload.id, None)


@rule
def paused_turns_rest(events):
    paused = None
    for event in events:
        if event.notice.kind == pb.Notice.PAUSED:
            paused = event.turn_id
        elif event.notice.kind == pb.Notice.RESUMED and event.turn_id != paused:
            yield f"{event.turn_id} resumed, though it was not paused"
        elif event.notice.kind == pb.Notice.RESUMED or event.turn_ended.id == paused:
            paused = None
        elif event.turn_id == paused and event.item_started.user_message.generated:
            yield f"{paused} has a prompt while it is paused"
        elif event.item_completed.outcome_unknown and event.item_completed.status != pb.Item.FAILED:
            yield f"{event.item_completed.id} has a status, though its outcome is unknown"


@rule
def permissions_fail_closed(events):
    denied = {}
    for kind, payload, _ in payloads(events, "permission_resolved", "item_completed"):
        if kind == "item_completed":
            if denied.get(payload.id) and payload.status == pb.Item.COMPLETED:
                yield f"{payload.id} completed, though it was denied"
            continue
        decided = payload.state in (payload.RESOLVED, payload.EXPIRED)
        if payload.state == payload.PENDING or decided != bool(payload.decision and payload.decider):
            yield f"{payload.id} does not say what was decided, and by whom"
        if payload.decision in ALLOWING and payload.state != payload.RESOLVED:
            yield f"{payload.id} allows, though nobody answered"
        if decided and payload.HasField("tool_call") and not payload.child_session_id:
            denied[payload.item_id] = payload.decision not in ALLOWING
