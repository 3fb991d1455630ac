import base64
import json
from contextlib import closing

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from sandlot import v1 as pb
from sandlot_server.observability.webhooks.cursors import Cursor, NotCommitted
from sandlot_server.store.contract import Batch
from sandlot_server.store.sqlite import open_sqlite
from tests.observability.receiver import Receiver
from tests.support.cluster import Cluster
from tests.support.server import Server, until
from tests.tools.test_tool_requests import DOUBLE, Agent

SECRET, OLD_SECRET = (f"whsec_{base64.b64encode(letter * 32).decode()}" for letter in (b"n", b"o"))
ENV = {"HOOK_SECRET": f"{SECRET} {OLD_SECRET}"}


def hook(name, url, more=""):
    more += "\nmax_backoff_seconds = 0.05"
    return f'[webhooks.{name}]\nurl = "{url}/{name}"\nsecret_env = "HOOK_SECRET"\n{more}\n'


def received(receiver, name="all"):
    return [Webhook(SECRET).verify(post.body, post.headers) for post in receiver.accepted(f"/{name}")]


def turn_ids(receiver):
    return {message["data"]["turnId"] for message in received(receiver)}


def test_what_a_person_waits_for_is_signed_and_delivered(start_server, receiver):
    config = hook("all", receiver.url) + hook("ends", receiver.url, 'types = ["Turn.Ended"]')
    server = start_server(config, env=ENV)
    server.secrets.append(SECRET)
    session = server.session(labels={"ticket": "7"}, secrets={"KEY": "a-hidden-value"})
    turn = session.start("PERMIT true\nASK\nENV KEY")
    until(lambda: received(receiver))
    session.call(
        "ResolvePermissionRequest",
        decision="ALLOW_ONCE",
        id=received(receiver)[0]["data"]["event"]["permissionRequested"]["id"],
    )
    session.call("AnswerQuestion", id=session.wait_for("question_asked").id, decline=True)
    until(lambda: len(received(receiver)) == 3 and received(receiver, "ends"))

    messages = received(receiver)
    assert [each["type"] for each in messages] == ["permission.requested", "question.asked", "turn.ended"]
    assert received(receiver, "ends") == messages[2:]
    data = messages[2]["data"]
    assert (data["sessionId"], data["turnId"], data["labels"]) == (session.id, turn.id, {"ticket": "7"})
    assert data["event"]["turnEnded"]["stopReason"] == "COMPLETED"
    post = receiver.accepted("/all")[2]
    assert b"a-hidden-value" not in post.body
    Webhook(OLD_SECRET).verify(post.body, post.headers)
    with pytest.raises(WebhookVerificationError):
        Webhook(SECRET).verify(post.body.replace(b"COMPLETED", b"CANCELLED"), post.headers)

    allowed = server.session(permission_policy={"default_action": "ALLOW"}).run("PERMIT true").turn
    until(lambda: allowed.id in turn_ids(receiver))
    assert len(received(receiver)) == 4, "nobody is called for what the policy decides"


def test_a_call_of_the_callers_own_tool_is_delivered(start_server, receiver):
    session = start_server(hook("all", receiver.url), env=ENV).session(tools=[DOUBLE])
    Agent(session).call({"n": 1})
    [message] = until(lambda: [each for each in received(receiver) if each["type"] != "turn.ended"])
    assert (message["type"], message["data"]["event"]["toolRequested"]["name"]) == (
        "tool.requested",
        "double",
    )


@pytest.mark.parametrize(
    ("status", "headers"), [(410, {}), (429, {"retry-after": "600"}), (503, {"retry-after": "600"})]
)
def test_a_receiver_that_is_gone_or_asks_for_a_pause_is_left_alone(start_server, receiver, status, headers):
    with closing(Receiver()) as failing:
        server = start_server(hook("all", receiver.url) + hook("other", failing.url), env=ENV)
        receiver.status, receiver.reply_headers, failing.status = lambda _: status, headers, lambda _: 500
        turns = {server.session().run("SAY hi").turn.id for _ in range(2)}
        until(lambda: len(failing.posts) > 20)  # so long, it would have been tried again
    assert len(receiver.posts) == 1
    receiver.status = lambda _: 200
    server.restart()
    until(lambda: turn_ids(receiver) == turns)


def test_a_crash_loses_none_and_repeats_none_that_was_settled(start_server, receiver):
    server = start_server(hook("all", receiver.url), env=ENV)
    session, deleted = server.session(), server.session()
    settled = session.run("SAY first").turn
    until(lambda: settled.id in turn_ids(receiver))

    receiver.status = lambda _: 503
    waiting = [session.run("SAY more").turn.id, deleted.run("SAY private").turn.id]
    deleted.call("DeleteSession")
    cut = session.start("SAY started\nONCE HANG")
    session.wait_for("item_delta", turn=cut)
    until(lambda: len(receiver.posts) > 4)
    refused_ids = {post.headers["webhook-id"] for post in receiver.posts if post.status == 503}
    server.stop(9)
    receiver.status = lambda _: 200
    server.start()

    until(lambda: turn_ids(receiver) == {settled.id, *waiting, cut.id})
    by_turn = {each["data"]["turnId"]: each["data"] for each in received(receiver)}
    assert by_turn[cut.id]["event"]["turnEnded"]["stopReason"] == "COMPLETED"
    assert by_turn[waiting[1]] == {"sessionId": deleted.id, "turnId": waiting[1]}
    assert sum(settled.id.encode() in post.body for post in receiver.posts) == 1
    assert refused_ids < {post.headers["webhook-id"] for post in receiver.accepted("/all")}


@pytest.mark.system
def test_another_replica_delivers_what_a_dead_one_owed(postgres, receiver):
    with Cluster(postgres) as cluster:
        owner, heir = cluster.start(2, hook("all", receiver.url), env=ENV)
        session = heir.driver(owner.session().id)
        settled = session.run("SAY first").turn
        until(lambda: settled.id in turn_ids(receiver))
        receiver.status = lambda _: 503
        owed = session.run("SAY second").turn
        cut = session.start("SAY waiting.\nONCE HANG")
        session.wait_for("item_delta", turn=cut)
        until(lambda: len(receiver.posts) > 1)
        owner.stop(9)
        receiver.status = lambda _: 200
        until(lambda: turn_ids(receiver) == {settled.id, owed.id, cut.id})
        assert sum(settled.id.encode() in post.body for post in receiver.posts) == 1


def test_a_silent_receiver_or_a_refused_message_holds_up_nothing_else(start_server, receiver):
    with closing(Receiver()) as silent:
        silent.status = lambda _: None
        receiver.status = lambda body: 307 if b"poison" in body else 200
        server = start_server(
            hook("silent", silent.url, "timeout_seconds = 900") + hook("all", receiver.url), env=ENV
        )
        session = server.session()
        session.ask("SAY poison")
        later = {session.run("SAY fine").turn.id for _ in range(3)}
        until(lambda: turn_ids(receiver) == later and silent.posts)
        assert len(silent.posts) == 1
        assert {post.path for post in receiver.posts} == {"/all"}, "a redirect is not followed"


def test_a_receiver_that_times_out_is_tried_again_and_in_the_end_given_up(start_server, receiver):
    receiver.status = lambda _: None
    server = start_server(hook("all", receiver.url, "timeout_seconds = 0.1\ngive_up_hours = 0.0003"), env=ENV)
    server.session().ask("SAY hi")
    until(lambda: "a webhook was given up" in server.log)
    assert "TimeoutError" in server.log
    assert receiver.url not in server.log


def test_a_webhook_can_be_limited_to_projects(start_server, receiver):
    config = hook("all", receiver.url) + hook("one", receiver.url, 'projects = ["one"]') + "[projects.one]\n"
    server = start_server(config, env=ENV)
    server.session(id="T-1").ask("SAY default")
    server.as_key("one").session(id="T-1").ask("SAY one")
    until(lambda: len(received(receiver)) == 2 and received(receiver, "one"))
    [data] = [each["data"] for each in received(receiver, "one")]
    assert (data["project"], data["sessionId"], data["event"]["turnEnded"]["outputText"]) == (
        "one",
        "T-1",
        "one",
    )


@pytest.mark.anyio
async def test_an_event_that_was_never_committed_is_not_announced(tmp_path):
    def event(sequence, seconds, **payload):
        return pb.Event(session_id="s", sequence=sequence, time={"seconds": seconds}, **payload)

    cursor = Cursor.at("s", event(2, 2, turn_ended={"id": "t"}))
    async with open_sqlite(tmp_path / "db", survive_power_loss=False) as store:
        await store.append("s", Batch([event(1, 1, session_updated={"id": "s"})]))
        with pytest.raises(NotCommitted) as early:
            await cursor.body(store)
        await store.append("s", Batch([other := event(2, 3, turn_ended={"id": "t"})]))
        with pytest.raises(NotCommitted) as late:
            await cursor.body(store)
        assert (early.value.lost, late.value.lost) == (False, True)
        assert json.loads(await Cursor.at("s", other).body(store))["data"]["event"]["sequence"] == "2"


@pytest.mark.parametrize("env", [{}, {"HOOK_SECRET": "whsec_c2hvcnQ="}])
def test_a_missing_or_weak_secret_stops_the_server(receiver, env):
    with closing(Server(hook("all", receiver.url), env=env)) as server:
        with pytest.raises(AssertionError):
            server.start()
        assert "config.toml: webhooks.all.secret_env: it must name a variable" in server.log
