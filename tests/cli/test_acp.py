"""`sandlot acp`, driven by acpx and by hand. Every message that it sends is checked against ACP's schema."""

import base64
import itertools
import json
import shlex
import shutil
import subprocess
from pathlib import Path

import jsonschema_rs
import pytest

from tests.cli.conftest import SANDLOT
from tests.conformance.agents.test_inputs import PNG
from tests.support.manual import ROOT
from tests.support.server import FAKE, install

MODULES = ROOT / "clients/node_modules"
DEFINITIONS = json.loads((MODULES / "@agentclientprotocol/sdk/schema/schema.json").read_text())["$defs"]


def check(value, method, kinds):
    [name] = [key for key, it in DEFINITIONS.items() if it.get("x-method") == method and key.endswith(kinds)]
    jsonschema_rs.validate({"$defs": DEFINITIONS, "$ref": f"#/$defs/{name}"}, value)


class Editor:
    def __init__(self, process):
        self.process, self.ids = process, itertools.count()
        self.updates, self.asked, self.choice = [], [], "allow_once"
        self.call("initialize", protocolVersion=1)

    def send(self, **message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self.process.stdin.flush()

    def call(self, method, **params):
        self.updates.clear()
        self.send(id=(number := next(self.ids)), method=method, params=params)
        for message in map(json.loads, self.process.stdout):
            if "method" not in message:
                assert message["id"] == number
                if "error" not in message:
                    check(message["result"], method, "Response")
                return message.get("result", message.get("error"))
            if message["method"].startswith("$/"):
                continue
            check(message["params"], message["method"], ("Request", "Notification"))
            if "id" not in message:
                self.updates.append(message["params"]["update"])
                continue
            self.asked.append(message["params"])
            if not self.choice:
                self.send(method="session/cancel", params={"sessionId": params["sessionId"]})
            outcome = (
                {"outcome": "selected", "optionId": self.choice} if self.choice else {"outcome": "cancelled"}
            )
            self.send(id=message["id"], result={"outcome": outcome})
        raise AssertionError(self.process.stderr.read())

    def new(self, **params):
        self.made = self.call("session/new", **{"cwd": str(Path.cwd()), "mcpServers": [], **params})
        self.id = self.made["sessionId"]
        return self

    def prompt(self, text, *blocks):
        return self.call(
            "session/prompt", sessionId=self.id, prompt=[*blocks, {"type": "text", "text": text}]
        )

    def of(self, kind):
        return [update for update in self.updates if update["sessionUpdate"] == kind]

    def said(self, kind="agent_message_chunk"):
        return "".join(update["content"]["text"] for update in self.of(kind))


def test_acpx_drives_a_real_agent(environ, work):
    install("claude")
    agent = shlex.join([*SANDLOT, "acp", "-a", "claude", "--endpoint", "scripted"])
    command = [
        shutil.which("node"),
        MODULES / "acpx/dist/cli.js",
        "--agent",
        agent,
        "--approve-all",
        "--format",
        "json",
    ]
    done = subprocess.run(
        [*command, "exec", "RUN touch made\nSAY finished"], env=environ, capture_output=True, text=True
    )
    assert done.returncode == 0 and (work / "made").exists(), done
    sent = [
        it
        for it in map(json.loads, done.stdout.splitlines())
        if it.get("method", "") in ("session/update", "session/request_permission")
    ]
    for message in sent:
        check(message["params"], message["method"], ("Request", "Notification"))
    assert len({it["method"] for it in sent}) == 2 and "end_turn" in done.stdout


def test_diffs_plans_questions_denials_cancels_and_failures(spawn, work):
    editor = Editor(spawn("acp", "-a", FAKE)).new()
    assert editor.prompt("THINK hm\nTODO\nWRITE a.txt hello\nSAY done") == {"stopReason": "end_turn"}
    [diff] = editor.asked[0]["toolCall"]["content"]
    assert (diff["path"], diff["oldText"], diff["newText"].strip()) == (str(work / "a.txt"), None, "hello")
    assert editor.of("plan")[-1]["entries"][0]["status"] == "completed"
    assert editor.of("tool_call_update")[-1]["status"] == "completed"
    assert (editor.said()[-4:], editor.said("agent_thought_chunk"), editor.of("user_message_chunk")) == (
        "done",
        "hm",
        [],
    )

    editor.choice = "2"
    editor.prompt("ASK\nPERMIT touch refused")
    assert "blue" in editor.said() and "denied" in editor.said()
    editor.choice = None
    assert editor.prompt("PERMIT touch cancelled\nHANG") == {"stopReason": "cancelled"}
    assert [path.name for path in work.iterdir()] == ["a.txt"]
    assert "no luck" in editor.prompt("FAIL 400 no luck")["message"]
    assert editor.prompt("hi", {"type": "audio", "data": "", "mimeType": "audio/wav"})["code"] == -32602
    assert editor.call("session/prompt", sessionId="other", prompt=[])["code"] == -32002
    assert editor.call("session/prompt", sessionId=1)["code"] == -32602
    assert editor.call("nonsense")["code"] == -32601


def test_images_resources_models_modes_and_the_editors_servers(spawn, server, work):
    install("claude")
    key = {"name": "API_KEY", "value": "a-key-that-the-editor-holds"}
    servers = [{"name": "my tools", "command": "true", "args": [], "env": [key]}]
    editor = Editor(spawn("acp", "-a", "claude", "--endpoint", "scripted")).new(mcpServers=servers)
    assert len(editor.made["models"]["availableModels"]) > 1
    editor.call("session/set_model", sessionId=editor.id, modelId="claude-opus-4-5")
    editor.prompt(
        "\nMODEL",
        {"type": "image", "mimeType": "image/png", "data": base64.b64encode(PNG).decode()},
        {"type": "resource", "resource": {"uri": (work / "a b.py").as_uri(), "text": "unsaved = 1"}},
        {"type": "resource_link", "name": "c", "uri": (work / "c.py").as_uri()},
    )
    assert "claude-opus-4-5" in editor.said()
    session = server.driver(editor.id)
    [turn] = session.call("ListTurns").turns
    assert "unsaved = 1" in turn.prompt and "a b.py c.py" in turn.prompt
    assert turn.attachments[0].media_type == "image/png" and key["value"] not in str(session.get())

    changed = editor.call("session/set_config_option", sessionId=editor.id, configId="mode", value="plan")
    assert changed["configOptions"][0]["currentValue"] == "plan"
    editor.prompt("PLAN Do less.\nSAY ok")
    assert (
        "Do less." in str(editor.asked[-1])
        and editor.of("current_mode_update")[-1]["currentModeId"] == "default"
    )


@pytest.mark.usefixtures("alone")
def test_with_no_server_a_session_is_listed_and_loaded_later(spawn, work):
    first = Editor(spawn("acp", "-a", FAKE)).new()
    first.prompt("RUN echo out\nSAY remembered")
    first.process.stdin.close()
    assert first.process.wait() == 0

    editor = Editor(spawn("acp", "-a", FAKE))
    assert editor.call("session/list", cwd="/elsewhere") == {"sessions": []}
    [found] = editor.call("session/list", cwd=str(work))["sessions"]
    assert (found["sessionId"], found["title"]) == (first.id, "RUN echo out")
    editor.call("session/load", sessionId=first.id, cwd=str(work), mcpServers=[])
    assert (editor.said(), editor.said("user_message_chunk")) == (
        "remembered",
        "RUN echo out\nSAY remembered",
    )
    editor.id = first.id
    editor.prompt("RECALL")
    assert "SAY remembered" in editor.said()
