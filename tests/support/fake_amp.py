"""Stands in for Amp, which runs no turn without an account. Run it as `python -P fake_amp.py`.

It prints the messages that Amp documents, takes its replies from the scripted model's engine, and really runs
the permission delegate, the commands and MCP calls. The names of the tools are Amp's; the shape of
their results is a guess. Threads are kept in HOME.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import urllib.request
import uuid
from pathlib import Path

from sandlot_server.models import scripted
from sandlot_server.models.scripted import conversation as model
from sandlot_server.models.scripted.arrivals import Arrivals
from sandlot_server.models.scripted.directives import Script
from sandlot_server.models.scripted.engine import reply_to

CONFIG = Path.home() / ".config/amp"
USAGE = {
    "input_tokens": scripted.INPUT_TOKENS - scripted.CACHED_INPUT_TOKENS,
    "cache_read_input_tokens": scripted.CACHED_INPUT_TOKENS,
    "output_tokens": scripted.OUTPUT_TOKENS,
}
PARAMETERS = {
    "Bash": "cmd",
    "Read": "path",
    "create_file": "path content",
    "edit_file": "path old_str new_str",
    "Task": "description prompt",
    "skill": "name",
}


def expand(values):
    return {name: re.sub(r"\$\{(\w+)\}", lambda found: os.environ[found[1]], v) for name, v in values.items()}


def call_mcp(server, method, params):
    hello = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "amp", "version": "0"},
    }
    headers = expand(server["headers"])
    headers |= {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for message in (
        {"id": 1, "method": "initialize", "params": hello},
        {"method": "notifications/initialized"},
        {"id": 2, "method": method, "params": params},
    ):
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        with direct.open(urllib.request.Request(server["url"], body, headers)) as got:
            headers["Mcp-Session-Id"], reply = got.headers["Mcp-Session-Id"], got.read()
    return json.loads(reply.rpartition(b"data: ")[2])["result"]


class Amp:
    def __init__(self, thread, mode):
        self.thread, self.mode = thread, mode
        self.settings = json.loads(Path(os.environ["AMP_SETTINGS_FILE"]).read_text())
        self.tools = [
            model.Tool(name, {"properties": {parameter: {} for parameter in parameters.split()}})
            for name, parameters in PARAMETERS.items()
        ]
        servers = [{"name": name, "status": self.connect(name)} for name in self.settings["amp.mcpServers"]]
        names = [tool.name for tool in self.tools]
        self.emit("system", subtype="init", cwd=str(Path.cwd()), tools=names, mcp_servers=servers)

    def connect(self, name):
        try:
            tools = call_mcp(self.settings["amp.mcpServers"][name], "tools/list", {})["tools"]
        except OSError:
            return "failed"
        self.tools += [model.Tool(f"mcp__{name}__{tool['name']}") for tool in tools]
        return "connected"

    def emit(self, kind, **fields):
        print(json.dumps({"type": kind, "session_id": self.thread, **fields}), flush=True)

    def say(self, role, content, parent, **fields):
        self.emit(role, message={"role": role, "content": content, **fields}, parent_tool_use_id=parent)

    def converse(self, prompts, parent=None):
        self.say("user", [{"type": "text", "text": prompts[-1]}], parent)
        skills = [path.read_text().split("---")[1] for path in CONFIG.glob("skills/*/SKILL.md")]
        entries = [model.SystemText("\n".join([(CONFIG / "AGENTS.md").read_text(), *skills]))]
        entries += map(model.UserText, prompts)
        while True:
            reply = reply_to(model.Conversation("amp", entries, self.tools, self.mode), Script(), Arrivals())
            blocks = [to_block(block) for block in reply.blocks]
            last = blocks[-1]
            stop_reason = "tool_use" if last["type"] == "tool_use" else "end_turn"
            self.say("assistant", blocks, parent, stop_reason=stop_reason, usage=USAGE)
            if stop_reason == "end_turn":
                return last["text"]
            try:
                self.ask_delegate(last["name"], last["input"])
                text, failed = self.run_tool(last["name"], last["input"], last["id"]), False
            except OSError as error:
                text, failed = str(error), True
            result = {"type": "tool_result", "tool_use_id": last["id"], "content": text, "is_error": failed}
            self.say("user", [result], parent)
            entries.append(model.ToolResult(text))

    def ask_delegate(self, name, arguments):
        [rule] = self.settings["amp.permissions"]
        env = os.environ | {"AGENT": "amp", "AGENT_TOOL_NAME": name}
        done = subprocess.run(
            [rule["to"]], input=json.dumps(arguments), env=env, capture_output=True, text=True
        )
        if done.returncode:
            raise PermissionError(done.stderr.strip())

    def run_tool(self, name, arguments, call_id):
        match name.split("__"):
            case ["Bash"]:
                with tempfile.TemporaryFile("w+", errors="replace") as output:
                    streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
                    done = subprocess.run(["bash", "-c", arguments["cmd"]], **streams)
                    output.seek(0)
                    return json.dumps({"output": output.read(), "exitCode": done.returncode})
            case ["Read"]:
                return Path(arguments["path"]).read_text()
            case ["create_file"]:
                Path(arguments["path"]).parent.mkdir(parents=True, exist_ok=True)
                Path(arguments["path"]).write_text(arguments["content"])
                return "Created."
            case ["edit_file"]:
                path = Path(arguments["path"])
                path.write_text(path.read_text().replace(arguments["old_str"], arguments["new_str"], 1))
                return "Edited."
            case ["Task"]:
                return self.converse([arguments["prompt"]], call_id)
            case ["skill"]:
                return (CONFIG / "skills" / arguments["name"] / "SKILL.md").read_text()
            case ["mcp", server, tool]:
                params = {"name": tool, "arguments": arguments}
                return call_mcp(self.settings["amp.mcpServers"][server], "tools/call", params)["content"][0][
                    "text"
                ]
        raise FileNotFoundError(f"There is no tool {name}.")


def to_block(block):
    if isinstance(block, model.Call):
        return {
            "type": "tool_use",
            "id": f"TU-{uuid.uuid4()}",
            "name": block.tool.name,
            "input": block.arguments,
        }
    kind = "thinking" if isinstance(block, model.Thought) else "text"
    return {"type": kind, kind: "".join(block.deltas)}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("words", nargs="*")  # threads continue ID
    parser.add_argument("--mode", default="")
    options, _ = parser.parse_known_args()
    [request] = map(json.loads, sys.stdin)

    thread = options.words[2] if options.words else f"T-{uuid.uuid4()}"
    memory = Path.home() / f".{thread}.json"
    prompts = json.loads(memory.read_text()) if options.words else []
    prompts.append(request["message"]["content"][-1]["text"])
    memory.write_text(json.dumps(prompts))

    amp = Amp(thread, options.mode)
    try:
        amp.emit("result", subtype="success", is_error=False, result=amp.converse(prompts))
    except model.Failure as failure:
        error = f"{failure.status} {failure.message}"
        amp.emit("result", subtype="error_during_execution", is_error=True, error=error)
    except model.Refusal as refusal:
        amp.emit("result", subtype="error_during_execution", is_error=True, error=f"400 {refusal}")
    except model.Interruption:
        amp.say("assistant", [{"type": "text", "text": "Hanging"}], None)
        threading.Event().wait()


if __name__ == "__main__":
    main()
