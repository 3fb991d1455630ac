"""Receives a signed webhook for a turn, and scrapes its metrics. Needs no key: the model is scripted.

pip install '.[telemetry]' standardwebhooks
"""

import base64
import os
import socket
import tempfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.request import urlopen

from standardwebhooks import Webhook

import sandlot

SECRET = "whsec_" + base64.b64encode(os.urandom(32)).decode()


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        message = Webhook(SECRET).verify(body, dict(self.headers))  # raises unless the server signed it
        print(message["type"], message["data"]["event"]["turnEnded"]["outputText"])
        self.send_response(204)
        self.end_headers()


with socket.create_server(("127.0.0.1", 0)) as free:
    metrics = f"127.0.0.1:{free.getsockname()[1]}"

with HTTPServer(("127.0.0.1", 0), Receiver) as receiver, tempfile.NamedTemporaryFile("w") as config:
    config.write(f"""
        telemetry.prometheus = "{metrics}"
        webhooks.demo = {{ url = "http://127.0.0.1:{receiver.server_port}", secret_env = "HOOK_SECRET" }}
    """)
    config.flush()
    with sandlot.embedded(config=config.name, env={**os.environ, "HOOK_SECRET": SECRET}) as client:
        client.create_session(agent="codex", endpoint="scripted").run("SAY Hello.")
        receiver.handle_request()
        for line in urlopen(f"http://{metrics}/metrics").read().decode().splitlines():
            if line.startswith("gen_ai_client_inference_usage"):
                print(line)
