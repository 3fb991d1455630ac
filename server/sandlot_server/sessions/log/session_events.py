"""Logs a session. Its state changes twice a turn, so its large settings are not repeated each time."""

import json

from google.protobuf.json_format import MessageToDict

from sandlot import v1 as pb
from sandlot_server.scoping import bare_session
from sandlot_server.sessions.log.writer import Log

_LARGE_BYTES = 2 << 10


class SessionEvents:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._marks: list[pb.Truncation] | None = None  # for the present settings

    def emit(self, session: pb.Session, *, only_state: bool) -> None:
        event = pb.Event(session_updated=session)
        bare_session(event.session_updated)
        if only_state:
            self._marks = self._keep_large_fields(session) if self._marks is None else self._marks
            event.truncated.extend(self._marks)
            for mark in self._marks:
                event.session_updated.ClearField(mark.field)  # type: ignore[arg-type]
        else:
            self._marks = None
        self._log.add(event)
        event.session_updated.last_sequence = event.sequence
        event.session_updated.update_time.CopyFrom(event.time)

    def _keep_large_fields(self, session: pb.Session) -> list[pb.Truncation]:
        marks = []
        for field, value in session.ListFields() if session.ByteSize() > _LARGE_BYTES else ():
            if (alone := pb.Session(**{field.name: value})).ByteSize() > _LARGE_BYTES:
                self._log.masker.message(alone)
                whole = MessageToDict(alone)[field.json_name]
                data = (whole if isinstance(whole, str) else json.dumps(whole, sort_keys=True)).encode()
                marks.append(
                    pb.Truncation(field=field.name, content_id=self._log.keep(data), size_bytes=len(data))
                )
        return marks
