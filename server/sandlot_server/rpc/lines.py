"""WatchEvents for the HTTP front, as finished lines, so that an event becomes JSON once for all its watchers.

Envoy would do that anew for each. Its descriptor says that this method returns HttpBody, which it passes on
unchanged, and deploy/envoy/json.lua sets the header. The lines are those that it makes for other streams.
"""

import json
from collections.abc import Mapping
from typing import Any

import cachetools
from google.api.httpbody_pb2 import HttpBody
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from google.rpc import status_pb2

from sandlot import v1 as pb
from sandlot_server.sessions.reading.watching import Served

_TYPES = {"events": "text/event-stream", "lines": "application/json"}
_RECENT_BYTES = 2 << 20
_PIECE_EVENTS = 200


def wanted(metadata: Mapping[str, Any]) -> str:
    """`events`, `lines`, or empty for a caller of gRPC."""
    kind = str(metadata.get("x-stream-as", ""))
    return kind if kind in _TYPES else ""


def pieces(served: Served) -> list[Served]:
    """Small enough that making their JSON holds up no other call."""
    parts = [served.events[at : at + _PIECE_EVENTS] for at in range(0, len(served.events), _PIECE_EVENTS)]
    return [
        *(Served(part[-1].sequence, part) for part in parts[:-1]),
        Served(served.cursor, parts[-1] if parts else ()),
    ]


def of_batch(served: Served, kind: str) -> HttpBody:
    events = b",".join(_event(event.data) for event in served.events)
    line = b'{"result":{"cursor":"%d","events":[%s]}}' % (served.cursor, events)
    return _body(line, kind, b"id: %d\n" % served.cursor)


def of_failure(status: status_pb2.Status, kind: str) -> HttpBody:
    return _body(b'{"error":%s}' % _json(status), kind)


@cachetools.cached(cachetools.LRUCache(_RECENT_BYTES, getsizeof=len), key=lambda data: data)
def _event(data: bytes) -> bytes:
    return _json(pb.Event.FromString(data))


def _json(message: Message) -> bytes:
    """In ASCII, since some readers take other characters for the end of a line."""
    fields = MessageToDict(message, always_print_fields_with_no_presence=True)
    return json.dumps(fields, separators=(",", ":")).encode()


def _body(line: bytes, kind: str, id_line: bytes = b"") -> HttpBody:
    data = b"%sdata: %s\n\n" % (id_line, line) if kind == "events" else line + b"\n"
    return HttpBody(content_type=_TYPES[kind], data=data)
