"""What a store that replicas share must do besides the contract."""

import signal

import anyio
import pytest

from sandlot_server.store.contract import Batch
from sandlot_server.store.postgres import schema
from sandlot_server.store.postgres.database import Database
from sandlot_server.store.postgres.store import PostgresStore
from tests.conformance.stores.building import Log, messages, notice, open_replica, refusal, wakes
from tests.support.cluster import Cluster

pytestmark = [pytest.mark.anyio, pytest.mark.system]

NO_POLLING = 3600  # a lease so long that only a notification can end a wait


@pytest.fixture
def db(postgres):
    return Cluster(postgres)


@pytest.fixture
async def pair(db):
    async with open_replica(db.url, "a", NO_POLLING) as a, open_replica(db.url, "b", NO_POLLING) as b:
        yield *a, *b


async def test_replicas_that_start_together_migrate_once(db, monkeypatch):
    async def start(name):
        async with open_replica(db.url, name) as (store, _):
            await Log(store, name).create()

    for names in ("abcd", "efgh"):  # on an empty database, and then with a further migration
        async with anyio.create_task_group() as tasks:
            for name in names:
                tasks.start_soon(start, name)
        assert db.sql("SELECT max(version) FROM migrations") == str(len(schema.MIGRATIONS))
        monkeypatch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, "CREATE TABLE further ()"])
    assert db.sql("SELECT count(*) FROM sessions") == "8"


async def test_a_newer_schema_is_refused_and_left_alone(db, pair):
    db.sql("INSERT INTO migrations VALUES (999)")
    with refusal("STORE_TOO_NEW"):
        async with open_replica(db.url, "c"):
            pass
    assert db.sql("SELECT count(*) FROM replicas") == "2"


async def test_watchers_share_one_connection_and_wake_at_another_replicas_append(db, pair):
    writer, _, reader, _ = pair
    log = await Log(writer).create()
    async with anyio.create_task_group() as tasks:
        for _ in range(200):
            tasks.start_soon(reader.wait, "s", 1)
        await wakes(reader, "s", 1, lambda: log.add(notice()))
    assert (
        int(db.sql("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()")) <= 2 * 8 + 1
    )
    await wakes(reader, "s", 2, lambda: writer.delete_session("s"))


async def test_a_watcher_survives_a_missed_notification(db, monkeypatch):
    monkeypatch.setattr(PostgresStore, "_notified", lambda *_: None)
    async with open_replica(db.url, "a") as (writer, _), open_replica(db.url, "b", 5) as (reader, _):
        log = await Log(writer).create()
        await wakes(reader, "s", 1, lambda: log.add(notice()))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGQUIT], ids=["restart", "crash"])
async def test_appends_and_watchers_ride_out_a_restart(postgres, pair, stop):
    writer, _, reader, _ = pair
    log, restarted, seen = await Log(writer).create(), anyio.Event(), []

    async def write():
        while not restarted.is_set():
            await log.add(notice(str(log.head)))
        await log.add(notice("end"))

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(write)
        await reader.wait("s", 1)
        tasks.start_soon(lambda: _then(anyio.to_thread.run_sync(postgres.restart, stop), restarted.set))
        while "end" not in seen:
            await reader.wait("s", len(seen) + 1)
            seen += await messages(reader, after=len(seen) + 1)
    assert seen == [*map(str, range(1, log.head - 1)), "end"]


async def _then(first, second):
    await first
    second()


async def test_a_commit_whose_answer_is_lost_counts_once(pair, monkeypatch):
    store, attempt = pair[0], Database._attempt

    async def lose_the_first_answer(self, work, again):
        answer = await attempt(self, work, again)
        if not again:
            raise ConnectionResetError
        return answer

    monkeypatch.setattr(Database, "_attempt", lose_the_first_answer)
    log = await Log(store, "~draft").create()
    await log.add(notice("once"))
    with refusal("SESSION_EXISTS"):
        await Log(store, "~draft").create()
    await store.publish("~draft", "s")
    assert await messages(store) == ["once"]
    await store.delete_session("s")


async def test_a_batch_that_the_database_rejects_fails_no_other(db, pair):
    store = pair[0]
    db.sql("ALTER TABLE notes ADD CHECK (name <> 'bad')")
    logs = [await Log(store, name).create() for name in "abc"]

    async def fail():
        with refusal("STORE_FAILED"):
            await logs[1].add(notice(), notes={"bad": b""})

    async with anyio.create_task_group() as tasks:
        for work in (lambda: logs[0].add(notice()), fail, lambda: logs[2].add(notice())):
            tasks.start_soon(work)
    assert [await messages(store, name) for name in "abc"] == [["hello"], [], ["hello"]]


async def test_only_the_holder_of_the_lease_appends(db, pair):
    a, a_leases, b, b_leases = pair
    claims = []
    async with anyio.create_task_group() as tasks:
        for leases in (a_leases, b_leases) * 4:
            tasks.start_soon(lambda leases=leases: _then_keep(leases.claim("contested"), claims))
    assert len({claim.holder for claim in claims}) == 1

    await a_leases.claim("box")
    log = await Log(a).create(state="IDLE", sandbox_id="box")
    assert ((await b_leases.claim("box")).holder, await b.unfinished_sessions(0)) == ("a", [])
    with refusal("REPLICA_UNAVAILABLE"):
        await Log(b, head=1).add(notice())

    db.sql("DELETE FROM replicas WHERE name = 'a'")  # as when it has been paused, and does not know yet
    assert (await b.unfinished_sessions(0), (await b_leases.claim("box")).holder) == (["s"], "b")
    for rejoined in (False, True):
        if rejoined:
            await a_leases.rejoin()
        with refusal("REPLICA_UNAVAILABLE"):
            await log.add(notice())
        with refusal("REPLICA_UNAVAILABLE"):
            await a.append("s", Batch(notes={"n": b"stale"}))
    await Log(b, head=1).add(notice("heir"))
    assert (await messages(a), await a.get_note("s", "n")) == (["heir"], None)


async def _then_keep(result, results):
    results.append(await result)


async def test_a_start_spares_the_drafts_of_running_replicas(db, pair):
    await Log(pair[0], "~running").create()
    async with open_replica(db.url, "c") as (store, _):
        await Log(store, "~dead").create()
    async with open_replica(db.url, "d") as (store, _):
        while "~dead" in (drafts := await store.existing_sessions(["~running", "~dead"])):
            await anyio.sleep(0.01)
    assert drafts == {"~running"}
