"""Create, prompt, approve, drop the connection, resume, finish: on a real agent, from any client."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.cutter import Cutter
from tests.support.server import install, until

AGENT = "codex"
# The command waits, so that the turn is sure to be running when the connection drops.
PROMPT = "SAY Before.\nRUN touch started; until [ -e go-on ]; do sleep 0.02; done\nSAY After."


@contextmanager
def dropped_in_mid_turn(server, workspace):
    """Gives a way to the server's HTTP port that is cut once the approved command runs."""

    def interfere():
        try:
            until((workspace / "started").exists)
            connections = cutter.connections
            cutter.cut()
        finally:
            (workspace / "go-on").touch()
        return connections

    install(AGENT)
    with Cutter(server.http_url) as cutter, ThreadPoolExecutor() as pool:
        before_the_cut = pool.submit(interfere)
        try:
            yield cutter
        except BaseException:
            (workspace / "started").touch()
            raise
        assert cutter.connections > before_the_cut.result(), "the client never had to reconnect"
