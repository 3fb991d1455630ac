"""Callers work through the balancer while replicas and the database fail. Nothing is lost or doubled."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import sandlot
from sandlot import v1 as pb
from tests.support.cluster import PORTABLE, is_serving
from tests.support.driver import WAIT_SECONDS, select
from tests.support.server import TOKEN, until

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]

CALLERS = 6


class Caller:
    """Runs turn after turn. Each asks permission to add its number to a file, and then streams."""

    def __init__(self, client, folder):
        folder.mkdir()
        self.file = folder / "ran"
        self.session = client.create_session(agent=PORTABLE, cwd=str(folder))
        self.turns, self.watched = [], []

    @property
    def completed(self):
        return [number for number, turn in enumerate(self.turns) if turn.stop_reason == pb.Turn.COMPLETED]

    def work(self, done):
        while not done.is_set():
            run = self.session.run(f"PERMIT echo {len(self.turns)} >> ran\nPACE 40 100\nFLOOD 500")
            for event in run:
                if event.permission_requested.state == pb.PermissionRequest.PENDING:
                    self._allow(event.permission_requested)
            self.turns.append(run.result())

    def watch(self):
        for event in self.session.watch():
            self.watched.append(event)
            if event.turn_ended.id == "last":
                return

    def _allow(self, request):
        try:
            self.session.resolve(request.id, "ALLOW_ONCE")
        except sandlot.FailedPrecondition as error:
            assert error.reason == "REQUEST_CLOSED"


def test_failures_lose_and_double_nothing(cluster, postgres, tmp_path):
    servers, done = (
        cluster.start(3, "[limits]\nheartbeat_seconds = 1", http=True, lease_seconds=8),
        threading.Event(),
    )
    client = cluster.enter_context(
        sandlot.connect(cluster.balancer(), token=TOKEN, retry_for=WAIT_SECONDS, silence=8)
    )
    callers = [Caller(client, tmp_path / str(number)) for number in range(CALLERS)]

    def all_go_on():
        before = [len(each.completed) for each in callers]

        def each_completed_two():
            for job in jobs:
                assert not job.done(), job.result()
            return all(len(each.completed) >= count + 2 for each, count in zip(callers, before, strict=True))

        until(each_completed_two)

    def owner():
        return until(lambda: cluster.owner(callers[0].session.id))

    with ThreadPoolExecutor(2 * CALLERS) as threads:
        jobs = [threads.submit(each.work, done) for each in callers]
        jobs += [threads.submit(each.watch) for each in callers]
        try:
            all_go_on()
            for stop in (signal.SIGINT, signal.SIGQUIT):  # a restart, and a crash
                postgres.restart(stop)
                all_go_on()

            (killed := owner()).stop(signal.SIGKILL)
            all_go_on()
            killed.start()

            cluster.pause(paused := owner())
            until(lambda: cluster.owner(callers[0].session.id) not in (None, paused))
            paused.process.send_signal(signal.SIGCONT)
            until(lambda: "a member again" in paused.log and is_serving(paused.address))
            all_go_on()

            assert owner().stop() == 0
            all_go_on()
            done.set()
            for job in jobs[:CALLERS]:
                job.result()
            memories = [each.session.run("RECALL", id="last").result().output_text for each in callers]
            for job in jobs:
                job.result()
        except BaseException:
            done.set()
            client.close()
            raise

    reader = next(server for server in servers if server.process.poll() is None)
    for each, memory in zip(callers, memories, strict=True):
        log = reader.driver(each.session.id).events()
        assert each.watched == log[: len(each.watched)]
        assert [turn.id for turn in select(log, "turn_ended")] == [*(turn.id for turn in each.turns), "last"]
        assert len(each.completed) == len(each.turns)
        ran = [int(line) for line in each.file.read_text().split()]
        unknown = [item for item in select(log, "item_completed") if item.outcome_unknown]
        assert len(ran) == len(set(ran)) >= len(each.turns) - len(unknown)
        # A kill between an agent's last word and its snapshot loses that turn's memory, and a notice says so.
        forgotten = [number for number in each.completed if f"PERMIT echo {number} >>" not in memory]
        others = [it for it in select(log, "notice") if it.kind not in (it.PAUSED, it.RESUMED)]
        assert all("does not remember" in notice.message for notice in others)
        assert len(forgotten) <= len(others) <= 2
    assert any(event.notice.kind == pb.Notice.RESUMED for each in callers for event in each.watched)
