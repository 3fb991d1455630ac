"""The served OpenAPI document is valid, and real replies through Envoy meet it."""

import copy
from contextlib import closing

import httpx
import openapi_spec_validator
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from sandlot import v1 as pb
from tests.support.http import http_rule, methods
from tests.support.server import FAKE, Server

pytestmark = pytest.mark.xdist_group("openapi")

CONFIG = """
[sandboxes]
allowed = ["host"]
workspace_roots = []

[profiles.helper]
agent = "fake"
"""
CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]
CALLS = [name for name, method in methods().items() if http_rule(method)]
# Made-up text must never be run, and a watch must end.
FIXED = {
    "CreateSession": {"body": {"agent": FAKE}},
    "Exec": {"body": {"command": "true", "env": {}}},
    "StartProcess": {"body": {"command": "true", "argv": [], "env": {}}},
    "WatchEvents": {"query": {"turnId": "turn"}},
}


@pytest.fixture(scope="module")
def front():
    with closing(Server(CONFIG, http=True)) as server:
        server.start()
        server.document = httpx.get(f"{server.http_url}/openapi.json").json()
        server.schema = schemathesis.openapi.from_dict(server.document)
        server.full = server.session(labels={"kind": "full"})
        prompt = "THINK hm\nTODO\nPERMIT true\nWRITE file text\nAGENT SAY hi\nGARBAGE\nUSAGE 3 2 1 0.5\nASK"
        turn = server.full.start(prompt, id="turn")
        for event in server.full.watch(turn_id=turn.id):
            if event.HasField("permission_requested"):
                server.full.resolve(event.permission_requested, "ALLOW_ONCE")
            elif event.HasField("question_asked"):
                server.full.call("AnswerQuestion", id=event.question_asked.id, answers=[{"choices": ["red"]}])
        yield server


def ids_for(front, name):
    """Reads get a session with every kind of event. Commands get one whose agent has just exited."""
    reads = http_rule(methods()[name])[0] == "GET"
    session = front.full if reads else front.session(env={"ACP_AGENT": "die"})
    if not reads:
        session.run("SAY nothing", id="turn")
    sandbox_id = session.get().sandbox_id
    process = pb.Process(id="process", command="echo out; echo err >&2")
    front.stub.StartProcess(pb.StartProcessRequest(sandbox_id=sandbox_id, process=process))
    ids = {"sessionId": session.id, "sandboxId": sandbox_id, "agentId": FAKE, "profileId": "helper"}
    return ids | {"turnId": "turn", "processId": "process"}


def test_the_document_is_valid_and_has_every_call(front):
    openapi_spec_validator.validate(front.document)
    operations = [operation for path in front.document["paths"].values() for operation in path.values()]
    assert sorted(operation["operationId"] for operation in operations) == sorted([*CALLS, "CheckHealth"])


def test_a_reply_that_departs_from_the_document_is_noticed(front):
    changed = copy.deepcopy(front.document)
    changed["components"]["schemas"]["Session"]["properties"]["lastSequence"] = {"type": "integer"}
    case = schemathesis.openapi.from_dict(changed).find_operation_by_id("ListSessions").Case()
    reply = case.call(front.http_url, headers={"authorization": f"Bearer {front.token}"})
    with pytest.raises(BaseExceptionGroup):
        case.validate_response(reply, checks=CHECKS)


def test_the_feed_which_never_ends_meets_the_document(front):
    case = front.schema.find_operation_by_id("WatchFeed").Case()
    headers = {"authorization": f"Bearer {front.token}"}
    with httpx.stream("GET", f"{front.http_url}/v1/feed:watch", headers=headers) as reply:
        batch = next(line for line in reply.iter_lines() if '"events"' in line)
    kind = {"content-type": [reply.headers["content-type"]]}
    one = schemathesis.Response(reply.status_code, kind, batch.encode(), reply.request, 0, False)
    case.validate_response(one, checks=CHECKS)


@pytest.mark.parametrize("name", [name for name in CALLS if name != "WatchFeed"])
@pytest.mark.slow
def test_replies_meet_the_document(front, name):
    ids = ids_for(front, name)

    @given(front.schema.find_operation_by_id(name).as_strategy())
    @settings(max_examples=8, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
    def check(case):
        case.path_parameters = {key: ids.get(key, "other") for key in case.path_parameters or {}}
        for part, values in FIXED.get(name, {}).items():
            made_up = getattr(case, part)
            setattr(case, part, made_up | values if isinstance(made_up, dict) else values)
        reply = case.call(front.http_url, headers={"authorization": f"Bearer {front.token}"})
        is_lines = methods()[name].server_streaming and reply.headers["content-type"] == ["application/json"]
        for body in reply.content.splitlines() if is_lines and reply.status_code == 200 else [reply.content]:
            one = schemathesis.Response(reply.status_code, reply.headers, body, reply.request, 0, False)
            case.validate_response(one, checks=CHECKS)

    check()
