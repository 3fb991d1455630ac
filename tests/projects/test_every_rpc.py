"""Every RPC of the protos, by every role, at its own project's things and at another's."""

import grpc
import pytest
from google.protobuf import message_factory
from google.protobuf.descriptor_pb2 import MethodOptions

from sandlot import v1 as pb
from sandlot_server.rpc.access import RULES
from tests.projects.conftest import new_project
from tests.support.http import methods

ROLES = ["VIEWER", "APPROVER", "DEVELOPER", "ADMIN", "main"]


def least_role(method):
    """From the roles' definitions, not from the server's table."""
    name, reads = method.name, method.GetOptions().idempotency_level == MethodOptions.NO_SIDE_EFFECTS
    if "Key" in name or "Audit" in name:
        return "ADMIN"
    if reads:
        return "DEVELOPER" if name == "ListModels" else "VIEWER"
    if name.endswith("Project"):
        return "main"
    if method.containing_service.name == "EnvironmentService":
        return "ADMIN"
    return "APPROVER" if name.startswith(("Resolve", "Answer")) else "DEVELOPER"


def request_for(method, project, prefix=""):
    """Gives it and whether it names anything. All that exists is called `thing`."""
    request = message_factory.GetMessageClass(method.input_type)()
    named = {name: prefix + "thing" for name in ("session_id", "sandbox_id") if hasattr(request, name)}
    if not named and hasattr(request, "id") and method.name != "ImportSession":
        named["id"] = project if method.name.endswith("Project") else prefix + "thing"
    for name, value in named.items():
        setattr(request, name, value)
    return request, bool(named)


def call(stub, method, request):
    """The status, and the first reply."""
    try:
        reply = getattr(stub, method.name)(iter([request]) if method.client_streaming else request)
        if method.server_streaming:
            stream, reply = reply, next(reply, None)
            stream.cancel()
        return "OK", reply
    except grpc.RpcError as error:
        is_for_rights = error.code().name == "PERMISSION_DENIED" and "needs" in error.details()
        return "REFUSED" if is_for_rights else error.code().name, error.details()


def furnish(server, project):
    owner = server.seen_with(server.token, project)
    owner.stub.CreateSandbox(pb.CreateSandboxRequest(sandbox={"id": "thing"}))
    owner.stub.CreateEnvironment(
        pb.CreateEnvironmentRequest(environment={"id": "thing", "git_url": "https://git.example/a"})
    )
    server.as_key(project, id="thing")
    session = owner.session(id="thing", profile="helper", labels={"of": "thing"})
    session.call("MarkTurn", turn_id=session.run("USAGE 5 5\nSAY thing", id="thing").turn.id)
    session.wait_for("permission_requested", turn=session.start("PERMIT thing"))
    return session


def test_the_table_has_a_row_for_each_rpc():
    assert RULES.keys() == methods().keys()


@pytest.mark.parametrize("role", ROLES[:-1])
def test_a_role_has_its_rights_and_no_more(server, role):
    project = new_project(server)
    stub = server.as_key(project, role).stub
    for method in methods().values():
        status, _ = call(stub, method, request_for(method, project)[0])
        assert (status == "REFUSED") == (ROLES.index(role) < ROLES.index(least_role(method))), method.name
        assert status != "INTERNAL", method.name


def test_nothing_of_another_project_can_be_reached_or_seen(pair):
    theirs = new_project(pair[0], git=["all"])
    session = furnish(pair[0], theirs)
    before = session.get()
    strangers = [pair[1].as_key(new_project(pair[1]), role) for role in ROLES[:-1]]
    for stranger in (*strangers, pair[1].as_key("default", "ADMIN")):
        for method in methods().values():
            for prefix in ("", f"{theirs}~"):
                request, names_it = request_for(method, theirs, prefix)
                if names_it or method.GetOptions().idempotency_level:
                    status, reply = call(stranger.stub, method, request)
                    assert not names_it or status in ("NOT_FOUND", "REFUSED"), (method.name, reply)
                    assert status != "OK" or not ("thing" in str(reply) or theirs in str(reply)), method.name
        assert not stranger.stub.ListExamples(pb.ListExamplesRequest(profile_id="helper")).examples
    assert session.get() == before


def test_its_own_project_shows_no_scoped_id(pair):
    project = new_project(pair[0], git=["all"])
    furnish(pair[0], project)
    stub, found = pair[1].as_key(project, "ADMIN").stub, set()
    for method in methods().values():
        if method.GetOptions().idempotency_level:
            status, reply = call(stub, method, request_for(method, project)[0])
            assert f"{project}~" not in str(reply).replace(f"/{project}~", ""), method.name
            found |= {method.name} if status == "OK" and "thing" in str(reply) else set()
    assert found >= {
        "GetSession",
        "GetSandbox",
        "GetEnvironment",
        "ListSessions",
        "ListKeys",
        "ListInbox",
        "ListEvents",
    }
