"""Ties a child to its parent during a task: usage and requests go up, answers and rules go down."""

from functools import partial
from typing import Any

from sandlot import v1 as pb
from sandlot_server.sessions.delegation import inheritance
from sandlot_server.sessions.live_session import LiveSession
from sandlot_server.sessions.machine import usage
from sandlot_server.sessions.permissions.requests import Pending


class Bond:
    def __init__(self, parent: LiveSession, child: LiveSession, item_id: str) -> None:
        self._parent = parent
        self._child = child
        self._item_id = item_id
        self._counted = pb.Usage()
        self._relayed: dict[str, Pending] = {}  # by the id of the parent's copy: the child's own

    def __enter__(self) -> "Bond":
        self._child.state.parent, self._child.state.meter.on_change = self._parent.state, self._pass_usage_up
        return self

    def __exit__(self, *_: object) -> None:
        self._child.state.parent, self._child.state.meter.on_change = None, lambda: None
        self._parent.agent.requests.cancel(lambda each: each.resource.id in self._relayed, reply=False)

    def pass_requests_up(self) -> None:
        """Whoever watches the parent sees what the child waits for, and can answer there."""
        ours, theirs = self._parent.agent.requests, self._child.agent.requests
        for copy_id, pending in list(self._relayed.items()):
            if pending.resource.id not in theirs.pending:
                del self._relayed[copy_id]
                ours.close_like(copy_id, pending.resource)
        known = {pending.resource.id for pending in self._relayed.values()}
        for request_id, pending in list(theirs.pending.items()):
            if request_id not in known:
                copy: Any = type(pending.resource)()
                copy.CopyFrom(pending.resource)
                self._child.state.log.masker.message(copy)
                copy.child_session_id = copy.child_session_id or self._child.state.session.id
                if not isinstance(copy, pb.ToolRequest):
                    copy.item_id = self._item_id
                ours.relay(copy, pending.grant_keys, partial(self._pass_answer_down, request_id))
                self._relayed[copy.id] = pending

    def pass_policy_down(self) -> None:
        inheritance.follow(self._parent.state.session, self._child.state, self._child.agent.requests)

    def _pass_answer_down(self, request_id: str, copy: Any) -> None:
        if copy.state != copy.CANCELLED:  # then the parent's turn is ending, and the child's with it
            self._child.agent.requests.close_like(request_id, copy, with_effects=True)

    def _pass_usage_up(self) -> None:
        now = self._child.state.meter.session
        now.ClearField("working_time")
        if now != self._counted:
            gained, self._counted = usage.difference(now, self._counted), now
            self._parent.state.meter.include(gained)
            self._parent.state.check_budgets()
