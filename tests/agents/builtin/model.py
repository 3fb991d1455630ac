"""A Chat Completions server that a function drives, for what the scripted model cannot say."""

import json
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Request:
    key: str
    messages: list
    effort: str | None

    @property
    def text(self):
        return json.dumps([message for message in self.messages if message["role"] != "system"])

    @property
    def results(self):
        """Of the tool calls since the last prompt."""
        last = max(at for at, message in enumerate(self.messages) if message["role"] == "user")
        return [message["content"] for message in self.messages[last:] if message["role"] == "tool"]


class Pieces(list):
    """Text that is streamed a piece at a time."""


class Model(ThreadingHTTPServer):
    """`reply` returns text, `Pieces`, a list of (tool, arguments), or (status, message)."""

    def __init__(self, reply=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.reply = reply
        self.requests = []
        self.finish_reason = "stop"
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.config = (
            f'[endpoints.own]\napi = "openai-chat"\nbase_url = "{self.url}"\napi_key_env = "MODEL_KEY"\n'
        )
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        key = self.headers["authorization"].removeprefix("Bearer ")
        request = Request(key, body["messages"], body.get("reasoning_effort"))
        self.server.requests.append(request)
        reply = self.server.reply(request)
        if isinstance(reply, tuple):
            return self._send(reply[0], "application/json", json.dumps({"error": {"message": reply[1]}}))
        *earlier, reply = reply if isinstance(reply, Pieces) else [reply]
        message = {"role": "assistant", "content": reply}
        if isinstance(reply, list):
            functions = ({"name": name, "arguments": json.dumps(arguments)} for name, arguments in reply)
            number = len(self.server.requests)
            message["content"], message["tool_calls"] = (
                None,
                [
                    {"index": at, "id": f"call_{number}_{at}", "type": "function", "function": function}
                    for at, function in enumerate(functions)
                ],
            )
        streams = body.get("stream")
        choice = {
            "index": 0,
            "finish_reason": self.server.finish_reason,
            "delta" if streams else "message": message,
        }
        usage = {"prompt_tokens": 10, "completion_tokens": 1, "total_tokens": 11}
        kind = "chat.completion.chunk" if streams else "chat.completion"
        head = {"id": "1", "object": kind, "created": 1, "model": "own"}
        whole = json.dumps(head | {"choices": [choice], "usage": usage})
        if streams:
            chunks = [
                json.dumps(head | {"choices": [{"index": 0, "delta": {"content": each}}]}) for each in earlier
            ]
            events = "".join(f"data: {each}\n\n" for each in [*chunks, whole, "[DONE]"])
            return self._send(200, "text/event-stream", events)
        return self._send(200, "application/json", whole)

    def _send(self, status, content_type, text):
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
