"""What is removed, when, and how thoroughly."""

import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import grpc

from sandlot import v1 as pb
from tests.support.disk import files_holding
from tests.support.driver import refused
from tests.support.server import until


def listed(server):
    return [session.id for session in server.stub.ListSessions(pb.ListSessionsRequest()).sessions]


def test_old_sessions_go_unless_they_are_in_use(start_server):
    server = start_server(f"[retention]\nmax_age_days = {1 / 86_400}\ncheck_seconds = 0.05\n")
    in_use, old = server.session(), server.session()
    in_use.ask("SAY hi")
    old.call("SuspendSession")
    until(lambda: old.id not in listed(server))
    assert listed(server) == [in_use.id]
    in_use.call("DeleteSession")


def test_a_session_that_cannot_be_deleted_holds_up_no_other(start_server):
    server = start_server()
    stuck, other = server.session(), server.session()
    folder = Path(stuck.call("SuspendSession").cwd).parent
    other.call("SuspendSession")
    folder.rename(server.folder / "aside")
    folder.touch()
    server.config = "[retention]\nmax_bytes = 1\ncheck_seconds = 0.05\n"
    server.restart()

    until(lambda: listed(server) == [stuck.id])
    assert "could not be deleted" in server.log
    folder.unlink()
    until(lambda: not listed(server))


def test_a_store_that_is_too_large_loses_the_longest_unused_and_no_more(start_server):
    server = start_server("[retention]\nmax_age_days = 1\nmax_bytes = 5_000_000\ncheck_seconds = 0.05\n")
    oldest, unused, newest = server.session(), server.session(), server.session()
    for session in (unused, oldest, newest):
        assert len(listed(server)) == 3
        session.ask("SAY hi", attachments=[{"data": bytes(2_000_000)}])
        session.call("SuspendSession")
    until(lambda: unused.id not in listed(server))
    newest.ask("SLEEP 0.5")  # several more passes
    assert listed(server) == [newest.id, oldest.id]


def test_nothing_goes_in_vain_and_no_parked_turn_goes_at_all(start_server):
    server = start_server(
        "[limits]\npark_seconds = 0.01\n[retention]\nmax_bytes = 2_000_000\ncheck_seconds = 0.05"
    )
    (suspended := server.session()).call("SuspendSession")
    parked = server.session()
    parked.start("PERMIT", attachments=[{"data": bytes(3_000_000)}])
    parked.wait_for("notice", lambda notice: notice.kind == notice.PAUSED)
    warnings = server.log.count("none is deleted")
    until(lambda: server.log.count("none is deleted") > warnings + 2)
    assert listed(server) == [parked.id, suspended.id]
    parked.call("DeleteSession")


def test_delete_leaves_no_trace_and_gives_the_space_back(start_server):
    server, mark = start_server(), "unmistakable"
    kept, session = server.session(), server.session(env={"ABOUT": mark})
    kept.ask("SAY kept")
    attachment = {"name": "notes.txt", "data": mark.encode() * 1_000_000}
    session.ask(f"RUN echo {mark} > made\nSAY {mark}", attachments=[attachment])
    places = " ".join(files_holding(server.data_dir, mark))
    assert all(place in places for place in ("sandlot.db", "workspace/made", ".acp-agent", "notes.txt"))

    session.call("DeleteSession")
    assert files_holding(server.data_dir, mark) == []
    assert (server.data_dir / "sandlot.db").stat().st_size < 1_000_000
    for method in ("GetSession", "ListEvents", "DeleteSession"):
        with refused("NOT_FOUND", "SESSION_NOT_FOUND"):
            session.call(method)
    assert kept.ask("RECALL") == "SAY kept"


def test_delete_while_others_read_the_diff(start_server):
    server = start_server()

    def read_until_refused(session):
        try:
            for _ in range(1000):
                session.call("GetDiff")
        except grpc.RpcError as error:
            return error.code().name

    for _ in range(8):
        session = server.session()
        session.ask("RUN touch one two")
        with ThreadPoolExecutor() as pool:
            readers = pool.map(read_until_refused, [session] * 3)
            session.call("SuspendSession")
            session.call("DeleteSession")
        assert set(readers) <= {"NOT_FOUND", "FAILED_PRECONDITION"}
    assert list(server.data_dir.glob("sandboxes/sbx_*")) == []


def test_delete_leaves_the_callers_own_folder(server, tmp_path):
    session = server.session(cwd=tmp_path)
    session.ask("RUN echo mine > made")
    session.call("DeleteSession")
    assert (tmp_path / "made").read_text() == "mine\n"


def test_a_store_that_is_newer_foreign_or_damaged_is_refused_untouched(start_server):
    def refused_untouched(saying):
        before = store.read_bytes()
        assert saying in server.refusal()
        assert store.read_bytes() == before

    server = start_server()
    server.session().ask("SAY hi")
    server.stop()
    store = server.data_dir / "sandlot.db"
    for version, saying in ((1000, "newer Sandlot"), (0, "another program's")):
        with closing(sqlite3.connect(store)) as db:
            db.execute(f"PRAGMA user_version = {version}")
        refused_untouched(saying)
    store.write_text("not a database\n" * 100)
    refused_untouched(str(store))


def test_a_leftover_sandbox_that_cannot_be_removed_does_not_stop_the_server(start_server):
    server = start_server()
    folder = Path(server.session().call("SuspendSession").cwd).parent
    server.stop()
    with closing(sqlite3.connect(server.data_dir / "sandlot.db")) as db, db:
        db.execute("UPDATE sessions SET id = '~draft'")  # as if a crash had come before it was stored
    folder.rename(server.folder / "aside")
    folder.touch()
    assert server.start().session().ask("SAY hi") == "hi"
