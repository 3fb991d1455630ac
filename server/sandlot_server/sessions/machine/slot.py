"""The session's place among `max_live_agents`."""

from sandlot_server.sessions.machine import effects, inputs
from sandlot_server.sessions.machine.state import Slot
from sandlot_server.sessions.machine.transition import Transition


def take(t: Transition) -> bool:
    """Returns whether it is held."""
    if t.state.slot is Slot.NONE:
        t.state.slot = Slot.ASKED
        t.effects.append(effects.TakeSlot())
    return t.state.slot is Slot.HELD


def release(t: Transition) -> None:
    if t.state.slot in (Slot.ASKED, Slot.HELD):
        t.state.slot = Slot.RELEASING
        t.effects.append(effects.ReleaseSlot())


def taken(t: Transition, _: inputs.SlotTaken) -> None:
    t.state.slot = Slot.HELD


def released(t: Transition, _: inputs.SlotReleased) -> None:
    t.state.slot = Slot.NONE
