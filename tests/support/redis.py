"""A Redis of the test's own, on loopback."""

import socket
import subprocess
from contextlib import contextmanager

from tests.support.programs import find, free_port
from tests.support.server import until

DURABLE = {"appendonly": "yes", "appendfsync": "always", "save": "", "requirepass": "the-password-of-redis"}


class Redis:
    def __init__(self, folder, **settings):
        self._port = free_port()
        self.url = f"redis://:{DURABLE['requirepass']}@127.0.0.1:{self._port}/0"
        self._settings = DURABLE | {"bind": "127.0.0.1", "port": self._port, "dir": folder} | settings

    def start(self):
        flags = [
            part
            for name, value in self._settings.items()
            for part in (f"--{name.replace('_', '-')}", str(value))
        ]
        program = find("redis-server", "install the package redis-server")
        self._process = subprocess.Popen([program, *flags], env={}, stdout=subprocess.DEVNULL)
        until(lambda: self._process.poll() is not None or self._answers())
        assert self._process.poll() is None
        return self

    def kill(self):
        self._process.kill()
        self._process.wait()

    def _answers(self):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", self._port)):
                return False
            probe.sendall(f"AUTH {DURABLE['requirepass']}\r\nPING\r\n".encode())
            with probe.makefile() as replies:
                return replies.readline() + replies.readline() == "+OK\n+PONG\n"


@contextmanager
def run_redis(folder, **settings):
    redis = Redis(folder, **settings).start()
    try:
        yield redis
    finally:
        redis.kill()
