"""Stands in for the MCP client of the scripted ACP agent, which tells what it was given to connect with."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.support.driver import WAIT_SECONDS

HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


def offered(session):
    [server] = json.loads(session.ask("SETTINGS"))["mcp_servers"]
    return server


def message(method, params, id=1):
    return {"jsonrpc": "2.0", "method": method, "params": params} | ({"id": id} if id else {})


def result_of(response):
    *_, last = (line for line in response.text.splitlines() if line.startswith("data: "))
    return json.loads(last.removeprefix("data: "))["result"]


class Agent:
    """Calls tools during a turn that hangs. Given the `server`, it leaves the turn to someone else."""

    def __init__(self, session, server=None, **turn):
        given = server or offered(session)
        self.ids = itertools.count(100)
        self.url = given["url"]
        self.headers = {pair["name"]: pair["value"] for pair in given["headers"]}
        self.headers["accept"] = "application/json, text/event-stream"
        self.headers["mcp-session-id"] = self.post(message("initialize", HELLO)).headers["mcp-session-id"]
        self.post(message("notifications/initialized", {}, None))
        if server is None:
            self.turn = session.start("SAY waiting\nHANG", **turn)
            session.wait_for("item_delta", turn=self.turn)

    def post(self, body):
        options = {
            "timeout": WAIT_SECONDS,
            "trust_env": False,
            "verify": False,
        }  # no TLS, so no roots to load
        return httpx.post(self.url, json=body, headers=self.headers, **options)

    def request(self, method, **params):
        return result_of(self.post(message(method, params, next(self.ids))))

    def call(self, arguments, name="double", id=None):
        """A future of the result's text, and whether it is an error."""
        body = message("tools/call", {"name": name, "arguments": arguments}, id or next(self.ids))

        def work():
            result = result_of(self.post(body))
            return result["content"][0]["text"], result["isError"]

        return ThreadPoolExecutor(1).submit(work)
