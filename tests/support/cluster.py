"""Replicas on one database, and the balancer of deploy/compose in front of them."""

import json
import signal
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import grpc
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from sandlot_server.gateway.supervisor import find_envoy
from tests.support.driver import WAIT_SECONDS
from tests.support.postgres import PASSWORD
from tests.support.programs import free_port
from tests.support.server import SUPPORT, Server, until

DEPLOY = Path(__file__).parents[2] / "deploy"
SECRETS_KEY = "key-that-the-replicas-share"
LEASE_SECONDS = 5  # long enough for a busy machine
PORTABLE = "portable"  # the scripted ACP agent, with its state saved at each turn's end
AGENTS = f"""
[agents.{PORTABLE}]
protocol = "acp"
command = {json.dumps([sys.executable, "-SE", str(SUPPORT / "acp_agent.py")])}
state_paths = [".acp-agent"]
"""


def replica(url, config="", *, lease_seconds=LEASE_SECONDS, drain_seconds=60, env=None, **options):
    """Not started yet. `config` may begin with further keys of [replicas]."""
    config = (
        f"[replicas]\nlease_seconds = {lease_seconds}\ndrain_seconds = {drain_seconds}\n{config}\n{AGENTS}"
    )
    env = {"SANDLOT_STORE": url, "SANDLOT_SECRETS_KEY": SECRETS_KEY, **(env or {})}
    server = Server(config, env=env, **{"listen": "127.0.0.1:0", **options})
    server.secrets += [PASSWORD, SECRETS_KEY]
    return server


def is_serving(address, service=""):
    with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        with suppress(grpc.RpcError):
            request = health_pb2.HealthCheckRequest(service=service)
            reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=WAIT_SECONDS)
            return reply.status == reply.SERVING
        return False


class Cluster(ExitStack):
    """When it is closed, the first replica that is still running checks every session's log."""

    def __init__(self, postgres):
        super().__init__()
        self.url = postgres.new_database()
        self.replicas = []
        self._postgres = postgres

    def start(self, count, config="", **options):
        added = [self.enter_context(closing(replica(self.url, config, **options))) for _ in range(count)]
        self.replicas += added
        return [server.start() for server in added]

    def sql(self, statement):
        return (
            self._postgres.sql(f"SET search_path = sandlot; {statement}", self.url)
            .removeprefix("SET")
            .strip()
        )

    def owner(self, session_id):
        """The replica that holds a session's lease, if any."""
        address = self.sql(
            "SELECT address FROM sessions JOIN leases USING (sandbox) JOIN replicas ON name = holder "
            f"WHERE id = '{session_id}'"
        )
        return next((each for each in self.replicas if each.address == address), None)

    def pause(self, server):
        server.process.send_signal(signal.SIGSTOP)
        self.callback(server.process.send_signal, signal.SIGCONT)

    def balancer(self):
        """Returns its address. The replicas need `http=True`."""
        config = yaml.safe_load((DEPLOY / "compose/envoy.yaml").read_text())
        [listener], [cluster] = config["static_resources"].values()
        listener["address"] = _loopback(port := free_port())
        cluster["load_assignment"]["endpoints"][0]["lb_endpoints"] = [
            {"endpoint": {"address": _loopback(each.http_url.rpartition(":")[2])}} for each in self.replicas
        ]
        flags = ["--disable-hot-restart", "--concurrency", "1", "--log-level", "error", "--config-yaml"]
        envoy = subprocess.Popen([find_envoy(), *flags, json.dumps(config)], env={})
        self.callback(envoy.wait)
        self.callback(envoy.kill)
        until(lambda: envoy.poll() is not None or is_serving(f"127.0.0.1:{port}"))
        assert envoy.poll() is None
        return f"127.0.0.1:{port}"


def _loopback(port):
    return {"socket_address": {"address": "127.0.0.1", "port_value": int(port)}}
