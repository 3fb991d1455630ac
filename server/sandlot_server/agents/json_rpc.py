"""Matches JSON-RPC responses to requests, with no I/O."""

import itertools
from collections.abc import Callable
from typing import Any

from sandlot_server.agents.contract import Json

METHOD_NOT_FOUND = -32601


class JsonRpcPeer:
    def __init__(self, send: Callable[[Json], None]) -> None:
        self._send = send
        self._ids = itertools.count(1)
        self._waiting: dict[int, tuple[Callable[[Json], None], Callable[[Json], None]]] = {}

    def request(
        self, method: str, params: Json, on_result: Callable[[Json], None], on_error: Callable[[Json], None]
    ) -> None:
        request_id = next(self._ids)
        self._waiting[request_id] = on_result, on_error
        self._write(id=request_id, method=method, params=params)

    def notify(self, method: str, params: Json) -> None:
        self._write(method=method, params=params)

    def respond(self, request_id: Any, result: Json) -> None:
        self._write(id=request_id, result=result)

    def refuse(self, request_id: Any, method: str) -> None:
        """An unanswered request would hang the agent."""
        self._write(id=request_id, error={"code": METHOD_NOT_FOUND, "message": f"{method} is not supported"})

    def deliver(self, response: Json) -> bool:
        """Runs the callback of the request that a message with no `method` answers, if there is one."""
        request_id = response.get("id")
        if not isinstance(request_id, int) or request_id not in self._waiting:
            return False
        on_result, on_error = self._waiting.pop(request_id)
        result, error = response.get("result"), response.get("error")
        if error is None:
            on_result(result if isinstance(result, dict) else {})
        else:
            on_error(error if isinstance(error, dict) else {"message": str(error)})
        return True

    def _write(self, **message: Any) -> None:
        self._send({"jsonrpc": "2.0", **message})
