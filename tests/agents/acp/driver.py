"""Runs a translator with no core: on messages that a test writes, or on the scripted agent's process."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import msgspec

from sandlot import v1 as pb
from sandlot_server.agents.acp import ADAPTER
from sandlot_server.agents.contract import Prompt, Setup

SCRIPTED_AGENT = Path(__file__).parents[2] / "support" / "acp_agent.py"


class Driver:
    """The translator's Output. It holds the translator to the contract's rules for keys."""

    def __init__(self, adapter=ADAPTER, token="", **session):
        self.calls, self.sent, self.items, self.spent = [], [], {}, set()
        self.process = None
        self.setup = Setup(pb.Session(**{"cwd": "/work"} | session), ["agent"], "/home/agent", None, token)
        self.translator = adapter.translator(self.setup, self)

    def __getattr__(self, name):
        return lambda *arguments: self.calls.append((name, *arguments))

    def all(self, name):
        return [call[1:] for call in self.calls if call[0] == name]

    def send(self, message):
        self.sent.append(message)
        if self.process:
            self.process.stdin.write(msgspec.json.encode(message) + b"\n")
            self.process.stdin.flush()

    def put_item(self, key, item, parent=""):
        assert key and key not in self.spent
        parent = self.items[key].parent_item_id if key in self.items else parent
        self.items[key] = pb.Item(id=key, parent_item_id=parent, status=pb.Item.IN_PROGRESS)
        self.items[key].MergeFrom(item)
        self.calls.append(("put_item", key))

    def append(self, key, text):
        assert key not in self.spent
        item = self.items[key]
        if item.HasField("tool_call"):
            item.tool_call.output += text
        else:
            getattr(item, item.WhichOneof("kind")).text += text

    def complete_item(self, key, item=None, parent=""):
        assert key not in self.spent
        if item:
            self.put_item(key, item, parent)
        self.items[key].status = (item and item.status) or pb.Item.COMPLETED
        self.spent.add(key)

    def of_kind(self, kind):
        return [item for item in self.items.values() if item.HasField(kind)]

    def said(self):
        return [item.agent_message.text for item in self.of_kind("agent_message")]

    # As the agent.

    def reply(self, result=None, error=None):
        request = next(message for message in reversed(self.sent) if "method" in message and "id" in message)
        self.translator.receive({"id": request["id"], "result": result, "error": error})

    def update(self, kind, /, session="", **fields):
        params = {
            "sessionId": session or self.translator.handshake.session_id,
            "update": {"sessionUpdate": kind, **fields},
        }
        self.translator.receive({"method": "session/update", "params": params})

    def chunk(self, text, kind="agent_message_chunk", **fields):
        self.update(kind, content={"type": "text", "text": text}, **fields)

    def request(self, method, request_id=7, **params):
        self.translator.receive({"id": request_id, "method": method, "params": params})

    def in_turn(self):
        self.translator.start()
        self.reply({"agentCapabilities": {"loadSession": True}})
        self.reply({"sessionId": "s"})
        self.translator.prompt(Prompt("go"))
        return self

    # With the scripted agent.

    def until(self, *names):
        """Translates until one of these is called, and returns that call."""
        start = len(self.calls)
        while not (found := [call for call in self.calls[start:] if call[0] in names]):
            self.translator.receive(msgspec.json.decode(self.process.stdout.readline()))
        return found[0]

    def run(self, prompt, images=()):
        self.translator.prompt(Prompt(prompt, images))
        return self.until("finish", "ask_permission", "ask_question", "propose_plan")


@contextmanager
def scripted(folder, quirks="", **settings):
    """A driver whose handshake has ended, as `started` says."""
    driver = Driver(cwd=str(folder), **settings)
    environment = {"HOME": str(folder), "PATH": "/usr/bin:/bin", "ACP_AGENT": quirks}
    command = [sys.executable, "-SE", SCRIPTED_AGENT]
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        driver.process = process
        try:
            driver.translator.start()
            driver.started = driver.until("ready", "fail", "forget")
            yield driver
        finally:
            process.kill()
