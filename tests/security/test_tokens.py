"""Every RPC is tried with every kind of token. A new one counts as out of bounds until it is listed here."""

import base64
import json
import time
from contextlib import closing

import grpc
import pytest
from google.protobuf import message_factory

from sandlot import v1 as pb
from tests.support.driver import Driver, refused
from tests.support.http import http_rule, methods
from tests.support.server import Server

READING = ("Get", "List", "Watch", "Read", "Stat", "Export", "Download", "Preview")
ABOUT_NO_SESSION = {"ListAgents", "GetAgent", "ListProviders", "GetCaller"}
WITHIN_A_SESSION = """
    GetSession DeleteSession SuspendSession CompactSession ExportSession GetDiff GetPatch PreviewRewind
    CreateTurn RunTurn ListTurns GetTurn SteerTurn CancelTurn WatchEvents ListEvents ListItems GetContent
    ListPermissionRequests ResolvePermissionRequest ListQuestions AnswerQuestion
    ListToolRequests AnswerToolRequest
    GetSandbox ListProcesses GetProcess WatchProcessOutput ReadProcessOutput
    StatFile ListFiles ReadFile DownloadArchive
"""


def issue(server, **fields):
    return server.stub.CreateToken(pb.CreateTokenRequest(token=fields)).secret


def answer(stubs, method, **ids):
    """The status of a call that has nothing but the ids that it takes."""
    fields = {name: value for name, value in ids.items() if name in method.input_type.fields_by_name}
    request = message_factory.GetMessageClass(method.input_type)(**fields)
    try:
        reply = getattr(stubs, method.name)(iter([request]) if method.client_streaming else request)
        if method.server_streaming:
            next(reply, None)
            reply.cancel()
    except grpc.RpcError as error:
        assert error.code().name not in ("INTERNAL", "UNKNOWN", "UNIMPLEMENTED"), (
            method.name,
            error.details(),
        )
        return error.code().name
    return "OK"


def admitted(stubs, session):
    ids = {"session_id": session.id, "sandbox_id": session.get().sandbox_id}
    deletes_last = sorted(methods().values(), key=lambda method: method.name == "DeleteSession")
    return {method.name for method in deletes_last if answer(stubs, method, **ids) != "PERMISSION_DENIED"}


@pytest.mark.parametrize("token", [None, "wrong", "scoped.e30.", "token-of-the-test-serve"])
def test_no_call_works_without_a_good_token(server, token):
    stubs = server.connect(token)
    assert {answer(stubs, method) for method in methods().values()} == {"UNAUTHENTICATED"}


def test_no_http_route_works_without_a_token(server):
    for method in filter(http_rule, methods().values()):
        verb, template, _ = http_rule(method)
        path = template.replace("=**}", "}").replace("{", "").replace("}", "")
        response = server.http_stub.client.request(verb, path, headers={"authorization": ""})
        assert (response.status_code, response.json()["details"][0]["reason"]) == (401, "MISSING_TOKEN"), path


def test_a_read_only_token_reads_and_changes_nothing(server):
    session = server.session()
    before = session.wait_for_state("IDLE").last_sequence
    reading = {name for name in methods() if name.startswith(READING)} - {"ListModels"}  # it starts an agent
    reading -= {"ListKeys", "ListAuditEntries"}  # for an admin
    assert admitted(server.connect(issue(server, read_only=True)), session) == reading
    assert session.get().last_sequence == before


def test_a_session_token_reaches_its_session_and_no_other(server):
    own, other = server.session(), server.session()
    stubs = server.connect(issue(server, session_id=own.id))
    within = set(WITHIN_A_SESSION.split())
    assert admitted(stubs, other) == ABOUT_NO_SESSION
    both = server.connect(issue(server, session_id=own.id, read_only=True))
    assert admitted(both, own) == ABOUT_NO_SESSION | {name for name in within if name.startswith(READING)}
    assert admitted(stubs, own) == ABOUT_NO_SESSION | within


def test_a_session_token_does_not_reach_a_shared_sandbox(server):
    sandbox = server.stub.CreateSandbox(pb.CreateSandboxRequest())
    session = server.session(sandbox_id=sandbox.id)
    stubs = server.connect(issue(server, session_id=session.id))
    with refused("PERMISSION_DENIED", "TOKEN_SCOPE"):
        stubs.ListFiles(pb.ListFilesRequest(sandbox_id=sandbox.id))
    session.call("DeleteSession")
    server.stub.DeleteSandbox(pb.DeleteSandboxRequest(sandbox_id=sandbox.id))


def test_a_read_only_token_cannot_read_the_servers_keys_through_a_workspace(server):
    sandbox_id = server.session(cwd=server.folder, sandbox={"provider": "host"}).get().sandbox_id
    stubs = server.connect(issue(server, read_only=True))
    assert next(stubs.ReadFile(pb.ReadFileRequest(sandbox_id=sandbox_id, path="config.toml"))).data
    assert (server.folder / "data/secrets.key").exists()
    with refused("PERMISSION_DENIED"):
        next(stubs.ReadFile(pb.ReadFileRequest(sandbox_id=sandbox_id, path="data/secrets.key")))


def test_a_decision_is_logged_under_the_tokens_name(server):
    session = server.session()
    stubs = server.connect(issue(server, name="browser", session_id=session.id))
    [decision] = Driver(lambda: stubs, session.id).run("PERMIT", "DENY").all("permission_resolved")
    assert decision.decided_by == "browser"


def test_no_scoped_token_makes_another_or_can_be_widened(server):
    with refused("PERMISSION_DENIED", "TOKEN_SCOPE"):
        server.connect(issue(server)).CreateToken(pb.CreateTokenRequest())
    prefix, claims, signature = issue(server, read_only=True).split(".")
    widened = json.loads(base64.urlsafe_b64decode(claims + "==")) | {"read_only": False}
    claims = base64.urlsafe_b64encode(json.dumps(widened).encode()).decode().rstrip("=")
    with refused("UNAUTHENTICATED", "BAD_TOKEN"):
        server.connect(f"{prefix}.{claims}.{signature}").ListSessions(pb.ListSessionsRequest())


def test_an_expired_token_stops_calls_and_open_streams(server):
    session = server.session()
    token = server.stub.CreateToken(pb.CreateTokenRequest(token={"ttl": {"seconds": 3}}))
    stubs = server.connect(token.secret)
    stream = stubs.WatchEvents(pb.WatchEventsRequest(session_id=session.id))
    next(stream)
    time.sleep(max(0, token.expire_time.ToNanoseconds() / 1e9 - time.time()))
    session.ask("SAY too late")
    with refused("UNAUTHENTICATED", "TOKEN_EXPIRED"):
        assert not any(event.turn_id for batch in stream for event in batch.events)
    with refused("UNAUTHENTICATED", "TOKEN_EXPIRED"):
        stubs.ListSessions(pb.ListSessionsRequest())


@pytest.mark.parametrize(
    "fields", [{"ttl": {}}, {"ttl": {"seconds": -1}}, {"ttl": {"seconds": 31 * 86_400}}, {"name": "main"}]
)
def test_a_token_that_must_not_exist_is_refused(server, fields):
    with refused("INVALID_ARGUMENT", "BAD_TOKEN_REQUEST"):
        issue(server, **fields)


def test_the_made_token_is_private_and_changing_it_revokes_scoped_ones():
    with closing(Server()) as server:
        del server.env["SANDLOT_TOKEN"]
        file = server.start().data_dir / "token"
        server.token = file.read_text().strip()
        server.stub = server.connect(server.token)
        scoped = issue(server)
        assert server.token not in server.log
        assert server.data_dir.stat().st_mode & 0o777 == 0o700
        for name in ("token", "secrets.key", "sandlot.db", "sandlot.db-wal"):
            assert (server.data_dir / name).stat().st_mode & 0o777 == 0o600, name

        server.restart().connect(scoped).ListSessions(pb.ListSessionsRequest())
        file.write_bytes(b"\xef\xbb\xbfa-token-saved-by-an-editor\r\n")
        server.token = "a-token-saved-by-an-editor"
        with refused("UNAUTHENTICATED", "BAD_TOKEN"):
            server.restart().connect(scoped).ListSessions(pb.ListSessionsRequest())


def test_no_token_is_for_this_machine_alone():
    with closing(Server(flags=["--no-token"])) as server:
        assert "Drop one" in server.refusal()
        del server.env["SANDLOT_TOKEN"]
        # A data folder that cannot be made, so that nothing is bound even if the check were missing.
        for flags in (("--listen", "0.0.0.0:0"), ("--http", "[::]:0")):
            assert "--allow-anyone" in server.refusal(*flags, "--data-dir", "/dev/null/data")
            assert "data folder" in server.refusal(*flags, "--data-dir", "/dev/null/data", "--allow-anyone")

        server.token = None
        assert server.start().session().ask("SAY hi") == "hi"
        with refused("FAILED_PRECONDITION", "TOKENS_OFF"):
            issue(server)


def test_a_token_that_no_client_could_send_is_refused_at_start():
    with closing(Server()) as server:
        for token in ("pässword-of-the-server", "two\nlines-of-a-token"):
            message = server.refusal("--token", token)
            assert "ASCII" in message
            assert token not in message
