"""Envoy's life: starting, failing to start, dying, and ending with the server."""

import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import anyio
import httpx
import psutil
import pytest

from sandlot_server.config import Config, HttpConfig, TlsConfig
from sandlot_server.config.address import Address
from sandlot_server.errors import SandlotError
from sandlot_server.gateway.supervisor import find_envoy, run_gateway
from tests.gateway import upstream
from tests.support.processes import descendants, has_ended, naming
from tests.support.server import until

HOLD_GATEWAY = """
import sys
from tests.gateway.upstream import front
with front(serving=False) as running:
    print(running.run_dir, flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def short_dir():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def processes_of(run_dir):
    """The shell that holds Envoy, and Envoy."""
    found = naming(str(Path(run_dir) / "envoy.json"))
    return sorted(found, key=lambda process: process.name() == "envoy")


def is_healthy(front):
    try:
        return front.http.get("/healthz").is_success
    except httpx.TransportError:
        return False


def failure(listen="127.0.0.1:0", config=None):
    with pytest.raises(SandlotError) as raised, upstream.front(listen, config, serving=False):
        pass
    return raised.value


def test_envoy_gets_no_variables_listens_once_and_ends_with_the_gateway(front, monkeypatch):
    monkeypatch.setenv("SANDLOT_TOKEN", "secret")
    with upstream.front() as second:
        assert is_healthy(front) and is_healthy(second)
        shell, envoy = processes_of(second.run_dir)
        assert set(envoy.environ()) <= {"PATH", "PWD", "SHLVL", "_"}
        listening = {c.laddr for c in envoy.net_connections("all") if c.status == psutil.CONN_LISTEN}
        assert listening == {("127.0.0.1", urlsplit(second.url).port)}
    assert not shell.is_running() and not envoy.is_running()


def test_a_dead_envoy_comes_back_on_the_same_port(front):
    _, envoy = processes_of(front.run_dir)
    envoy.kill()
    until(lambda: has_ended(envoy) and is_healthy(front))
    assert len(processes_of(front.run_dir)) == 2


def test_envoy_does_not_outlive_a_killed_server(short_dir, pytestconfig):
    with subprocess.Popen(
        [sys.executable, "-c", HOLD_GATEWAY],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=pytestconfig.rootpath,
        env={"TMPDIR": str(short_dir)},
        text=True,
    ) as server:
        shell, envoy = processes_of(server.stdout.readline().strip())
        server.kill()
    until(lambda: has_ended(shell) and has_ended(envoy))


def test_a_failure_in_the_server_passes_through_unwrapped(tmp_path):
    async def serve():
        listen = Address("127.0.0.1")
        async with run_gateway(
            listen=listen, upstream=Path("/none"), config=Config(), run_dir=tmp_path, required=True
        ):
            raise LookupError

    with pytest.raises(LookupError):
        anyio.run(serve)
    assert not processes_of(tmp_path)


def test_a_taken_port_is_a_clear_error(front):
    taken = urlsplit(front.url).netloc
    error = failure(taken)
    assert error.reason == "ADDRESS_IN_USE"
    assert taken in error.message and "--http" in error.message
    assert is_healthy(front)


def test_a_unix_socket_is_private_and_replaces_only_a_dead_one(short_dir):
    path = short_dir / "http.sock"
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(str(path))
    with upstream.front(f"unix:{path}") as front:
        assert (front.url, path.stat().st_mode & 0o777) == (f"unix:{path}", 0o600)
        assert failure(f"unix:{path}").reason == "ADDRESS_IN_USE"
        assert is_healthy(front)
    assert not path.exists()

    path.write_text("mine")
    assert failure(f"unix:{path}").reason == "ADDRESS_IN_USE"
    assert path.read_text() == "mine"
    assert failure(f"unix:{short_dir}/no/folder").reason == "BAD_ADDRESS"


def test_envoys_reason_for_not_starting_is_passed_on(tmp_path):
    error = failure(config=Config(tls=TlsConfig(tmp_path / "absent.pem", tmp_path / "absent.pem")))
    assert error.reason == "ENVOY_FAILED"
    assert "absent.pem" in error.message and "\n" not in error.message


@pytest.mark.parametrize(
    "http",
    [HttpConfig(allowed_origins=("app.example",)), HttpConfig(allowed_hosts=("https://app.example",))],
)
def test_an_entry_that_could_never_match_is_refused(http):
    error = failure(config=Config(http=http))
    assert error.reason == "BAD_CONFIG" and "app.example" in error.message


def test_path_comes_before_the_extra(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (tmp_path / "envoy").symlink_to(find_envoy())
    assert find_envoy() == tmp_path / "envoy"


def test_without_envoy_the_log_says_how_to_get_it(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "envoy", None)

    async def start(required):
        listen = Address("127.0.0.1")
        async with run_gateway(
            listen=listen, upstream=tmp_path, config=Config(), run_dir=tmp_path, required=required
        ) as url:
            return url

    assert anyio.run(start, False) is None
    assert "sandlot[http]" in caplog.messages[0]
    with pytest.raises(SandlotError, match=r"sandlot\[http\]"):
        anyio.run(start, True)


def test_a_killed_server_leaves_no_folder_however_long_its_tmpdir(start_server, tmp_path):
    (deep := tmp_path / ("x" * 100)).mkdir()
    server = start_server(http=True, env={"TMPDIR": str(deep)})
    words = {word for words in descendants(server.process.pid).values() for word in words}
    [config] = [Path(word) for word in words if word.endswith("envoy.json")]
    assert config.exists()
    server.stop(signal.SIGKILL)
    until(lambda: not config.parent.exists())
