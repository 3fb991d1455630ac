import ssl
from urllib.parse import urlsplit

import grpc
import httpx
import pytest

from sandlot import v1 as pb
from sandlot.v1.agent_service_pb2_grpc import AgentServiceStub
from sandlot_server.config import Config, TlsConfig
from tests.gateway import upstream
from tests.gateway.certificates import self_signed


def get(url, trusted, identity=None, **headers):
    context = ssl.create_default_context(cafile=trusted)
    if identity:
        context.load_cert_chain(*identity)
    return httpx.get(f"{url}/v1/agents", verify=context, headers=headers, trust_env=False)


def test_tls_serves_json_and_grpc_and_nothing_in_the_clear(tmp_path):
    cert, key = self_signed(tmp_path, "server")
    with upstream.front(config=Config(tls=TlsConfig(cert, key))) as front:
        plain = front.url.replace("https:", "http:")
        assert get(front.url, cert, origin=front.url).status_code == 200
        assert get(front.url, cert, origin=plain).status_code == 403
        with pytest.raises(httpx.TransportError):
            get(plain, cert)
        credentials = grpc.ssl_channel_credentials(cert.read_bytes())
        with grpc.secure_channel(urlsplit(front.url).netloc, credentials) as channel:
            AgentServiceStub(channel).ListAgents(pb.ListAgentsRequest(), timeout=30)
        assert len(front.upstream.calls) == 2


def test_mutual_tls_admits_only_the_trusted_client(tmp_path):
    (cert, key), friend, stranger = (self_signed(tmp_path, name) for name in ("server", "friend", "stranger"))
    with upstream.front(config=Config(tls=TlsConfig(cert, key, client_ca_file=friend[0]))) as front:
        for identity in (None, stranger):
            with pytest.raises(httpx.TransportError):
                get(front.url, cert, identity)
        assert get(front.url, cert, friend).status_code == 200
        assert len(front.upstream.calls) == 1
