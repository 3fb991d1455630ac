"""Kills a loaded server again and again, and checks that nothing is lost, doubled or leaked. Linux only.

python -m tests.faults.soak [ROUNDS] [SEED]
"""

import ctypes
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import grpc
import psutil

from sandlot import v1 as pb
from tests.faults.ledger import PROMPTS, Ledger
from tests.support.driver import select
from tests.support.server import Server, until

CLIENTS = 4
MAX_LOAD_SECONDS = 1.5
ROUNDS_A_SESSION = 5
PR_SET_CHILD_SUBREAPER = 36
# The server, which also writes its number of tasks to a file on SIGUSR1.
COUNTING_TASKS = """
import asyncio, pathlib, runpy, signal
signal.signal(signal.SIGUSR1, lambda *_: pathlib.Path("tasks").write_text(str(len(asyncio.all_tasks()))))
runpy.run_module("sandlot_server", run_name="__main__")
"""


class ObservedServer(Server):
    @property
    def command(self):
        python, _, _, *arguments = super().command
        return [python, "-c", COUNTING_TASKS, *arguments]

    def holdings(self):
        (file := self.folder / "tasks").write_text("")
        self.process.send_signal(signal.SIGUSR1)
        process = psutil.Process(self.process.pid)
        return {
            "tasks": int(until(file.read_text)),
            # The store opens a connection for each of its few readers only when it is needed.
            "descriptors": process.num_fds()
            - sum("sandlot.db" in each.path for each in process.open_files()),
            "processes": len(process.children(recursive=True)),
        }

    def kill_while_starting(self, seconds):
        with (self.folder / "log").open("a") as log:
            process = subprocess.Popen(self.command, env=self.env, cwd=self.folder, stdout=log, stderr=log)
        with suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        process.kill()
        assert process.wait() == -signal.SIGKILL, self.log


class Client:
    """Works in one session as a careful caller does: after a failure, it sends the same command again."""

    def __init__(self, server, name, seed):
        self.server, self.name, self.random = server, name, random.Random(f"{seed} {name}")
        self.ledger = Ledger(server.driver(name))
        self.created, self.unsent = False, []
        self.turn_ids = (f"turn-{number}" for number in itertools.count())

    def send(self):
        if not self.created:
            self.server.session(id=self.name)
            self.created = True
        while self.unsent:
            self.ledger.prompt(*self.unsent[0])
            del self.unsent[0]

    def work(self, killed, batches):
        try:
            for _ in batches:
                self.unsent += [(next(self.turn_ids), self.random.choice(sorted(PROMPTS))) for _ in range(2)]
                self.send()
                self.follow()
                if self.random.random() < 0.1:
                    self.ledger.session.call("SuspendSession")
        except grpc.RpcError as error:
            if not (killed.is_set() and error.code() == grpc.StatusCode.UNAVAILABLE):
                raise

    def follow(self):
        ledger = self.ledger
        for request in ledger.session.call("ListPermissionRequests", state="PENDING").permission_requests:
            self.answer(request)
        for event in ledger.follow():
            if event.HasField("permission_requested"):
                self.answer(event.permission_requested)
            elif event.HasField("item_delta") and ledger.turns.get(event.turn_id) == "hang":
                ledger.session.call("CancelTurn", turn_id=event.turn_id)
            elif event.turn_ended.id == next(reversed(ledger.turns)):
                return

    def answer(self, request):
        try:
            self.ledger.resolve(request, self.random.choice(["ALLOW_ONCE", "DENY"]))
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.FAILED_PRECONDITION:  # it has been answered
                raise


class Soak:
    def __init__(self, server, seed):
        self.server, self.seed, self.random = server, seed, random.Random(seed)
        self.names = (f"session-{number}" for number in itertools.count())
        self.figures = Counter()

    def new_clients(self):
        return [Client(self.server, next(self.names), self.seed) for _ in range(CLIENTS)]

    def kill_under_load(self, clients):
        killed = threading.Event()
        with ThreadPoolExecutor(CLIENTS) as pool:
            working = [pool.submit(client.work, killed, itertools.count()) for client in clients]
            time.sleep(self.random.uniform(0, MAX_LOAD_SECONDS))
            killed.set()
            self.server.process.kill()
        self.server.stop(signal.SIGKILL)
        for future in working:
            future.result()
        self.figures["kills under load"] += 1
        if self.random.random() < 0.2:
            self.server.kill_while_starting(self.random.uniform(0.5, 1) * self.start_seconds)
            self.figures["kills while starting"] += 1
        self.start()

    def start(self):
        began = time.monotonic()
        self.server.start()
        self.start_seconds = time.monotonic() - began
        until(lambda: not self.strays())

    def strays(self):
        """What earlier servers left running. This process has adopted it."""
        strays = [child for child in psutil.Process().children() if child.pid != self.server.process.pid]
        return [stray for stray in strays if not os.waitpid(stray.pid, os.WNOHANG)[0]]

    def check(self, clients):
        for client in clients:
            client.send()
            events = client.ledger.close()
            self.figures["sessions"] += 1
            self.figures["events"] += len(events)
            self.figures["events seen live"] += len(client.ledger.seen)
            self.figures["decisions acknowledged"] += len(client.ledger.decisions)
            for turn in select(events, "turn_ended"):
                self.figures["turns acknowledged"] += 1
                self.figures["turns given up"] += turn.error.kind == pb.TurnError.SERVER_RESTART
            self.figures["turns resumed"] += sum(event.notice.kind == pb.Notice.RESUMED for event in events)
        assert not self.server.stub.ListSessions(pb.ListSessionsRequest()).sessions
        assert not self.server.stub.ListSandboxes(pb.ListSandboxesRequest()).sandboxes
        assert not (left := list(self.server.data_dir.glob("sandboxes/*/*"))), left

    def work_in_peace(self, batches):
        clients = self.new_clients()
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(lambda client: client.work(threading.Event(), range(batches)), clients))
        self.check(clients)

    def run(self, rounds):
        self.start()
        for done in range(0, rounds, ROUNDS_A_SESSION):
            clients = self.new_clients()
            for _ in range(min(ROUNDS_A_SESSION, rounds - done)):
                self.kill_under_load(clients)
            self.check(clients)

        # A kill would hide a leak, so the last server works on without one.
        self.work_in_peace(1)
        before = self.server.holdings()
        self.work_in_peace(max(1, rounds // 4))
        with suppress(AssertionError):  # tasks of calls that have just ended take a moment to go
            until(lambda: all(count <= before[name] for name, count in self.server.holdings().items()), 30)
        after = self.server.holdings()
        assert all(after[name] <= before[name] for name in before), f"a leak: {before} became {after}"
        return {**self.figures, "held before": before, "held after": after}


def main(rounds=100, seed=1):
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    began = time.monotonic()
    with closing(ObservedServer(flags=["--log-level", "warning"])) as server:
        soak = Soak(server, seed)
        figures = soak.run(rounds)
    until(lambda: not soak.strays())
    print(json.dumps({"seed": seed, **figures, "seconds": round(time.monotonic() - began)}, indent=2))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
