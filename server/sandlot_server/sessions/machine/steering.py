"""A steer's item completes once the model has its text. If the turn ends first, the item is CANCELLED."""

from collections.abc import Callable

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition, ResourceExhausted
from sandlot_server.sessions.machine import effects, inputs
from sandlot_server.sessions.machine.state import Sent, Steering, Turn
from sandlot_server.sessions.machine.transition import Transition

_MAX_WAITING, _MAX_WAITING_CHARS = 100, 1 << 20


def steer(t: Transition, command: inputs.Steer) -> None:
    turn = t.state.turn
    if turn is None or turn.id != command.turn_id or turn.stop or turn.is_ending:
        raise FailedPrecondition(
            "TURN_NOT_RUNNING", "Only a running turn can be steered. Send it as a new prompt."
        )
    if turn.resource.compact:
        raise FailedPrecondition(
            "TURN_NOT_RUNNING", "A compaction cannot be steered. Send it as a new prompt."
        )
    if (
        len(turn.steering) >= _MAX_WAITING
        or sum(len(each.text) for each in turn.steering) > _MAX_WAITING_CHARS
    ):
        raise ResourceExhausted("QUEUE_FULL", "The model has yet to read the earlier steers. Wait for that.")
    turn.steering.append(steering := Steering(command.item_id, command.text))
    t.emit(turn.id, item_started=_item(turn, steering, pb.Item.IN_PROGRESS))


def send(t: Transition, turn: Turn) -> None:
    t.effects += map(effects.SendSteering, take(turn, Sent.AS_STEERING))


def take(turn: Turn, how: Sent) -> list[str]:
    unsent = turn.unsent_steering
    for steering in unsent:
        steering.sent = how
    return [steering.text for steering in unsent]


def take_back(turn: Turn) -> None:
    """Before a new prompt: what an earlier one was steered with has not reached the model."""
    for steering in turn.steering:
        steering.sent = Sent.NO if steering.sent is Sent.AS_STEERING else steering.sent


def close(
    t: Transition, turn: Turn, status: pb.Item.Status.ValueType, which: Callable[[Steering], bool]
) -> None:
    for steering in list(filter(which, turn.steering)):
        turn.steering.remove(steering)
        t.emit(turn.id, item_completed=_item(turn, steering, status))


def _item(turn: Turn, steering: Steering, status: pb.Item.Status.ValueType) -> pb.Item:
    message = pb.UserMessage(text=steering.text)
    return pb.Item(id=steering.item_id, turn_id=turn.id, status=status, user_message=message)
