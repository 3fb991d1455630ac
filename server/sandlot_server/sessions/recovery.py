"""Closes what a session's log shows as open when nothing is running: after a crash, a fork or an import."""

from sandlot import v1 as pb
from sandlot_server.sessions.driver.checkpoints import Checkpoints
from sandlot_server.sessions.log.items import status_when_cut
from sandlot_server.sessions.permissions.requests import SORTS
from sandlot_server.sessions.reading.content import items_at, payload_of, resources, scan
from sandlot_server.sessions.state import DELEGATED_TURN, Outcome, SessionState, end_turn
from sandlot_server.store.contract import Kind, Resource
from sandlot_server.store.index import PAYLOAD_NUMBERS


async def recover(state: SessionState, outcome: Outcome) -> None:
    """Ends the turn that was running with `outcome`, and queues again those that had not started."""
    store, session_id, log = state.services.store, state.session.id, state.log
    head = log.last_sequence

    async def still_open(kind: Kind) -> list[Resource]:
        return [resource async for resource in resources(store, session_id, kind, only_open=True)]

    turns = await still_open(Kind.TURN)
    for sort in SORTS.values():
        for resource in await still_open(sort.kind):
            request = payload_of(resource.latest)
            request.state = type(request).CANCELLED
            log.emit(request.turn_id, **{sort.closed: request})
    for item in reversed(await items_at(store, session_id, await still_open(Kind.ITEM), head)):
        turn_id = "" if item.status == pb.Item.DETACHED else item.turn_id
        item.status = status_when_cut(item, outcome.stop_reason if turn_id else pb.Turn.CANCELLED)
        log.emit(turn_id, item_completed=item)

    for resource in turns:
        turn = payload_of(resource.latest)
        for_parent = turn.id == DELEGATED_TURN and state.session.parent_session_id  # which no longer waits
        if turn.state == pb.Turn.QUEUED and not for_parent:
            state.queue.append(turn)
            continue
        async for stored in scan(store, session_id, resource.latest.sequence, head):
            if stored.payload == PAYLOAD_NUMBERS["usage_updated"] and stored.turn_id == turn.id:
                turn.usage.CopyFrom(pb.Event.FromString(stored.data).usage_updated.turn)
        await Checkpoints(state).after_turn(turn)
        end_turn(state, turn, outcome)
