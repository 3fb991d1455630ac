"""An HTTP server on loopback that keeps what is posted to it."""

import threading
from collections import namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

Post = namedtuple("Post", "path headers body status")


class Receiver:
    def __init__(self):
        self.posts = []
        self.status = lambda body: 200  # None: never answer
        self.reply_headers = {}
        self._closing = threading.Event()
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                status = receiver.status(body)
                receiver.posts.append(Post(self.path, dict(self.headers), body, status))
                if status is None:
                    receiver._closing.wait()
                    return
                self.send_response(status)
                self.send_header("location", "/elsewhere")
                self.send_header("content-length", "0")
                for name, value in receiver.reply_headers.items():
                    self.send_header(name, value)
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def accepted(self, path):
        return [post for post in list(self.posts) if post.path == path and post.status == 200]

    def close(self):
        self._closing.set()
        self._server.shutdown()
        self._server.server_close()
