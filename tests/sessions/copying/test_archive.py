import json
import random
from urllib.request import ProxyHandler, Request, build_opener

import grpc
import pytest

from sandlot import v1 as pb
from tests.sessions.copying.conftest import CONFIG
from tests.support.archives import download, pack, unpack, upload
from tests.support.driver import refused, select

SECRET = "open-sesame-1234"


@pytest.fixture
def session(server):
    session = server.session("keeper", secrets={"PASSWORD": SECRET})
    session.ask(f"SAY the password is {SECRET}", attachments=[{"name": "a.txt", "data": b"attached"}])
    session.ask("RUN echo $PASSWORD")
    return session


def traces(server):
    """All that an import could leave behind."""
    sessions = [each.id for each in server.stub.ListSessions(pb.ListSessionsRequest()).sessions]
    return sessions, sorted((server.data_dir / "sandboxes").iterdir())


def test_an_imported_session_has_the_same_log_and_real_memory(server, session):
    session.call("SuspendSession")
    archive, events = download(session), session.events()
    session.call("DeleteSession")
    moved = upload(server, archive)
    assert moved.id == session.id
    assert moved.events()[: len(events)] == events
    assert moved.content(select(events, "turn_ended")[0].attachments[0].content_id) == b"attached"
    assert moved.ask("RECALL").startswith("SAY the password is ***")
    assert select(moved.events(), "notice") == []


def test_an_import_remembers_a_turn_that_a_crash_cut(start_server):
    server = start_server(CONFIG)
    session = server.session("keeper")
    session.ask("SAY one")
    session.wait_for("item_delta", turn=(cut := session.start("SAY two\nONCE HANG")))
    server.restart()
    session.finish(cut)
    result = upload(server, download(session), id="moved").run("RECALL")
    assert "SAY one" in result.text and "SAY two" in result.text
    assert result.all("notice") == []


def test_no_secret_is_in_an_archive_and_an_import_can_bring_its_own(server, session):
    archive = download(session)
    members = unpack(archive, inflate=True)
    assert any(b"the password is" in data for name, data in members.items() if name.startswith("contents/"))
    assert [name for name, data in members.items() if SECRET.encode() in data] == []
    assert upload(server, archive, id="bare").ask("ENV PASSWORD") == "unset"
    assert (
        upload(server, archive, id="given", secrets={"PASSWORD": "another"}).ask("ENV PASSWORD") == "[masked]"
    )


def test_over_http_the_secrets_follow_the_import_and_no_agent_starts_without_them(start_server):
    server = start_server(CONFIG, http=True)
    tracker = {"name": "tracker", "command": ["true"], "env": {"KEY": "${PASSWORD}"}}
    archive = download(server.session("keeper", mcp_servers=[tracker], secrets={"PASSWORD": SECRET}))
    headers = {"Authorization": f"Bearer {server.token}", "Content-Type": "application/zip"}
    with build_opener(ProxyHandler({})).open(
        Request(f"{server.http_url}/v1/sessions:import?id=copy&trustSettings=true", archive, headers)
    ) as reply:
        copy = server.driver(json.load(reply)["id"], via="http")
    result = copy.run("SAY hello")
    assert result.outcome == "FAILED START_FAILED"
    assert "${PASSWORD}. Add that" in result.turn.error.message
    copy.update(secrets={"PASSWORD": SECRET})
    assert copy.ask("SAY hello") == "hello"


def test_an_import_can_be_retried_and_replaces_no_session(server, session):
    archive = download(session)
    upload(server, archive, id="copy").ask("SAY in the copy")
    assert len(upload(server, archive, id="copy").call("ListTurns").turns) == 3
    with refused("ALREADY_EXISTS", "SESSION_EXISTS"):
        upload(server, archive)


def test_an_agent_whose_state_is_unknown_is_handed_the_conversation_and_the_log_says_so(server):
    session = server.session()
    session.ask("SAY swordfish")
    result = upload(server, download(session), id="copy").run("ECHO")
    assert [notice.kind for notice in result.all("notice")] == [pb.Notice.CONTEXT_LOST]
    assert "Assistant: swordfish" in result.text


def test_a_session_is_not_exported_in_the_middle_of_a_turn(session):
    session.start("HANG")
    with refused("FAILED_PRECONDITION", "SESSION_BUSY"):
        download(session)


def first(members, prefix):
    return next(name for name in members if name.startswith(prefix))


def without(prefix):
    return lambda members: {name: data for name, data in members.items() if not name.startswith(prefix)}


def edited(prefix, edit):
    return lambda members: members | {(name := first(members, prefix)): edit(members[name])}


def with_state_at(path):
    return edited("snapshots/", lambda data: json.dumps(json.loads(data) | {"files": {path: []}}))


def with_manifest(**fields):
    return edited("manifest", lambda data: json.dumps(json.loads(data) | fields))


DAMAGE = {
    "no manifest": without("manifest"),
    "no log": without("events"),
    "no content": without("contents/"),
    "no snapshot": without("snapshots/"),
    "a manifest that is not JSON": edited("manifest", lambda _: b"{"),
    "a version that never was": with_manifest(sandlot_archive=0),
    "no session": with_manifest(session=""),
    "an empty log": edited("events", lambda _: b""),
    "a log cut in an event": edited("events", lambda data: data[:-3]),
    "a log that repeats": edited("events", lambda data: data * 2),
    "changed content": edited("contents/", lambda data: data + b"!"),
    "a member above the folder": lambda members: members | {"../escaped": b""},
    "a member that climbs out": lambda members: members | {"contents/../../escaped": b""},
    "state above HOME": with_state_at("../escaped"),
    "state that climbs out": with_state_at(".acp-agent/../../escaped"),
    "state at an absolute path": with_state_at("/escaped"),
}


def test_a_damaged_archive_is_refused_whole(server, session, subtests):
    archive, before = download(session), traces(server)
    damaged = {name: pack(damage(unpack(archive))) for name, damage in DAMAGE.items()}
    damaged |= {"nothing": b"", "text": b"not an archive", "half": archive[: len(archive) // 2]}
    for name, data in damaged.items():
        with subtests.test(name), refused("INVALID_ARGUMENT", "BAD_ARCHIVE"):
            upload(server, data, id="copy")
    assert traces(server) == before
    assert upload(server, pack(unpack(archive)), id="copy").id == "copy"


def test_a_flipped_bit_is_refused_or_changes_nothing(server, session):
    archive, chance = download(session), random.Random(1)
    expected, refusals = session.call("ListItems").items, 0
    for number in range(150):
        flipped = bytearray(archive)
        flipped[chance.randrange(len(flipped))] ^= 1 << chance.randrange(8)
        try:
            copy = upload(server, bytes(flipped), id=f"copy-{number}")
        except grpc.RpcError as error:
            assert error.code().name in ("INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"), error.details()
            refusals += 1
        else:
            assert copy.call("ListItems").items == expected
    assert refusals > 75


def test_an_archive_from_a_newer_version_asks_for_an_upgrade_whatever_else_has_changed(server, session):
    newer = with_manifest(sandlot_archive=3, conversation="reshaped")(unpack(download(session)))
    with refused("FAILED_PRECONDITION", "ARCHIVE_TOO_NEW", saying="Upgrade"):
        upload(server, pack(newer | {"novelty": b""}), id="copy")


@pytest.mark.parametrize("compressed", [False, True])
def test_an_archive_past_the_limit_is_refused_also_if_it_only_unpacks_to_that(server, session, compressed):
    large = unpack(download(session)) | {f"contents/{'0' * 32}": bytes(2_000_001)}
    with refused("RESOURCE_EXHAUSTED", "ARCHIVE_TOO_LARGE", saying="limits.max_archive_bytes"):
        upload(server, pack(large, compressed), id="copy")
