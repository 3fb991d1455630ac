"""The state as it is stored. Only add fields: any other change needs a new VERSION.

What the log holds is not stored twice. The session, its turns and its requests stand here as ids.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from sandlot import v1 as pb
from sandlot_server.sessions.machine.notes import SessionNote
from sandlot_server.sessions.machine.state import Request, State, Turn

VERSION = 1
_IN_THE_LOG = (pb.Session, pb.Turn, pb.PermissionRequest, pb.Question, pb.ToolRequest)


def encode(state: State) -> bytes:
    without_notes = msgspec.structs.replace(state, note=SessionNote(), queue=[])
    return bytes([VERSION]) + _ENCODER.encode(without_notes)


def decode(data: bytes, session: pb.Session, note: SessionNote, still_open: Sequence[Any]) -> State:
    """`still_open` has the turns and the requests that the log shows as open.

    They are all that is known of a session with no `data`: a copy, or one that Sandlot 0.1 wrote.
    """
    state = _DECODER.decode(data[1:]) if data[:1] == bytes([VERSION]) else State(session)
    stored_turn, stored_requests, stored_usage = state.turn, state.requests, state.meter.session
    state.session, state.note, state.turn, state.requests = session, note, None, {}
    state.wall_ns = state.wall_ns or session.update_time.ToNanoseconds()
    # The log has every token, but tool calls and time get there later.
    state.meter.session = used = pb.Usage()
    used.CopyFrom(session.usage)
    used.tool_calls = max(used.tool_calls, stored_usage.tool_calls)
    if stored_usage.working_time.ToNanoseconds() > used.working_time.ToNanoseconds():
        used.working_time.CopyFrom(stored_usage.working_time)
    for resource in still_open:
        if not isinstance(resource, pb.Turn):
            request = state.requests[resource.id] = stored_requests.get(resource.id) or Request(None, True)
            request.resource = resource
        elif resource.state == pb.Turn.QUEUED:
            state.queue.append(resource)
        elif stored_turn and stored_turn.id == resource.id:
            state.turn, stored_turn.resource = stored_turn, resource
        else:
            state.turn, state.meter.turn = Turn(resource, resumable=False), pb.Usage()
    return state


def _encode_message(message: Any) -> str | bytes:
    return message.id if isinstance(message, _IN_THE_LOG) else message.SerializeToString()


def _decode_message(kind: Any, value: Any) -> Any:
    return kind(id=value) if kind in _IN_THE_LOG else kind.FromString(value)


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_encode_message)
_DECODER = msgspec.msgpack.Decoder(State, dec_hook=_decode_message)
