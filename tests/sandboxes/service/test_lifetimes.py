"""Sandboxes as resources: their states, the sessions in them, and who may reach them."""

import signal
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf import message_factory

from sandlot import v1 as pb
from sandlot.v1 import sandbox_service_pb2
from tests.support.box import Box
from tests.support.driver import refused
from tests.support.sandboxes import Sleepers
from tests.support.server import DEFAULT_PROVIDER, until

METHODS = sandbox_service_pb2.DESCRIPTOR.services_by_name["SandboxService"].methods


def test_providers_say_what_works_and_what_to_do_about_the_rest(box):
    providers = {each.id: each for each in box.stub.ListProviders(pb.ListProvidersRequest()).providers}
    assert providers["host"].available and not providers["host"].isolates
    assert [name for name, provider in providers.items() if provider.is_default] == [DEFAULT_PROVIDER]
    assert not providers["docker"].available
    assert all(each.available or each.remedy for each in providers.values())


def test_sandboxes_are_created_listed_suspended_woken_and_deleted(server, via, tmp_path):
    boxes = [Box.create(server, via, id=name, workspace=str(tmp_path)) for name in ("b", "a", "c", "a")]
    box = boxes[0]
    with refused("ALREADY_EXISTS", "SANDBOX_EXISTS"):
        Box.create(server, via, id="a")
    first = box.stub.ListSandboxes(pb.ListSandboxesRequest(page_size=2))
    rest = box.stub.ListSandboxes(pb.ListSandboxesRequest(page_token=first.next_page_token))
    assert [each.id for each in (*first.sandboxes, *rest.sandboxes)] == ["a", "b", "c"]
    assert box.state == "RUNNING"
    assert box.call("SuspendSandbox").state == pb.Sandbox.SUSPENDED
    box.exec("echo kept > file")
    assert box.state == "RUNNING"
    box.call("DeleteSandbox")
    with refused("NOT_FOUND", "SANDBOX_NOT_FOUND"):
        box.exec("true")
    assert (tmp_path / "file").read_text() == "kept\n"


def test_suspending_ends_commands_and_keeps_what_processes_wrote(server):
    box, sleepers = Box.create(server), Sleepers()
    process = box.start("echo said; sleep 600")
    box.expect(process, b"said")
    with ThreadPoolExecutor() as pool:
        command = pool.submit(box.exec, sleepers.line)
        until(lambda: len(sleepers.alive()) == Sleepers.COUNT)
        box.call("SuspendSandbox")
        assert sleepers.alive() == []
        with refused("FAILED_PRECONDITION", "SANDBOX_SUSPENDED"):
            command.result()
    output = box.call("ReadProcessOutput", process_id=process)
    assert (output.chunks[0].data, output.ended.state) == (b"said\n", pb.Process.STOPPED)
    assert box.state == "SUSPENDED"


def test_a_new_sandbox_has_none_of_the_processes_of_an_old_one_with_its_id(server):
    box = Box.create(server, id="again")
    box.start("sleep 600")
    box.call("DeleteSandbox")
    assert not Box.create(server, id="again").call("ListProcesses").processes


def test_a_process_keeps_an_idle_sessions_sandbox_running_until_it_ends(start_server):
    server = start_server("[limits]\nidle_seconds = 0.3\n")
    session = server.session()
    box, alone = Box.of(server, session), Box.create(server)
    alone.exec("true")
    process = box.start("cat")
    session.wait_for_state("SUSPENDED")
    session.ask("SAY awake")
    session.call("SuspendSession")
    box.type(process, b"still here", close=True)
    assert box.finish(process)[-1].ended.exit_code == 0
    until(lambda: box.state == "SUSPENDED")
    box.write("file", b"wakes it")
    until(lambda: box.state == "SUSPENDED")
    assert alone.state == "RUNNING"


def test_a_command_that_ends_leaves_a_live_sessions_sandbox_running(start_server):
    server = start_server("[limits]\nidle_seconds = 0.1\n")
    session, other = server.session(), server.session()
    turn = session.start("PERMIT")
    session.wait_for("permission_requested")
    other.call("SuspendSession")
    for each in (session, other):
        Box.of(server, each).exec("true")
    until(lambda: Box.of(server, other).state == "SUSPENDED")
    assert session.finish(turn, "ALLOW_ONCE").outcome == "COMPLETED"


def test_deleting_a_session_ends_the_processes_of_its_sandbox(server):
    session, sleepers = server.session(), Sleepers()
    Box.of(server, session).start(sleepers.line)
    until(lambda: len(sleepers.alive()) == Sleepers.COUNT)
    session.call("DeleteSession")
    assert sleepers.alive() == []


def test_a_turn_keeps_its_sandbox_from_being_suspended_unless_by_force(server):
    box = Box.create(server)
    busy, idle = (server.session(sandbox_id=box.id) for _ in range(2))
    idle.ask("SAY hi")
    turn = busy.start("PERMIT")
    busy.wait_for("permission_requested")
    with refused("FAILED_PRECONDITION", "SANDBOX_BUSY", busy.id):
        box.call("SuspendSandbox")
    assert idle.get().state == pb.Session.IDLE
    assert box.call("SuspendSandbox", force=True).state == pb.Sandbox.SUSPENDED
    assert busy.finish(turn).outcome == "CANCELLED"
    assert (idle.get().state, idle.get().HasField("error")) == (pb.Session.SUSPENDED, False)
    assert idle.ask("SAY again") == "again"


@pytest.mark.parametrize("shared", [True, False])
def test_a_sandbox_with_sessions_is_deleted_only_by_force_and_with_them(server, shared):
    bystander = server.session()
    session = server.session(sandbox_id=Box.create(server).id if shared else "")
    box = Box.of(server, session)
    folder = box.folder
    with refused("FAILED_PRECONDITION", "SANDBOX_IN_USE", session.id):
        box.call("DeleteSandbox")
    box.call("DeleteSandbox", force=True)
    assert [each.id for each in server.stub.ListSessions(pb.ListSessionsRequest()).sessions] == [bystander.id]
    assert not folder.exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_after_a_restart_the_files_are_there_and_the_processes_are_gone(start_server, number):
    server, sleepers = start_server(), Sleepers()
    box = Box.create(server)
    box.write("file", b"kept")
    box.start(sleepers.line)
    until(lambda: len(sleepers.alive()) == Sleepers.COUNT)
    server.restart(number)
    assert (sleepers.alive(), box.state) == ([], "SUSPENDED")
    assert not box.call("ListProcesses").processes
    assert box.exec("cat file").stdout == "kept"


def allowed(server, sandbox_id, **scope):
    """The calls that such a token gets past the check on its rights."""
    stub = server.connect(server.stub.CreateToken(pb.CreateTokenRequest(token=scope)).secret)
    names = set()
    for method in METHODS:
        request = message_factory.GetMessageClass(method.input_type)()
        if "sandbox_id" in method.input_type.fields_by_name:
            request.sandbox_id = sandbox_id
        try:
            reply = getattr(stub, method.name)(iter([request]) if method.client_streaming else request)
            list(reply) if method.server_streaming else None
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.PERMISSION_DENIED:
                continue
        names.add(method.name)
    return names


def test_a_sessions_token_reads_its_own_sandbox_and_no_other(server):
    session, other, shared = server.session(), server.session(), Box.create(server)
    own, tenant = session.get().sandbox_id, server.session(sandbox_id=shared.id)
    reads = {each.name for each in METHODS if each.name.startswith(("List", "Get", "Stat", "Read", "Watch"))}
    reads.add("DownloadArchive")
    managing = {"CreateSandbox", "ListSandboxes", "SuspendSandbox", "DeleteSandbox"}
    assert allowed(server, own, session_id=session.id) == reads - managing
    assert allowed(server, own, session_id=session.id, read_only=True) == reads - managing
    assert allowed(server, own, read_only=True) == reads
    for sandbox_id in (other.get().sandbox_id, shared.id, "none"):
        assert allowed(server, sandbox_id, session_id=tenant.id) == {"ListProviders"}
