"""The Store contract, over every store."""

import anyio
import pytest

from sandlot import v1 as pb
from sandlot_server.store import tails
from sandlot_server.store.contract import Batch, Kind
from sandlot_server.store.index import PAYLOAD_NUMBERS
from tests.conformance.stores.building import ALL, Log, item, messages, notice, refusal, turn, wakes
from tests.conformance.stores.conftest import POSTGRES, REDIS

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["recent", "old"])
def age(request, monkeypatch):
    """Recent events are served from memory, and old ones from the database."""
    if request.param == "old":
        monkeypatch.setattr(tails, "BUDGET_BYTES", 0)


async def test_events_come_back_exactly_from_any_cursor(store, age):
    log = await Log(store).create()
    events = await log.add(turn("turn_queued", "t", "é\0\U0001f600"), notice()) + await log.add(notice("3"))
    stored = await store.read("s", 1, ALL, ALL)
    assert [pb.Event.FromString(each.data) for each in stored] == events
    assert stored[0][:3] == (2, "t", PAYLOAD_NUMBERS["turn_queued"])
    for after in range(6):
        assert [each.sequence for each in await store.read("s", after, ALL, ALL)] == [*range(after + 1, 5)]


async def test_a_read_is_bounded_but_gives_at_least_one_event(store, age):
    log = await Log(store).create()
    await log.add(*[notice("x" * 1000)] * 10)
    assert len(await store.read("s", 1, 4, ALL)) == 4
    assert [each.sequence for each in await store.read("s", 1, ALL, 2500)] == [2, 3, 4]
    assert len(await store.read("s", 1, ALL, 1)) == 1


@pytest.mark.parametrize(
    ("sequences", "reason"),
    [
        ([1], "SESSION_EXISTS"),
        ([2], "OUT_OF_SEQUENCE"),
        ([4], "OUT_OF_SEQUENCE"),
        ([3, 5], "OUT_OF_SEQUENCE"),
        ([3, 3], "OUT_OF_SEQUENCE"),
    ],
)
async def test_a_gap_or_a_repeat_is_refused_whole(store, sequences, reason):
    log = await Log(store).create()
    await log.add(notice("kept"))
    with refusal(reason):
        events = [pb.Event(sequence=number, **notice()) for number in sequences]
        await store.append("s", Batch(events, contents={"c": b"x"}, notes={"n": b"x"}))
    assert await messages(store) == ["kept"]
    assert (await store.list_contents("s"), await store.get_note("s", "n")) == ([], None)


@pytest.mark.parametrize("session_id", ["absent", "", "s\0", "S", "%", "s' OR ''='"])
async def test_a_missing_session_is_not_found(store, session_id):
    await Log(store).create()
    for call in (
        lambda: Log(store, session_id, head=1).add(notice()),
        lambda: store.append(session_id, Batch(notes={"n": b""})),
        lambda: store.read(session_id, 0, ALL, ALL),
        lambda: store.get_session(session_id),
        lambda: store.get_resource(session_id, Kind.TURN, "t"),
        lambda: store.list_resources(session_id, Kind.TURN, limit=1),
        lambda: store.read_content(session_id, "c", 0, 1),
        lambda: store.list_contents(session_id),
        lambda: store.get_note(session_id, "n"),
        lambda: store.publish(session_id, "new"),
        lambda: store.delete_session(session_id),
    ):
        with refusal("SESSION_NOT_FOUND"):
            await call()
    await store.wait(session_id, 0)
    assert await store.existing_sessions([session_id, "s"]) == {"s"}


async def test_sessions_written_at_once_keep_their_own_order(store):
    async def write(session_id):
        log = await Log(store, session_id).create()
        for number in range(10):
            await log.add(notice(f"{session_id} {number}"))
            with refusal("SESSION_EXISTS"):  # which fails nothing that shares its commit
                await Log(store, session_id).create()

    async with anyio.create_task_group() as tasks:
        for session_id in "abcdefgh":
            tasks.start_soon(write, session_id)
    for session_id in "abcdefgh":
        assert await messages(store, session_id) == [f"{session_id} {number}" for number in range(10)]


async def test_a_read_reaches_the_end_that_the_session_shows(store):
    log = await Log(store).create()

    async def write():
        for _ in range(100):
            await log.add(notice())

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(write)
        while (head := (await store.get_session("s")).last_sequence) < 101:
            assert await store.read("s", head - 1, 1, ALL)


async def test_a_wait_ends_with_an_event_or_with_the_session(store, age):
    log = await Log(store).create()
    await store.wait("s", 0)
    await wakes(store, "s", 1, lambda: log.add(notice()))
    await wakes(store, "s", 2, lambda: store.delete_session("s"))


async def test_an_append_outlives_its_cancelled_caller(store):
    log = await Log(store).create()

    async def append_and_leave():
        with anyio.CancelScope() as scope:
            scope.cancel()
            await log.add(notice("kept"))

    await wakes(store, "s", 1, append_and_leave)
    assert await messages(store) == ["kept"]


async def test_a_session_is_as_its_latest_events_leave_it(store):
    log = await Log(store).create(model="first")
    await log.add({"session_updated": {"id": "s", "model": "second", "state": "IDLE"}})
    *_, last = await log.add({"usage_updated": {"session": {"input_tokens": 7}}}, notice())
    await log.add(notes={"n": b"a batch with no event"})
    session = await store.get_session("s")
    assert (session.model, session.usage.input_tokens) == ("second", 7)
    assert (session.last_sequence, session.update_time) == (4, last.time)


async def test_sessions_are_listed_by_creation_and_by_age(store):
    logs = [await Log(store, name).create(state="IDLE" if name == "c" else "SUSPENDED") for name in "bacd"]
    await logs[0].add(notice())
    first = await store.list_sessions("default", None, 3)
    rest = await store.list_sessions("default", first[-1].position, 3)
    assert [[each.session.id for each in page] for page in (first, rest)] == [["d", "c", "a"], ["b"]]
    assert [each.id for each in await store.sessions_by_age(9)] == ["a", "d", "b"]


async def test_a_session_is_unsettled_while_it_is_awake_or_has_something_open(store):
    await Log(store, "awake").create(state="IDLE")
    await (await Log(store, "queued").create()).add(turn("turn_queued", "t"))
    await (await Log(store, "ended").create()).add(turn("turn_queued", "t"), turn("turn_ended", "t"))
    assert sorted(await store.unfinished_sessions(0)) == ["awake", "queued"]


async def test_a_session_with_a_wake_time_is_unfinished_only_from_then(store):
    await (await Log(store).create(state="WAITING")).add(turn("turn_queued", "t"))
    for time_ns, due in (1 << 61, [False, True]), (None, [True, True]):
        (batch := Batch()).set_wake_time(time_ns)
        await store.append("s", batch)
        assert await store.next_wake_time() == time_ns
        assert [bool(await store.unfinished_sessions(now_ns)) for now_ns in (0, 1 << 61)] == due


async def test_resources_keep_their_first_place_and_their_latest_form(store):
    log = await Log(store).create()
    await log.add(item("item_started", "x", "t1"), item("item_started", "y", "t2"), turn("turn_queued", "x"))
    await log.add(item("item_started", "z", "t1"), item("item_completed", "z"), item("item_completed", "x"))

    async def listed(**options):
        found = await store.list_resources("s", Kind.ITEM, **{"limit": 9} | options)
        return [(each.first_sequence, each.latest.sequence) for each in found]

    x, y, z = (2, 7), (3, 3), (5, 6)
    assert await listed() == [x, y, z]
    assert await listed(after=2, limit=1) == [y]
    assert await listed(only_open=True) == [y]
    assert await listed(turn_id="t1") == [x, z]
    assert await listed(newest_first=True) == [z, y, x]
    assert await listed(newest_first=True, after=5) == [y, x]
    assert (await store.get_resource("s", Kind.TURN, "x")).first_sequence == 4
    assert await store.get_resource("s", Kind.QUESTION, "x") is None
    assert await store.get_resource("s", Kind.ITEM, "x\0") is None


async def test_a_page_of_large_resources_is_short(store):
    log = await Log(store).create()
    await log.add(*(turn("turn_queued", f"t{number}", "x" * 900_000) for number in range(5)))
    assert [each.latest.turn_id for each in await store.list_resources("s", Kind.TURN, limit=9)] == [
        "t0",
        "t1",
        "t2",
    ]


async def test_contents_and_notes_belong_to_their_session(store):
    log, data = await Log(store).create(), bytes(range(256)) * 1000
    await Log(store, "other").create()
    await log.add(contents={"c": data, "empty": b""}, notes={"n": b"old"})
    await log.add(contents={"c": data}, notes={"n": b"new", "empty": b""})
    assert sorted(await store.list_contents("s")) == ["c", "empty"]
    for offset, size in ((0, ALL), (255, 70_000), (len(data) - 1, 5), (len(data), 5), (1 << 40, 5)):
        assert await store.read_content("s", "c", offset, size) == data[offset : offset + size]
    assert await store.read_content("s", "empty", 0, 1) == b""
    assert (await store.get_note("s", "n"), await store.get_note("s", "empty")) == (b"new", b"")
    assert (await store.read_content("other", "c", 0, 1), await store.get_note("other", "n")) == (None, None)


async def test_a_draft_is_unlisted_until_it_is_published(store):
    await Log(store, "taken").create()
    await (await Log(store, "~draft").create(state="IDLE")).add(notice("early"))
    assert (len(await store.list_sessions("default", None, 9)), await store.unfinished_sessions(0)) == (1, [])
    with refusal("SESSION_EXISTS"):
        await store.publish("~draft", "taken")
    await store.publish("~draft", "s")
    await Log(store, head=2).add(notice("late"))
    assert await messages(store) == ["early", "late"]
    assert await store.existing_sessions(["s", "~draft"]) == {"s"}


async def test_deleting_frees_the_space_and_the_id(store):
    await store.check_room()
    empty, log = await store.size(), await Log(store).create()
    await log.add(turn("turn_queued", "t"), *[notice("x" * 2000)] * 500, contents={"c": bytes(1 << 20)})
    await log.add(notes={"n": b"x"})
    assert await store.size() > empty + 2_000_000
    await store.delete_session("s")
    assert await store.size() < empty + 100_000
    await Log(store).create()
    assert (await messages(store), await store.list_contents("s")) == ([], [])
    assert (await store.get_note("s", "n"), await store.get_resource("s", Kind.TURN, "t")) == (None, None)


async def test_records_are_listed_in_the_byte_order_of_their_keys(store):
    for key in ("b", "a-2", "B", "a_1", "gone"):
        await store.put_record("kind", key, b"old")
    await store.put_record("kind", "b", b"")
    await store.put_record("other", "a", b"x")
    for _ in range(2):
        await store.delete_record("kind", "gone")
    assert [key for key, _ in await store.list_records("kind")] == ["B", "a-2", "a_1", "b"]
    assert await store.list_records("kind", "a-2", 1) == [("a_1", b"old")]
    assert (await store.get_record("kind", "b"), await store.get_record("kind", "a")) == (b"", None)


@pytest.mark.parametrize("kind", ["sqlite", POSTGRES, REDIS])
async def test_all_but_drafts_outlasts_the_server(open_store):
    async with open_store() as store:
        await (await Log(store).create()).add(notice("before"))
        await Log(store, "~draft").create()
        await store.put_record("kind", "key", b"value")
    async with open_store() as store:
        await Log(store, head=2).add(notice("after"))
        assert await messages(store) == ["before", "after"]
        assert await store.get_record("kind", "key") == b"value"
        with anyio.fail_after(30):
            while await store.existing_sessions(["~draft"]):
                await anyio.sleep(0.01)
