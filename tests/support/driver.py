"""Drives one session through a stub, gRPC or HTTP, with calls that wait on events."""

from contextlib import contextmanager
from dataclasses import dataclass

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status

from sandlot import v1 as pb

WAIT_SECONDS = 120
ALLOW_ALL = {"default_action": pb.PermissionPolicy.ALLOW}


@contextmanager
def refused(code, reason=None, saying=""):
    """Expects a call to fail with that status, such as "NOT_FOUND"."""
    with pytest.raises(grpc.RpcError) as caught:
        yield caught
    assert caught.value.code().name == code, caught.value.details()
    assert saying in caught.value.details()
    if reason:
        info = error_details_pb2.ErrorInfo()
        assert rpc_status.from_call(caught.value).details[0].Unpack(info)
        assert info.reason == reason, caught.value.details()


def select(events, kind):
    return [getattr(event, kind) for event in events if event.HasField(kind)]


@dataclass
class Result:
    """A turn that has ended, with its events."""

    turn: pb.Turn
    events: list

    def all(self, kind):
        return select(self.events, kind)

    def items(self, kind):
        return [item for item in self.all("item_completed") if item.HasField(kind)]

    @property
    def text(self):
        """All that the agent itself said."""
        return "".join(i.agent_message.text for i in self.items("agent_message") if not i.parent_item_id)

    @property
    def outcome(self):
        """Such as "COMPLETED" or "FAILED AUTH"."""
        kind = pb.TurnError.Kind.Name(self.turn.error.kind) if self.turn.error.kind else ""
        return f"{pb.Turn.StopReason.Name(self.turn.stop_reason)} {kind}".strip()


class Driver:
    def __init__(self, get_stub, session_id):
        self._get_stub = get_stub  # a restart gives the server new stubs
        self.id = session_id

    def call(self, method, timeout=WAIT_SECONDS, **fields):
        """Any RPC whose request has a session_id."""
        request = getattr(pb, f"{method}Request")(session_id=self.id, **fields)
        return getattr(self._get_stub(), method)(request, timeout=timeout)

    def get(self):
        return self.call("GetSession")

    def update(self, **fields):
        return self.call("UpdateSession", session=fields, update_mask={"paths": list(fields)})

    def fork(self, **fields):
        return Driver(self._get_stub, self.call("ForkSession", **fields).id)

    def start(self, prompt, **fields):
        return self.call("CreateTurn", turn=pb.Turn(prompt=prompt, **fields))

    def resolve(self, request, decision, message=""):
        return self.call("ResolvePermissionRequest", id=request.id, decision=decision, message=message)

    def watch(self, **fields):
        stream = self.call("WatchEvents", **fields)
        try:
            for batch in stream:
                yield from batch.events
        finally:
            stream.cancel()

    def wait_for(self, kind, condition=lambda _: True, *, turn=None, after=0):
        """The payload of the first such event, in the log or still to come."""
        for event in self.watch(turn_id=turn.id if turn else "", after_sequence=after):
            if event.HasField(kind) and condition(getattr(event, kind)):
                return getattr(event, kind)
        raise AssertionError(f"the turn ended with no such {kind}: {self.call('GetTurn', turn_id=turn.id)}")

    def wait_for_state(self, state):
        wanted = pb.Session.State.Value(state)
        if (session := self.get()).state == wanted:
            return session
        return self.wait_for("session_updated", lambda s: s.state == wanted, after=session.last_sequence)

    def finish(self, turn, decide=None):
        """Follows a turn to its end. `decide`, such as "DENY", answers each of its permission requests."""
        events = []
        for event in self.watch(turn_id=turn.id):
            events.append(event)
            if decide and event.permission_requested.state == pb.PermissionRequest.PENDING:
                self.resolve(event.permission_requested, decide)
        return Result(events[-1].turn_ended, events)

    def run(self, prompt, decide=None, **fields):
        return self.finish(self.start(prompt, **fields), decide)

    def ask(self, prompt, decide="ALLOW_ONCE", **fields):
        """What the agent says in a turn that must complete."""
        result = self.run(prompt, decide, **fields)
        assert result.outcome == "COMPLETED", result.turn.error
        return result.text

    def events(self):
        events, token = [], ""
        while True:
            page = self.call("ListEvents", page_size=1000, page_token=token)
            events += page.events
            if not (token := page.next_page_token):
                return events

    def content(self, content_id):
        return b"".join(piece.data for piece in self.call("GetContent", content_id=content_id))
