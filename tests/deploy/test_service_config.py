"""deploy/service_config.json, on a real channel to a server whose first answer to each method fails."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health, health_pb2_grpc

from sandlot import v1 as pb
from tests.support.cluster import DEPLOY
from tests.support.driver import refused
from tests.support.server import Stubs


class FailsOnce(grpc.GenericRpcHandler):
    def __init__(self):
        self.calls = Counter()

    def service(self, details):
        def answer(_, context):
            self.calls[name := details.method.rpartition("/")[2]] += 1
            if self.calls[name] == 1:
                context.abort(grpc.StatusCode.UNAVAILABLE, "The replica is out of reach.")
            return b""

        return grpc.unary_unary_rpc_method_handler(answer) if "sandlot" in details.method else None


@pytest.fixture
def flaky():
    handler = FailsOnce()
    server = grpc.server(ThreadPoolExecutor(4), handlers=[handler])
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    options = [("grpc.service_config", (DEPLOY / "service_config.json").read_text())]
    with grpc.insecure_channel(f"127.0.0.1:{port}", options) as channel:
        yield Stubs(channel, None), handler.calls
    server.stop(0)


@pytest.mark.parametrize("method", ["GetSession", "StatFile", "ResolvePermissionRequest"])
def test_a_call_that_is_safe_to_repeat_is_retried(flaky, method):
    stub, calls = flaky
    getattr(stub, method)(getattr(pb, f"{method}Request")())
    assert calls == {method: 2}


@pytest.mark.parametrize("method", ["CreateSession", "CreateTurn", "SteerTurn", "Exec", "WriteProcessInput"])
def test_a_call_that_could_do_its_work_twice_is_not(flaky, method):
    stub, calls = flaky
    with refused("UNAVAILABLE"):
        getattr(stub, method)(getattr(pb, f"{method}Request")())
    assert calls == {method: 1}
