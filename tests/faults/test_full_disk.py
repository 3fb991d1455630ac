"""A store that cannot be written acknowledges nothing, says why, and recovers."""

import resource
import shutil
import subprocess
from contextlib import closing, suppress

import grpc
import psutil
import pytest

from sandlot import v1 as pb
from tests.support.driver import refused
from tests.support.server import Server, until


class ServerOnSmallDisk(Server):
    """Its data folder is a tmpfs in a mount namespace, which lasts as long as `holder`."""

    def __init__(self, holder, disk):
        super().__init__(flags=["--data-dir", str(disk)])
        self._holder = holder
        self.data_dir = self.data_dir.joinpath(f"/proc/{holder.pid}/root", *disk.parts[1:])

    @property
    def command(self):
        enter = ["nsenter", "--target", str(self._holder.pid), "--user", "--mount", "--preserve-credentials"]
        return [*enter, *super().command]

    def fill_disk(self):
        with suppress(OSError), (self.data_dir / "filler").open("ab", buffering=0) as filler:
            while True:
                filler.write(bytes(1 << 16))
        assert shutil.disk_usage(self.data_dir).free == 0

    def free_disk(self):
        (self.data_dir / "filler").unlink()


@pytest.fixture
def small(tmp_path):
    assert shutil.which("unshare") and shutil.which("nsenter"), "This test needs util-linux."
    script = 'mount -t tmpfs -o size=96m,nr_inodes=1000 tmpfs "$0" && echo mounted && exec cat'
    command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline(), "This test needs user namespaces."
        with closing(ServerOnSmallDisk(holder, tmp_path)) as server:
            yield server.start()


@pytest.mark.system
def test_a_disk_that_others_fill(small):
    session, other = small.session(), small.session()
    session.ask("SAY before")
    other.ask("SAY before")
    small.fill_disk()

    with refused("RESOURCE_EXHAUSTED", "DISK_FULL", "Free some space"):
        session.start("SAY " + "x" * 500_000, id="refused")
    with refused("RESOURCE_EXHAUSTED", "DISK_FULL"):
        small.session()
    assert [turn.output_text for turn in session.call("ListTurns").turns] == ["before"]
    other.call("DeleteSession")

    small.free_disk()
    assert session.ask("RECALL", id="refused") == "SAY before"
    assert len(small.stub.ListSessions(pb.ListSessionsRequest()).sessions) == 1


@pytest.mark.system
def test_a_turn_that_fills_the_disk_fails_and_deleting_it_makes_room(small):
    greedy, other = small.session(), small.session()
    other.ask("SAY before")
    turn, queued = greedy.start("FLOOD 100000 10000"), greedy.start("SAY queued")

    result = greedy.finish(turn)
    assert result.outcome == greedy.finish(queued).outcome == "FAILED STORAGE"
    assert "disk" in result.turn.error.message
    assert [event for event in greedy.events() if event.turn_id == turn.id] == result.events
    greedy.call("DeleteSession")
    assert other.ask("RECALL") == "SAY before"


@pytest.mark.system
def test_the_first_delete_on_a_full_disk_works(small):
    session = small.session()
    session.ask("FLOOD 2000 10000")
    small.fill_disk()
    session.call("DeleteSession")
    assert small.session().ask("SAY again") == "again"


@pytest.mark.system
def test_a_disk_that_takes_no_more_files(small):
    session = small.session()
    session.call("SuspendSession")
    (filler := small.data_dir / "filler").mkdir()
    with suppress(OSError):
        for number in range(1000):
            (filler / str(number)).touch()

    with refused("RESOURCE_EXHAUSTED", "DISK_FULL"):
        small.session()
    assert session.run("SAY hi").outcome == "FAILED STORAGE"
    shutil.rmtree(filler)
    assert session.ask("SAY hi") == "hi"
    assert len(small.stub.ListSandboxes(pb.ListSandboxesRequest()).sandboxes) == 1


@pytest.mark.system
def test_a_server_starts_on_a_full_disk(small):
    session = small.session()
    cut = session.start("SAY before\nONCE HANG")
    session.wait_for("item_delta")
    small.process.kill()
    small.fill_disk()
    small.restart()
    assert session.finish(cut).outcome in ("COMPLETED", "FAILED STORAGE")
    small.free_disk()
    assert session.ask("SAY after") == "after"


def test_while_no_write_succeeds_nothing_is_acknowledged_and_then_all_recovers(start_server, tmp_path):
    server = start_server()
    session = server.session(cwd=tmp_path)
    agent = psutil.Process(int(session.ask("PID")))
    turn = session.start("PERMIT touch made")
    request = session.wait_for("permission_requested")
    seen = session.wait_for_state("WAITING").last_sequence

    limits = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    for command in (
        lambda: session.resolve(request, "ALLOW_ONCE"),
        lambda: session.start("SAY"),
        server.session,
    ):
        with pytest.raises(grpc.RpcError, match="disk"):
            command()
    until(lambda: not agent.is_running())
    assert session.get().last_sequence == seen
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, limits)

    assert session.finish(turn).outcome == "FAILED STORAGE"
    assert not (tmp_path / "made").exists(), "the agent acted on a decision that was never stored"
    assert session.ask("SAY after") == "after"
    assert len(session.call("ListTurns").turns) == 3
