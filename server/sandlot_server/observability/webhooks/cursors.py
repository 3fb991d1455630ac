"""A cursor is the place of one undelivered event in its session's log. It holds none of the event's text."""

import hashlib
from typing import Any, Self

import msgspec
from google.protobuf.json_format import MessageToDict
from google.protobuf.timestamp_pb2 import Timestamp

from sandlot import v1 as pb
from sandlot_server.errors import NotFound
from sandlot_server.scoping import DEFAULT, bare, project_of
from sandlot_server.store.contract import Store


class NotCommitted(Exception):
    """A cursor is stored before its event, which is on its way or, if `lost`, went down with its server."""

    def __init__(self, *, lost: bool) -> None:
        self.lost = lost


def type_of(event: pb.Event) -> str:
    if event.HasField("turn_ended"):
        return "turn.ended"
    if event.permission_requested.state == pb.PermissionRequest.PENDING:
        return "permission.requested"
    if event.tool_requested.state == pb.ToolRequest.PENDING:
        return "tool.requested"
    return "question.asked" if event.question_asked.state == pb.Question.PENDING else ""


class Cursor(msgspec.Struct, frozen=True):
    type: str
    session_id: str
    turn_id: str
    sequence: int
    time_ns: int

    @classmethod
    def at(cls, session_id: str, event: pb.Event) -> Self:
        return cls(type_of(event), session_id, event.turn_id, event.sequence, event.time.ToNanoseconds())

    @property
    def key(self) -> str:
        """Sorts by time, and differs from that of any event that takes a lost one's sequence."""
        return f"{self.time_ns:020}/{self.session_id}/{self.sequence:012}"

    @property
    def message_id(self) -> str:
        return f"msg_{hashlib.sha256(self.key.encode()).hexdigest()[:32]}"

    async def body(self, store: Store) -> bytes:
        """Of a session that has been deleted, only the ids are left to tell."""
        data: dict[str, Any] = {"sessionId": bare(self.session_id), "turnId": self.turn_id}
        if (project := project_of(self.session_id)) != DEFAULT:
            data["project"] = project
        try:
            session = await store.get_session(self.session_id)
            if session.create_time.ToNanoseconds() <= self.time_ns:  # else its id has been used again
                data |= {"labels": dict(session.labels), "event": MessageToDict(await self._event(store))}
        except NotFound:
            pass
        time = Timestamp()
        time.FromNanoseconds(self.time_ns)
        return msgspec.json.encode({"type": self.type, "timestamp": time.ToJsonString(), "data": data})

    async def _event(self, store: Store) -> pb.Event:
        for stored in await store.read(self.session_id, self.sequence - 1, 1, 1):
            event = pb.Event.FromString(stored.data)
            if Cursor.at(self.session_id, event) != self:
                raise NotCommitted(lost=True)
            return event
        raise NotCommitted(lost=False)
