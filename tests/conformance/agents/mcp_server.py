"""An MCP server with one tool, `echo`, which adds the word that the server was given, backwards so that
it is not masked as a secret.

Run as a program it speaks stdio, and the word is the variable WORD. Over HTTP it is the header X-Word.
"""

import json
import os
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ECHO = {
    "name": "echo",
    "description": "Says the text back.",
    "inputSchema": {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]},
}


def respond(request, word):
    if "id" not in request:
        return None
    params = request.get("params") or {}
    match request["method"]:
        case "initialize":
            result = {
                "protocolVersion": params["protocolVersion"],
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "echo", "version": "1.0.0"},
            }
        case "ping":
            result = {}
        case "tools/list":
            result = {"tools": [ECHO]}
        case "tools/call":
            result = {"content": [{"type": "text", "text": f"{params['arguments']['text']} {word[::-1]}"}]}
        case _:
            return {"jsonrpc": "2.0", "id": request["id"], "error": {"code": -32601, "message": "No method"}}
    return {"jsonrpc": "2.0", "id": request["id"], "result": result}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        response = respond(request, self.headers.get("X-Word", ""))
        self._send(200 if response else 202, json.dumps(response).encode() if response else b"")

    def do_GET(self):
        self._send(405, b"")

    do_DELETE = do_GET

    def _send(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serve_http():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/mcp"
        finally:
            server.shutdown()


if __name__ == "__main__":
    for line in sys.stdin:
        if reply := respond(json.loads(line), os.environ.get("WORD", "")):
            print(json.dumps(reply), flush=True)
