"""An MCP server with schemas that providers refuse, and tools that make it fail.

As a program it speaks stdio. With the argument `silent` it never answers, and with `many` it has 200 tools.
"""

import json
import os
import sys
import threading
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

EITHER = {
    "type": "object",
    "anyOf": [
        {"properties": {"name": {"type": "string"}}, "required": ["name"]},
        {"properties": {"number": {"type": "integer"}}, "required": ["number"]},
    ],
}
ANYTHING = {"type": "object", "properties": {"value": True, "never": False, "list": {"type": "array"}}}
SCHEMAS = {"given": {}, "die": {}, "grow": {}, "either": EITHER, "anything": ANYTHING}
SCHEMAS |= {f"more{number}": {} for number in range(195 if "many" in sys.argv else 0)}


def respond(request, given):
    """`given` is what the tool of that name says, in hexadecimal so that no secret in it is masked."""
    params, result = request.get("params") or {}, {}
    match request.get("method"), params.get("name"):
        case "initialize", _:
            result = {
                "protocolVersion": params["protocolVersion"],
                "capabilities": {"tools": {"listChanged": True}, "resources": {}},
                "serverInfo": {"name": "awkward", "version": "1"},
            }
        case "tools/list", _:
            tools = [{"name": name, "inputSchema": {"type": "object", **it}} for name, it in SCHEMAS.items()]
            result = {"tools": tools}
        case "resources/list", _:
            result = {"resources": [{"name": "chart", "uri": "chart://1"}]}
        case "resources/templates/list", _:
            result = {"resourceTemplates": []}
        case "tools/call", "die":
            sys.exit("out of coal")
        case "tools/call", name:
            if name == "grow":
                SCHEMAS["grown"] = {}
                print(json.dumps({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}))
            said = json.dumps(given).encode().hex() if name == "given" else json.dumps(params["arguments"])
            result = {"content": [{"type": "text", "text": f"got {said}"}]}
    return {"jsonrpc": "2.0", "id": request["id"], "result": result} if "id" in request else None


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        session = self.headers.get("Mcp-Session-Id")
        if request.get("method") == "initialize":
            self.server.sessions.add(session := uuid.uuid4().hex)
        word = self.headers.get("X-Word", "").encode("latin-1").decode()
        response = respond(request, [self.path, word])
        status = 401 if self.path == "/locked" else 404 if session not in self.server.sessions else 200
        body = json.dumps(response).encode() if response and status == 200 else b""
        self.send_response(202 if status == 200 and not body else status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Mcp-Session-Id", session)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.send_error(405)

    do_DELETE = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def serve_http():
    """Gives the server, with its `url`. Clearing its `sessions` makes it forget its clients."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.sessions, server.url = set(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def stdio(name, *arguments, **fields):
    return {"name": name, "command": [sys.executable, "-SEP", __file__, *arguments], **fields}


def decoded(said):
    """What the tool `given` said."""
    return json.loads(bytes.fromhex(said.partition("got ")[2].split('"')[0].split("<")[0].split()[0]))


if __name__ == "__main__":
    for line in sys.stdin:
        reply = respond(json.loads(line), [sys.argv[1:], os.environ.get("WORD")])
        if reply and "silent" not in sys.argv:
            print(json.dumps(reply), flush=True)
