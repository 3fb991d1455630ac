"""A scripted ACP v1 agent. Standard library only: run it as `python -SE acp_agent.py`.

It is one file, because an isolating sandbox is given only the files that an agent's command names.

A prompt's commands are the lines at its end, one a line, run in order; what Sandlot adds in <sandlot-...>
elements does not count. A prompt with none is echoed. Text with no tool call between is one message.
A turn that resumes goes on after the last tool call that has ended.

    SAY text / THINK text   one chunk
    FLOOD n [bytes]         n chunks at full speed, each "<index> " padded with x to 64 bytes
    PACE n per_second       n chunks, each "<index> <time.monotonic_ns()>;"
    BIG bytes               one chunk of that many x
    RUN command             runs it as a tool call, without asking
    PERMIT [command]        asks, runs it only if allowed, and says "allowed" or "denied".
                            Commands separated by " ;; " are asked for at once
    WRITE path text         asks with a diff, and writes the file only if allowed
    ASK [multi|text]        asks for a colour (red or blue), and says "answer <json>"
    TODO                    a plan of two steps, and then its update
    AGENT commands          a sub-agent runs them (separated by " ;; "); AGENT may be among them
    BACKGROUND commands     the same, but the turn does not wait for it
    LATER seconds command   runs it that much later, whatever has happened to the turn
    USAGE in out [cached] [usd]   adds to the turn's usage; `in` includes `cached`
    ONCE command            runs it, but not again in a turn that resumes
    SLEEP seconds / HANG    silent for that long / until cancelled
    AWAIT path              silent until that file exists, or until cancelled
    DEAF                    says "deaf", and then ignores cancel, SIGINT, SIGTERM and the end of its input
    SULK                    says "sulking", waits for a cancel, and answers it with an error
    FAIL [code] [message]   ends the turn with a JSON-RPC error; a code such as 401 is an HTTP status
    STOP reason             ends the turn with that stop reason
    DIE [code]              says "dying", writes "told to die" to stderr, and exits with 3
    CHILD                   starts a process in a session of its own, and says "child <pid> agent <pid>"
    PID                     says its pid
    GARBAGE [binary]        a line that is not JSON, or not UTF-8
    RAW line                that line, with $SESSION and $PROMPT replaced by the ids
    SPLIT text              one chunk, written a byte at a time
    REQUEST method json     sends that request, and says the response as JSON
    STDERR bytes            that much on stderr
    ENV [name]              says that variable, or all of them as JSON
    ECHO                    says the whole prompt
    RECALL                  says the session's earlier prompts, which it keeps under $HOME/.acp-agent
    SETTINGS                says its model, effort, mode, cwd, MCP servers and the prompt's images as JSON

ACP_AGENT in the environment holds words, separated by commas, that change how it starts:

    silent (no handshake), die (exit 3), garbage (a banner first), auth (wants a login), login (wants
    `authenticate`), v2 (speaks another version), refuse (no session), slow (starts once $ACP_AGENT_GATE
    exists), bare (no optional capability), amnesia (cannot find its sessions), resume (session/resume)
"""

import itertools
import json
import os
import re
import sys
import threading
import time
from pathlib import Path

QUIRKS = os.environ.get("ACP_AGENT", "").split(",")
MEMORY = Path(os.environ.get("HOME", "."), ".acp-agent")
CHOICES = {"model": ["small", "large"], "thought_level": ["low", "high"]}
OPTIONS = [
    {"optionId": kind, "name": kind, "kind": kind} for kind in ("allow_always", "allow_once", "reject_once")
]
COLOURS = {
    "": {"type": "string", "enum": ["red", "blue"]},
    "multi": {"type": "array", "items": {"type": "string", "enum": ["red", "blue"]}},
    "text": {"type": "string"},
}
BURST_BYTES = 32 * 1024

numbers = itertools.count(1)
output_lock = threading.RLock()
deaf = threading.Event()
responses = {}


def write(data):
    with output_lock:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def encode(**message):
    return json.dumps({"jsonrpc": "2.0", **message}, separators=(",", ":")).encode() + b"\n"


class Failure(Exception):
    """Its arguments are a JSON-RPC error's code and message."""


class Request:
    def __init__(self, method, params):
        self.id = f"request-{next(numbers)}"
        self.answered = threading.Event()
        self.response = {}
        responses[self.id] = self
        write(encode(id=self.id, method=method, params=params))

    def result(self):
        self.answered.wait()
        return self.response.get("result") or {"error": self.response.get("error")}

    def allowed(self):
        return self.result().get("outcome", {}).get("optionId") == "allow_once"


class Session:
    def __init__(self, session_id, params):
        self.id, self.cwd, self.mcp_servers = session_id, params["cwd"], params["mcpServers"]
        self.settings = {"model": "small", "thought_level": "low", "mode": "agent"}
        self.prompts, self.cost = [], 0
        self.cancelled = threading.Event()

    def load(self):
        try:
            self.prompts, self.cost = json.loads((MEMORY / self.id).read_text())
        except OSError:
            raise Failure(-32002, f"no session {self.id}") from None

    def save(self):
        if "bare" not in QUIRKS and "amnesia" not in QUIRKS:
            MEMORY.mkdir(parents=True, exist_ok=True)
            draft = MEMORY / f"{self.id}.{threading.get_ident()}"
            draft.write_text(json.dumps([self.prompts, self.cost]))
            draft.replace(MEMORY / self.id)

    def describe(self):
        options = [
            {"id": name, "name": name, "category": name, "type": "select"}
            | {"currentValue": self.settings[name], "options": [{"value": v, "name": v} for v in values]}
            for name, values in CHOICES.items()
        ]
        return {} if "bare" in QUIRKS else {"configOptions": options}


class Turn:
    """Each method in capitals is a command, and takes the rest of its line."""

    def __init__(self, session, request_id, blocks, speaker=None):
        self.session, self.request_id, self.blocks = session, request_id, blocks
        self.speaker = speaker or session.id
        self.text = "\n".join(block["text"] for block in blocks if block["type"] == "text")
        self.cancelled = session.cancelled
        self.result = {"stopReason": "end_turn"}
        self.head, self.tail = self.chunk("\0").split(b"\\u0000")

    def answer(self):
        self.session.prompts.append(self.text)
        self.session.save()
        typed = re.sub(r"(?s)<(sandlot-[\w-]+).*?</\1>", "", self.text)
        resumed = re.search(r"(?s)<sandlot-resume>.*?The task: (.*?)\n\nSo far:(.*)", self.text)
        lines = [line.strip() for line in (resumed[1] if resumed else typed).splitlines() if line.strip()]
        lines = list(itertools.takewhile(self.command, reversed(lines)))[::-1] or ["ECHO"]
        self.run(self.left_to_do(lines, resumed[2]) if resumed else lines)
        return self.result | ({"stopReason": "cancelled"} if self.cancelled.is_set() else {})

    def left_to_do(self, lines, record):
        ended = len(re.findall(r"(?m)^Tool call \((?!cancelled)", record))
        calls = [
            at
            for at, line in enumerate(lines)
            if line.split()[0] in ("RUN", "PERMIT", "WRITE", "AGENT", "BACKGROUND")
        ]
        done = calls[:ended]
        return [line for line in lines[done[-1] + 1 if done else 0 :] if not line.startswith("ONCE ")]

    def ONCE(self, line):
        self.run([line])

    def command(self, line):
        name = line.partition(" ")[0]
        return getattr(self, name, None) if name.isupper() else None

    def run(self, lines):
        for line in lines:
            if not self.cancelled.is_set():
                self.command(line)(line.partition(" ")[2])

    def encode_update(self, kind, /, **fields):
        params = {"sessionId": self.speaker, "update": {"sessionUpdate": kind, **fields}}
        return encode(method="session/update", params=params)

    def update(self, kind, /, **fields):
        write(self.encode_update(kind, **fields))

    def chunk(self, text, kind="agent_message_chunk"):
        return self.encode_update(kind, content={"type": "text", "text": text})

    def start_call(self, **fields):
        call = {"toolCallId": f"call-{next(numbers)}", "status": "pending", **fields}
        self.update("tool_call", **call)
        return call

    def start_command(self, command):
        return self.start_call(title=command, name="shell", kind="execute", rawInput={"command": command})

    def end_call(self, call, status, **fields):
        self.update("tool_call_update", toolCallId=call["toolCallId"], status=status, **fields)

    def execute(self, call):
        import subprocess

        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(call["title"], shell=True, cwd=self.session.cwd, **pipes)
        result = {"output": done.stdout.decode(errors="replace"), "exitCode": done.returncode}
        self.end_call(call, "completed", rawOutput=result)

    def ask(self, call):
        params = {"sessionId": self.speaker, "toolCall": call, "options": OPTIONS}
        return Request("session/request_permission", params)

    def if_allowed(self, call, request, act):
        if request.allowed():
            act(call)
        else:
            self.end_call(call, "failed")
        if not self.cancelled.is_set():
            self.SAY("allowed" if request.allowed() else "denied")

    def start_subagent(self, commands):
        child = Turn(self.session, self.request_id, self.blocks, f"subagent-{next(numbers)}")
        self.update("subagent_update", sessionId=child.speaker, title="helper", state={"state": "running"})

        def work():
            child.run(commands.split(" ;; "))
            self.update("subagent_update", sessionId=child.speaker, state={"state": "idle"})

        return in_thread(work)

    def SAY(self, text):
        write(self.chunk(text))

    def THINK(self, text):
        write(self.chunk(text, "agent_thought_chunk"))

    def FLOOD(self, arguments):
        count, size, *_ = map(int, f"{arguments} 64".split())
        head, tail = self.head, self.tail
        burst = BURST_BYTES // (len(head) + size + len(tail)) + 1
        for first in range(0, count, burst):
            if self.cancelled.is_set():
                break
            indexes = range(first, min(first + burst, count))
            write(head + (tail + head).join([(b"%d " % index).ljust(size, b"x") for index in indexes]) + tail)

    def PACE(self, arguments):
        count, rate = arguments.split()
        began = time.monotonic()
        for index in range(int(count)):
            if self.cancelled.wait(began + index / float(rate) - time.monotonic()):
                break
            write(b"%s%d %d;%s" % (self.head, index, time.monotonic_ns(), self.tail))

    def BIG(self, size):
        write(self.head + b"x" * int(size) + self.tail)

    def RUN(self, command):
        self.execute(self.start_command(command))

    def PERMIT(self, commands):
        calls = [self.start_command(command) for command in (commands or "true").split(" ;; ")]
        for thread in [in_thread(self.if_allowed, call, self.ask(call), self.execute) for call in calls]:
            thread.join()

    def WRITE(self, arguments):
        name, _, content = arguments.partition(" ")
        path = Path(self.session.cwd, name)
        before = path.read_text() if path.exists() else None
        diff = {"type": "diff", "path": str(path), "oldText": before, "newText": content + "\n"}

        def save(call):
            path.write_text(content + "\n")
            self.end_call(call, "completed")

        call = self.start_call(title=f"Write {name}", name="write", kind="edit", content=[diff])
        self.if_allowed(call, self.ask(call), save)

    def ASK(self, style):
        schema = {"type": "object", "properties": {"colour": COLOURS[style]}}
        form = {"mode": "form", "message": "Which colour?", "requestedSchema": schema}
        result = Request("elicitation/create", {"sessionId": self.speaker, **form}).result()
        if not self.cancelled.is_set():
            self.SAY("answer " + json.dumps(result["content"]["colour"] if "content" in result else None))

    def TODO(self, _):
        for first, second in ("in_progress", "pending"), ("completed", "in_progress"):
            entries = [{"content": "first", "status": first}, {"content": "second", "status": second}]
            self.update("plan", entries=[entry | {"priority": "medium"} for entry in entries])

    def AGENT(self, commands):
        self.start_subagent(commands).join()

    def BACKGROUND(self, commands):
        self.start_subagent(commands)

    def LATER(self, arguments):
        seconds, _, line = arguments.partition(" ")
        in_thread(lambda: (time.sleep(float(seconds)), self.command(line)(line.partition(" ")[2])))

    def USAGE(self, arguments):
        sent, made, cached, cost, *_ = f"{arguments} 0 0".split()
        usage = self.result.setdefault("usage", {})
        counts = {"inputTokens": int(sent), "outputTokens": int(made), "cachedReadTokens": int(cached)}
        for name, count in (counts | {"totalTokens": int(sent) + int(made)}).items():
            usage[name] = usage.get(name, 0) + count
        if float(cost):
            self.session.cost += float(cost)
            self.session.save()
            total = {"amount": self.session.cost, "currency": "USD"}
            self.update("usage_update", used=int(sent), size=100_000, cost=total)

    def SLEEP(self, seconds):
        self.cancelled.wait(float(seconds))

    def HANG(self, _):
        self.cancelled.wait()

    def AWAIT(self, path):
        while not Path(self.session.cwd, path).exists() and not self.cancelled.wait(0.01):
            pass

    def DEAF(self, _):
        deaf.set()
        self.SAY("deaf")
        time.sleep(600)

    def SULK(self, _):
        self.SAY("sulking")
        self.cancelled.wait()
        raise Failure(-32603, "The request was aborted")

    def FAIL(self, arguments):
        code, _, message = (arguments or "-32603").partition(" ")
        raise Failure(int(code), message or f"told to fail with {code}")

    def STOP(self, reason):
        self.result["stopReason"] = reason

    def DIE(self, code):
        self.SAY("dying")
        die(int(code or 3))

    def CHILD(self, _):
        import subprocess

        # It keeps the agent's stdout and stderr open, as a careless shell command does.
        child = subprocess.Popen(["sleep", "600"], stdin=subprocess.DEVNULL, start_new_session=True)
        self.SAY(f"child {child.pid} agent {os.getpid()}")

    def PID(self, _):
        self.SAY(str(os.getpid()))

    def GARBAGE(self, style):
        write(b"\xff\xfe is not UTF-8\n" if style == "binary" else b"this is not JSON\n")

    def RAW(self, line):
        line = line.replace("$SESSION", self.speaker).replace("$PROMPT", json.dumps(self.request_id))
        write(line.encode() + b"\n")

    def SPLIT(self, text):
        with output_lock:
            for byte in self.head + json.dumps(text, ensure_ascii=False)[1:-1].encode() + self.tail:
                write(bytes([byte]))
                time.sleep(0.001)

    def REQUEST(self, arguments):
        method, _, params = arguments.partition(" ")
        self.SAY(json.dumps(Request(method, json.loads(params or "{}")).result()))

    def STDERR(self, size):
        print("e" * int(size), file=sys.stderr, flush=True)

    def ENV(self, name):
        self.SAY(os.environ.get(name, "unset") if name else json.dumps(dict(os.environ)))

    def ECHO(self, _):
        self.SAY(self.text)

    def RECALL(self, _):
        self.SAY("\n".join(self.session.prompts[:-1]) or "nothing")

    def SETTINGS(self, _):
        session = self.session
        images = [block["mimeType"] for block in self.blocks if block["type"] == "image"]
        settings = {"cwd": session.cwd, "mcp_servers": session.mcp_servers, "images": images}
        settings |= {"effort" if name == "thought_level" else name: v for name, v in session.settings.items()}
        self.SAY(json.dumps(settings))


def in_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def die(code):
    print("told to die", file=sys.stderr, flush=True)
    os._exit(code)


def respond(request_id, function, *arguments):
    try:
        write(encode(id=request_id, result=function(*arguments)))
    except Failure as failure:
        write(encode(id=request_id, error={"code": failure.args[0], "message": failure.args[1]}))
    except Exception as error:  # a mistake in a test's script must not look like a silent agent
        write(encode(id=request_id, error={"code": -32603, "message": repr(error)}))


def capabilities():
    if "bare" in QUIRKS:
        return {}
    return {
        "loadSession": True,
        "promptCapabilities": {"image": True},
        "mcpCapabilities": {"http": True},
        "sessionCapabilities": {"resume": {}} if "resume" in QUIRKS else {},
    }


def serve(method, params, sessions):
    if method == "initialize":
        return {"protocolVersion": 2 if "v2" in QUIRKS else 1, "agentCapabilities": capabilities()}
    if method == "authenticate" and "login" in QUIRKS:
        QUIRKS.remove("login")
        return {}
    if "auth" in QUIRKS or "login" in QUIRKS:
        raise Failure(-32000, "Authentication required")
    if "refuse" in QUIRKS:
        raise Failure(-32603, "told to refuse")
    if method in ("session/new", "session/load", "session/resume"):
        session = Session(params.get("sessionId") or os.urandom(8).hex(), params)
        if method != "session/new":
            session.load()
        if method == "session/load":
            for prompt in session.prompts:
                Turn(session, None, []).SAY(f"replayed {prompt}")
        sessions[session.id] = session
        return {"sessionId": session.id, **session.describe()}
    if method in ("session/set_config_option", "session/set_mode"):
        session = sessions[params["sessionId"]]
        session.settings[params.get("configId", "mode")] = params.get("value") or params["modeId"]
        return session.describe()
    raise Failure(-32601, f"{method} is not supported")


def misbehave_at_start():
    if "die" in QUIRKS:
        die(3)
    if "garbage" in QUIRKS:
        write(b"Welcome to the scripted agent!\n")
    while "slow" in QUIRKS and not Path(os.environ["ACP_AGENT_GATE"]).exists():
        time.sleep(0.01)
    if "silent" in QUIRKS:
        time.sleep(600)


def main():
    import signal

    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda number, _: deaf.is_set() or os._exit(128 + number))
    misbehave_at_start()
    sessions = {}
    for line in sys.stdin.buffer:
        message = json.loads(line) if line.strip() else {}
        method, request_id, params = message.get("method"), message.get("id"), message.get("params") or {}
        if method is None:
            if request := responses.pop(request_id, None):
                request.response = message
                request.answered.set()
        elif method == "session/cancel":
            sessions[params["sessionId"]].cancelled.set()
        elif method == "session/prompt":
            session = sessions[params["sessionId"]]
            session.cancelled = threading.Event()
            in_thread(respond, request_id, Turn(session, request_id, params["prompt"]).answer)
        elif request_id is not None:
            respond(request_id, serve, method, params, sessions)
    if deaf.is_set():
        time.sleep(600)
    os._exit(0)


if __name__ == "__main__":
    main()
