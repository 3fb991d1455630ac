import json
import threading
import time
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from sandlot import v1 as pb
from tests.projects.conftest import new_project
from tests.support.driver import refused

WHO = pb.GetCallerRequest()


def test_a_token_manages_keys_only_if_asked_for_by_one_who_may(server):
    project = new_project(server)
    admin, developer = server.as_key(project, "ADMIN"), server.as_key(project)

    def token_of(maker, **fields):
        return server.seen_with(maker.stub.CreateToken(pb.CreateTokenRequest(token=fields)).secret)

    assert len(token_of(admin, admin=True).stub.ListKeys(pb.ListKeysRequest()).keys) == 2
    with refused("PERMISSION_DENIED"):
        token_of(admin).stub.ListKeys(pb.ListKeysRequest())
    with refused("PERMISSION_DENIED", "TOKEN_SCOPE"):
        token_of(developer, admin=True)
    with refused("INVALID_ARGUMENT", "BAD_TOKEN_REQUEST"):
        token_of(admin, admin=True, read_only=True)


def test_a_revoked_key_takes_its_quiet_streams_and_its_tokens_along(pair):
    project = new_project(pair[0])
    team = pair[0].as_key(project, id="ci", name="CI")
    token = team.stub.CreateToken(pb.CreateTokenRequest(token={"name": "browser"}))
    views = [pair[1].seen_with(secret) for secret in (team.token, token.secret)]
    assert views[1].stub.GetCaller(WHO).name == "CI/browser"
    streams = [
        stub.WatchFeed(pb.WatchFeedRequest()) for view in views for stub in (view.stub, view.http_stub)
    ]
    assert all(next(stream).HasField("cursor") for stream in streams)
    pair[0].stub.DeleteKey(pb.DeleteKeyRequest(id="ci"))
    for stream in streams:
        with refused("UNAUTHENTICATED", "BAD_TOKEN"):
            next(stream)  # which is sooner than the next heartbeat
    pair[0].as_key(project, id="ci")
    for view in views:
        with refused("UNAUTHENTICATED", "BAD_TOKEN"):
            view.stub.GetCaller(WHO)


def test_keys_are_hashed_show_their_use_and_expire(server):
    project = new_project(server)
    admin = server.as_key(project, "ADMIN", id="boss")
    brief = admin.as_key("", "VIEWER", id="brief", ttl={"nanos": 1})
    with refused("UNAUTHENTICATED", "TOKEN_EXPIRED"):
        brief.stub.GetCaller(WHO)
    with refused("NOT_FOUND"):
        admin.as_key("default")
    with refused("ALREADY_EXISTS"):
        admin.as_key(project, id="brief")
    keys = admin.stub.ListKeys(pb.ListKeysRequest()).keys
    assert [(it.id, it.secret, it.HasField("last_use_time")) for it in keys] == [
        ("boss", "", True),
        ("brief", "", False),
    ]
    assert not any(admin.token.encode() in file.read_bytes() for file in server.data_dir.glob("sandlot.db*"))
    admin.stub.DeleteKey(pb.DeleteKeyRequest(id="brief"))
    entries = admin.stub.ListAuditEntries(pb.ListAuditEntriesRequest()).entries
    assert [(it.actor, it.action, it.key_id) for it in entries] == [
        ("main", "CreateProject", ""),
        ("main", "CreateKey", "boss"),
        ("boss", "CreateKey", "brief"),
        ("boss", "DeleteKey", "brief"),
    ]


def test_a_project_in_use_is_not_deleted_and_a_wrong_one_is_not_made(server):
    team = server.as_key(project := new_project(server, providers=["host"]))
    session = team.session()
    with refused("FAILED_PRECONDITION", "PROJECT_IN_USE"):
        server.stub.DeleteProject(pb.DeleteProjectRequest(id=project))
    session.call("DeleteSession")
    server.stub.DeleteProject(pb.DeleteProjectRequest(id=project))
    with refused("UNAUTHENTICATED"):
        team.stub.GetCaller(WHO)
    with refused("INVALID_ARGUMENT", saying="Did you mean scripted?"):
        new_project(server, endpoints=["scripte"])


@pytest.fixture
def issuer(tmp_path):
    """Gives the address of its keys, and a function that signs."""
    key = ec.generate_private_key(ec.SECP256R1())
    public = jwt.algorithms.ECAlgorithm.to_jwk(key.public_key(), as_dict=True)
    (tmp_path / "keys").write_text(json.dumps({"keys": [public | {"kid": "one"}]}))

    def sign(by=key, algorithm="ES256", **claims):
        usual = {"iss": "https://sso.example", "aud": "sandlot", "sub": "ada", "exp": time.time() + 600}
        return jwt.encode({k: v for k, v in (usual | claims).items() if v}, by, algorithm, {"kid": "one"})

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as web:
        threading.Thread(target=web.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{web.server_port}/keys", sign
        web.shutdown()


def test_a_jwt_maps_to_a_project_and_a_role(start_server, issuer):
    url, sign = issuer
    server = start_server(f"""
        [projects.search]
        [projects.ads]
        [jwt.sso]
        issuer = "https://sso.example"
        audience = "sandlot"
        jwks_url = "{url}"
        project_claim = "team"
        role_claim = "role"
        grants = [{{ claim = "groups", value = "leads", project = "search", role = "Admin" }}]
    """)

    def who(project="", **claims):
        caller = server.seen_with(sign(**claims), project).stub.GetCaller(WHO)
        return caller.name, caller.project, pb.Key.Role.Name(caller.role)

    assert who(team="ads", role="viewer") == ("jwt:ada", "ads", "VIEWER")
    assert who(team="search", role="viewer", groups=["x", "leads"]) == ("jwt:ada", "search", "ADMIN")
    assert who("ads", team="ads", role="developer", groups="leads")[1:] == ("ads", "DEVELOPER")
    with refused("PERMISSION_DENIED"):
        who(team="ads", role="main")
    with refused("NOT_FOUND"):
        who("ads", groups="leads")
    stranger = ec.generate_private_key(ec.SECP256R1())
    for wrong in (
        {"by": stranger},
        {"aud": "other"},
        {"iss": "other"},
        {"exp": 1},
        {"exp": 0},
        {"by": None, "algorithm": "none"},
        {"by": url * 2, "algorithm": "HS256"},
    ):
        with refused("UNAUTHENTICATED"):
            who(groups="leads", **wrong)
    with refused("FAILED_PRECONDITION", "FROM_CONFIG"):
        server.stub.UpdateProject(pb.UpdateProjectRequest(id="ads", project={"max_live_agents": 9}))
