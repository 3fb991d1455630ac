"""A TCP proxy on loopback that drops its connections on demand, as a network does.

with Cutter(server.http_url) as cutter:
    ...connect to cutter.url or cutter.address...
    cutter.cut()
"""

import socket
import socketserver
import threading
from contextlib import suppress


class Cutter(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, upstream):
        host, _, port = upstream.rpartition("//")[2].rpartition(":")
        self.connections = 0  # accepted so far
        self._upstream = host, int(port)
        self._open = set()
        super().__init__(("127.0.0.1", 0), None)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.url = f"http://{self.address}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def cut(self):
        for end in list(self._open):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def finish_request(self, client, _):
        self.connections += 1
        with suppress(OSError), socket.create_connection(self._upstream) as upstream:
            self._open |= {client, upstream}
            back = threading.Thread(target=_pump, args=(upstream, client), daemon=True)
            back.start()
            _pump(client, upstream)
            back.join()
            self._open -= {client, upstream}

    def __exit__(self, *_):
        self.shutdown()
        self.cut()
        self.server_close()


def _pump(source, target):
    with suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)
