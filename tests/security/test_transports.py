"""TLS, mutual TLS and Unix sockets, on both ports of a real server."""

import ssl
from contextlib import closing

import grpc
import pytest

from sandlot import v1 as pb
from tests.gateway.certificates import self_signed
from tests.support.driver import refused
from tests.support.http import HttpStub
from tests.support.server import Server, Stubs

LIST = pb.ListSessionsRequest()


class TlsServer(Server):
    def __init__(self, own, client=None):
        config = f'[tls]\ncert_file = "{own[0]}"\nkey_file = "{own[1]}"\n'
        config += f'client_ca_file = "{client[0]}"\n' if client else ""
        super().__init__(config, http=True, listen="127.0.0.1:0")
        self._trusted, self._client = own[0], client

    def connect(self, token):
        return self.both_ports(token, self._client)[0]

    def both_ports(self, token, identity):
        context, pair = ssl.create_default_context(cafile=self._trusted), []
        if identity:
            context.load_cert_chain(*identity)
            pair = [file.read_bytes() for file in reversed(identity)]
        credentials = grpc.ssl_channel_credentials(self._trusted.read_bytes(), *pair)
        self._channels.append(grpc.secure_channel(self.address, credentials))
        return Stubs(self._channels[-1], token), HttpStub(self.http_url, token, verify=context)


def test_tls_serves_both_ports_and_nothing_in_the_clear(tmp_path):
    with closing(TlsServer(self_signed(tmp_path, "server"))) as server:
        assert server.start().session().ask("SAY hi") == "hi"
        for stubs in server.both_ports(server.token, None):
            assert len(stubs.ListSessions(LIST).sessions) == 1
        plain_http = HttpStub(server.http_url.replace("https:", "http:"), server.token)
        for stubs in (Server.connect(server, server.token), plain_http):
            with refused("UNAVAILABLE"):
                stubs.ListSessions(LIST)


def test_mutual_tls_takes_a_trusted_certificate_and_a_token(tmp_path):
    own, friend, stranger = (self_signed(tmp_path, name) for name in ("server", "friend", "stranger"))
    with closing(TlsServer(own, friend)) as server:
        server.start().session()
        for stubs in server.both_ports(server.token, friend):
            assert len(stubs.ListSessions(LIST).sessions) == 1
        for token, identity, code in [
            (server.token, None, "UNAVAILABLE"),
            (server.token, stranger, "UNAVAILABLE"),
            (None, friend, "UNAUTHENTICATED"),
        ]:
            for stubs in server.both_ports(token, identity):
                with refused(code):
                    stubs.ListSessions(LIST)


@pytest.mark.parametrize("mistake", ["another key", "no file"])
def test_tls_files_that_cannot_be_used_stop_the_start(tmp_path, mistake):
    key = self_signed(tmp_path, "other")[1] if mistake == "another key" else tmp_path / "missing"
    with closing(TlsServer((self_signed(tmp_path, "server")[0], key))) as server:
        assert "[tls]" in server.refusal()


def test_unix_sockets_are_closed_to_other_users_and_still_take_a_token():
    with closing(Server()) as server:
        server.flags = ["--http", f"unix:{server.folder}/http"]
        assert server.start().session(via="http").ask("SAY hi") == "hi"
        modes = [(server.folder / name).stat().st_mode & 0o777 for name in ("grpc", "http")]
        assert modes == [0o660, 0o600]
        for stubs in (server.connect(None), HttpStub(server.http_url)):
            with refused("UNAUTHENTICATED", "MISSING_TOKEN"):
                stubs.ListSessions(LIST)
