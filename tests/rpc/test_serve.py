"""How the server starts, refuses to start, describes itself and stops."""

import codecs
import signal
import socket
from contextlib import closing

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

from sandlot import v1 as pb
from sandlot_server.cli.main import load
from sandlot_server.config import load_config
from sandlot_server.config.address import Address
from sandlot_server.errors import InvalidArgument, SandlotError
from tests.support.driver import refused, select
from tests.support.http import methods
from tests.support.server import Server

SERVICES = {method.containing_service.full_name for method in methods().values()}


@pytest.fixture
def unstarted():
    with closing(Server()) as server:
        yield server


def test_health_and_reflection_need_no_token(server):
    with grpc.insecure_channel(server.address) as channel:
        check = health_pb2_grpc.HealthStub(channel).Check
        for name in ("", *SERVICES):
            assert (
                check(health_pb2.HealthCheckRequest(service=name)).status
                == health_pb2.HealthCheckResponse.SERVING
            )
        reflection = ProtoReflectionDescriptorDatabase(channel)
        assert set(reflection.get_services()) > SERVICES
        assert reflection.FindFileContainingSymbol("sandlot.v1.Event").name == "sandlot/v1/event.proto"
    assert server.http_stub.client.get("/healthz", headers={"authorization": ""}).status_code == 200


def test_bytes_that_are_no_request_are_an_invalid_argument(server):
    with grpc.insecure_channel(server.address) as channel:
        call = channel.unary_unary("/sandlot.v1.AgentService/GetSession")
        with refused("INVALID_ARGUMENT", "MALFORMED_REQUEST"):
            call(b"\xff\xff", metadata=[("authorization", f"Bearer {server.token}")])
        with refused("UNAUTHENTICATED"):
            call(b"\xff\xff")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_clean_stop_pauses_turns_tells_watchers_and_keeps_the_queue(start_server, number):
    server = start_server(http=True)
    session = server.session()
    running, queued = session.start("SAY begun\nONCE HANG"), session.start("SAY queued")
    session.wait_for("item_delta")
    watchers = [server.driver(session.id, via).watch() for via in ("grpc", "http")]
    list(map(next, watchers))

    server.process.send_signal(number)
    for watcher in watchers:
        events = []
        with refused("UNAVAILABLE", "SHUTTING_DOWN"):
            events.extend(watcher)
        assert [notice.kind for notice in select(events, "notice")] == [pb.Notice.PAUSED]
    assert server.process.wait() == 0
    server.restart()
    assert (session.finish(running).outcome, session.finish(queued).text) == ("COMPLETED", "queued")


def test_a_taken_port_or_socket(server, unstarted):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        taken = f"127.0.0.1:{holder.getsockname()[1]}"
        for flag, address in (("--listen", taken), ("--http", taken), ("--listen", server.address)):
            message = unstarted.refusal(flag, address)
            assert address in message and "in use" in message and flag in message
    assert server.session().ask("SAY unharmed") == "unharmed"


def test_a_data_folder_or_a_store_in_use(server, unstarted):
    assert "in use by another server" in unstarted.refusal("--store", f"sqlite:{server.data_dir}/sandlot.db")
    assert "in use by another server" in unstarted.refusal("--data-dir", str(server.data_dir))
    assert server.session().ask("SAY unharmed") == "unharmed"


def test_a_misspelt_config_key(unstarted):
    unstarted.config = "[limits]\nmax_watcher = 1\n"
    assert "config.toml: unknown key limits.max_watcher. Did you mean max_watchers?" in unstarted.refusal()
    assert not unstarted.data_dir.exists()


@pytest.mark.parametrize(
    ("text", "saying"),
    [
        ("[limit]", "Did you mean limits?"),
        ("[limits]\nmax_watchers = 0", "limits.max_watchers"),
        ("[limits]\nidle_seconds = nan", "limits.idle_seconds"),
        ("[limits]\nmax_request_bytes = 4_000_000_000", "limits.max_request_bytes"),
        ("[agents.mine]\ncommand = 'one string'", "agents.mine.command: expected a list, got text"),
        ("[checkpoints]\nmax_seconds = 9_999_999", "checkpoints.max_seconds: expected a number <= 86400"),
        ("[limits]\nidle_seconds = inf", "limits.idle_seconds"),
        ("[tls]\ncert_file = 'a'", "key_file"),
        ("\n\n[limits", "not valid TOML"),
    ],
)
def test_other_mistakes_in_the_config_name_their_place(tmp_path, text, saying):
    (file := tmp_path / "config.toml").write_text(text)
    with pytest.raises(InvalidArgument, match=saying):
        load_config(file)


def test_a_tilde_is_expanded_as_a_shell_does_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SANDLOT_CONFIG", "~/config.toml")
    (tmp_path / "config.toml").write_text("[tls]\ncert_file = '~/a'\nkey_file = '~no-such-user/b'")
    tls = load_config(load("serve").make_context("serve", []).params["config"]).tls
    assert (tls.cert_file, tls.key_file) == (tmp_path / "a", tmp_path / "~no-such-user/b")
    assert Address.parse("unix:~/s").path == tmp_path / "s"


CONFIG = "# é\n[limits]\nmax_queued_turns = 7\n[agents.mine.env]\nLINES = '''a\nb'''\n"


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CONFIG.encode(),
        CONFIG.replace("\n", "\r\n").encode(),
        f"\n \n{CONFIG.replace('limits', 'Limits').replace('max_queued_', 'MAX-QUEUED-')}\n\n".encode(),
    ],
)
def test_a_config_as_editors_save_it_reads_like_a_clean_one(tmp_path, saved):
    (tmp_path / "saved.toml").write_bytes(saved)
    config = load_config(tmp_path / "saved.toml")
    assert (config.limits.max_queued_turns, config.agents["mine"].env) == (7, {"LINES": "a\nb"})


def test_a_config_in_another_encoding_is_refused_with_the_remedy(tmp_path):
    (tmp_path / "saved.toml").write_text(CONFIG, encoding="utf-16")
    with pytest.raises(SandlotError, match=r"line 1 is not UTF-8\. Save the file as UTF-8"):
        load_config(tmp_path / "saved.toml")
