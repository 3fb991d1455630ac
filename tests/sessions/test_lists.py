"""Paging, filters, and the transcript while items are open."""

import pytest

from sandlot import v1 as pb
from tests.support.driver import ALLOW_ALL, refused, select


def pages(call, field, **fields):
    token = ""
    while True:
        page = call(page_token=token, **fields)
        yield list(getattr(page, field))
        if not (token := page.next_page_token):
            return


def pages_of(session, method, field, **fields):
    return list(pages(lambda **asked: session.call(method, **asked), field, **fields))


@pytest.mark.parametrize("via", ["grpc", "http"])
def test_pages_add_up_to_the_whole_list(server, via):
    session = server.session(via=via, permission_policy=ALLOW_ALL)
    for _ in range(4):
        session.ask("PERMIT")
    session.call("SuspendSession")
    for method, field in [
        ("ListTurns", "turns"),
        ("ListItems", "items"),
        ("ListEvents", "events"),
        ("ListPermissionRequests", "permission_requests"),
    ]:
        [whole] = pages_of(session, method, field)
        assert len(whole) >= 4
        for size in (2, 3):
            expected = [whole[at : at + size] for at in range(0, len(whole), size)]
            assert pages_of(session, method, field, page_size=size) == expected
        for mistake in ({"page_size": -1}, {"page_token": "nonsense"}, {"page_token": "9" * 30}):
            with refused("INVALID_ARGUMENT", "BAD_PAGE"):
                session.call(method, **mistake)


def test_pages_are_bounded_in_bytes_too(server):
    session = server.session()
    for _ in range(6):
        session.ask("BIG 800000")
    for method, field, count in [("ListTurns", "turns", 6), ("ListItems", "items", 12)]:
        found = pages_of(session, method, field)
        assert len(found) > 1
        assert sum(map(len, found)) == count


def test_sessions_are_listed_newest_first_and_filtered_while_others_come_and_go(server):
    def listed(**fields):
        for page in pages(
            lambda **f: server.stub.ListSessions(pb.ListSessionsRequest(**f)), "sessions", **fields
        ):
            yield from (session.id for session in page)

    sessions = {
        name: server.session(id=name, labels={"team": team}) for name, team in zip("abc", "xyx", strict=True)
    }
    sessions["a"].call("SuspendSession")
    assert list(listed(labels=["team=x"], page_size=1)) == ["c", "a"]
    assert list(listed(state="SUSPENDED")) == ["a"]

    walking = listed(page_size=1)
    assert next(walking) == "c"
    sessions["c"].call("DeleteSession")
    server.session(id="d")
    assert list(walking) == ["b", "a"]


def test_events_are_filtered_alike_when_polled_and_watched(server):
    session = server.session()
    turn = session.run("SAY first").turn
    session.ask("SAY second")
    polled = session.call("ListEvents", turn_id=turn.id, skip_deltas=True).events
    wanted = [
        each for each in session.events() if each.turn_id == turn.id and not each.HasField("item_delta")
    ]
    assert list(polled) == list(session.watch(turn_id=turn.id, skip_deltas=True)) == wanted


def test_open_items_are_listed_as_they_stand_and_watching_on_completes_them(server):
    session = server.session()
    turn = session.start("PACE 400 400")
    session.wait_for("item_delta")
    listed = session.call("ListItems")
    _, message = listed.items
    later = list(session.watch(turn_id=turn.id, after_sequence=listed.last_sequence))
    text = message.agent_message.text + "".join(delta.text for delta in select(later, "item_delta"))
    assert message.agent_message.text
    assert text == session.finish(turn).text


def test_all_pages_of_items_show_one_moment(server, tmp_path):
    session = server.session(cwd=tmp_path)
    turn = session.start("SAY so far\nAWAIT gate\nSAY , and more\nRUN true")
    session.wait_for("item_delta")
    first = session.call("ListItems", page_size=1)
    (tmp_path / "gate").touch()
    session.finish(turn)

    rest = session.call("ListItems", page_token=first.next_page_token)
    assert rest.last_sequence == first.last_sequence
    assert [(item.status, item.agent_message.text) for item in rest.items] == [
        (pb.Item.IN_PROGRESS, "so far")
    ]
