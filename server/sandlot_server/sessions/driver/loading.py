"""Reads a session's state from the store."""

from contextlib import suppress

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.log.items import Items
from sandlot_server.sessions.machine import notes, storage
from sandlot_server.sessions.machine.state import State
from sandlot_server.sessions.reading import history
from sandlot_server.sessions.reading.content import (
    items_at,
    load_note,
    payload_of,
    resources,
    scan,
    session_note,
)
from sandlot_server.store.contract import Kind, Store
from sandlot_server.store.index import PAYLOAD_NUMBERS


async def load_state(services: Services, session: pb.Session) -> State:
    store, data = services.store, b""
    if sealed := await store.get_note(session.id, notes.STATE_NOTE):
        with suppress(FailedPrecondition):  # the secrets key was changed
            data = services.vault.unseal(sealed)
    kinds = Kind.TURN, Kind.PERMISSION_REQUEST, Kind.QUESTION, Kind.TOOL_REQUEST
    still_open = [
        each.latest for kind in kinds async for each in resources(store, session.id, kind, only_open=True)
    ]
    state = storage.decode(
        data, session, await session_note(store, session.id), list(map(payload_of, still_open))
    )
    if state.turn and not data:  # the log and its notes have the least that the turn's end needs
        name = notes.before_note(state.turn_id)
        state.turn.rewind_point = await load_note(store, session.id, name, notes.RestorePoint)
        started = next(event.sequence for event in still_open if event.HasField("turn_started"))
        async for stored in scan(store, session.id, started, session.last_sequence):
            if stored.payload == PAYLOAD_NUMBERS["usage_updated"]:
                state.meter.turn = pb.Event.FromString(stored.data).usage_updated.turn
    return state


async def load_items(store: Store, state: State, items: Items) -> None:
    """Those that the agent left open. The items of tasks and of steering are the machine's own."""
    session, turn = state.session, state.turn
    still_open = [each async for each in resources(store, session.id, Kind.ITEM, only_open=True)]
    machines_own = [*(it.item_id for it in turn.tasks), *(it.item_id for it in turn.steering)] if turn else []
    for item in await items_at(store, session.id, still_open, session.last_sequence):
        if item.id not in machines_own:
            items.adopt(item)
    if turn:
        items.last_message = await history.last_message(store, session.id, turn.id)
