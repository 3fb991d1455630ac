import functools
import os
import signal
from contextlib import ExitStack, closing

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")
# Tests fork only to start programs. gRPC's fork handlers would start its threads in the child, and crash it.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"

from tests.support import hosted  # noqa: E402
from tests.support.hosted import places  # noqa: E402
from tests.support.postgres import run_postgres  # noqa: E402
from tests.support.redis import run_redis  # noqa: E402
from tests.support.server import Server, scripted_model  # noqa: E402

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")

# A shell starts a background job with SIGINT ignored, which the programs that tests interrupt would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--real-service",
        choices=[name for name in hosted.VENDORS if name != "kubernetes"],
        help="Run the sandbox conformance suite at this vendor, on the key in the environment.",
    )


@pytest.fixture(scope="session")
def stand_ins():
    with places.stand_ins() as get:
        yield get


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def _shared_server():
    with closing(Server(http=True)) as server:
        yield server.start()


@pytest.fixture
def server(_shared_server):
    """A server with the default settings and Envoy, which tests share. It starts each with no session."""
    if _shared_server.process.poll() is not None:
        _shared_server.restart()
    yield _shared_server
    try:
        _shared_server.check_and_clear()
    finally:
        print(_shared_server.log)
        (_shared_server.folder / "log").write_text("")
        del _shared_server.secrets[1:]


@pytest.fixture
def start_server():
    """Starts servers of the test's own. Like `server`, they check every session's log at the end."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(closing(Server(*args, **options))).start()


@pytest.fixture(scope="module")
def _module_servers():
    with ExitStack() as stack:
        yield functools.cache(lambda config: stack.enter_context(closing(Server(config))).start())


@pytest.fixture
def server_with(_module_servers):
    """A server for a config, which the tests of a module share. It starts each with no session."""
    used = []
    yield lambda config="": used.append(_module_servers(config)) or used[-1]
    for server in used:
        server.check_and_clear()


@pytest.fixture(scope="module")
def model_url():
    """The scripted model apart from any server, for an endpoint that takes a key."""
    with scripted_model() as url:
        yield url


@pytest.fixture(scope="session")
def postgres():
    """For system tests. Each takes a `new_database()` of its own."""
    with run_postgres(fsync=False) as running:
        yield running


@pytest.fixture
def redis(tmp_path_factory):
    with run_redis(tmp_path_factory.mktemp("redis")) as running:
        yield running
