"""One-shot commands, background processes and terminals."""

import json

import pytest

from sandlot import v1 as pb
from sandlot_server.workspaces.output_log import KEPT_BYTES
from sandlot_server.workspaces.processes import MAX_ENDED
from tests.support.box import STDERR, Box, joined
from tests.support.driver import refused
from tests.support.http import lines
from tests.support.sandboxes import Sleepers
from tests.support.server import until


def test_a_command_gives_both_streams_as_text_and_its_exit_code(box):
    box.call("MakeDirectory", path="sub")
    result = box.exec(r"cat; pwd; echo $NAME; printf 'a\377' >&2; exit 3", cwd="sub", env={"NAME": "é $x"})
    assert result == pb.ExecResponse(exit_code=3, stdout=f"{box.folder}/sub\né $x\n", stderr="a\ufffd")
    assert box.exec("kill -TERM $$").exit_code == 143


@pytest.mark.parametrize("byte", ["x", r"\377"])
def test_the_largest_reply_fits_a_default_client(box, byte):
    result = box.exec(f"f() {{ head -c 3000000 /dev/zero | tr '\\0' '{byte}'; }}; f; f >&2")
    assert result.truncated
    assert " bytes left out]" in result.stdout and " bytes left out]" in result.stderr


def test_a_caller_that_leaves_kills_its_command(server):
    box, sleepers = Box.create(server), Sleepers()
    call = server.stub.Exec.func.future(
        pb.ExecRequest(sandbox_id=box.id, command=sleepers.line), **server.stub.Exec.keywords
    )
    until(lambda: len(sleepers.alive()) == Sleepers.COUNT)
    call.cancel()
    until(lambda: not sleepers.alive())


@pytest.mark.parametrize(
    ("fields", "saying"),
    [
        ({"command": " "}, "empty"),
        ({"timeout": {}}, "timeout"),
        ({"max_output_bytes": 2 << 20}, "StartProcess"),
        ({"command": "x" * 200_000}, "120 KiB"),
        ({"env": {"A=B": ""}}, "name"),
    ],
)
def test_a_bad_command_is_refused(server, fields, saying):
    with refused("INVALID_ARGUMENT", "BAD_COMMAND", saying):
        Box.create(server).call("Exec", **{"command": "true", **fields})


def test_a_process_takes_input_and_its_output_can_be_read_again_from_any_offset(box):
    process = box.start("cat; echo bad >&2; exit 4")
    box.type(process, b"one\xff", offset=0)
    assert box.type(process, b"one\xfftwo", offset=0).input_end == 7  # a retry repeats nothing
    with refused("OUT_OF_RANGE", "BAD_OFFSET"):
        box.type(process, b"gap", offset=8)
    box.expect(process, b"two")
    box.type(process, b"", close=True)
    outputs = box.finish(process)
    assert (joined(outputs), joined(outputs, STDERR)) == (b"one\xfftwo", b"bad\n")
    ended = outputs[-1].ended
    assert (ended.state, ended.exit_code, ended.output_end) == (pb.Process.EXITED, 4, 11)
    assert joined(box.finish(process, offset=4)) == b"two"
    polled = box.call("ReadProcessOutput", process_id=process, offset=8)
    assert (joined([polled], STDERR), polled.cursor, polled.ended) == (b"ad\n", 11, ended)
    with refused("OUT_OF_RANGE", "OUTPUT_NOT_KEPT"):
        box.finish(process, offset=12)
    with refused("FAILED_PRECONDITION", "INPUT_CLOSED"):
        box.type(process, b"late")


def test_an_event_source_resumes_output_where_it_left_off(server):
    box = Box.create(server)
    box.finish(process := box.start("printf abcdef"))
    url = f"/v1/sandboxes/{box.id}/processes/{process}/output:watch?offset=0"
    headers = {"accept": "text/event-stream", "last-event-id": "3"}
    with server.http_stub.client.stream("GET", url, headers=headers) as response:
        *_, last_id, data = filter(None, lines(response))
    assert last_id == "id: 6"
    assert json.loads(data.removeprefix("data: "))["result"]["chunks"] == [
        {"stream": "STDOUT", "data": "ZGVm"}
    ]


def test_a_watcher_misses_nothing_of_more_output_than_is_kept(server):
    box = Box.create(server)
    expected = b"".join(b"%d\n" % number for number in range(1, 3_000_001))
    assert len(expected) > KEPT_BYTES
    process = box.start("seq 3000000")
    assert joined(box.finish(process, offset=0)) == expected
    assert joined(box.finish(process)) == expected[-KEPT_BYTES:]
    with refused("OUT_OF_RANGE", "OUTPUT_NOT_KEPT"):
        box.finish(process, offset=0)


def test_a_watcher_that_stops_reading_is_left_behind_and_told(server):
    box = Box.create(server)
    process = box.start(f"read go; head -c {4 * KEPT_BYTES} /dev/zero")
    next(stalled := box.call("WatchProcessOutput", process_id=process))
    box.type(process, b"\n")
    until(lambda: box.call("GetProcess", process_id=process).state == pb.Process.EXITED)
    with refused("OUT_OF_RANGE", "OUTPUT_NOT_KEPT"):
        list(stalled)


def test_the_watchers_of_a_quiet_process_do_not_wake_each_other(server):
    box = Box.create(server)
    process = box.start("read go; echo done")
    watchers = [box.call("WatchProcessOutput", process_id=process) for _ in range(2)]
    for watcher in watchers:
        next(watcher)
    box.type(process, b"\n")
    for outputs in map(list, watchers):
        assert joined(outputs) == b"done\n"
        assert len(outputs) <= 3  # the output, the end, and on a slow machine a heartbeat


def test_signals_reach_a_process(box):
    process = box.start("trap 'echo caught' USR1; echo ready; while :; do sleep 0.05; done")
    box.expect(process, b"ready")
    box.call("SignalProcess", process_id=process, signal="sigusr1")
    box.expect(process, b"caught")
    with refused("INVALID_ARGUMENT", "BAD_SIGNAL"):
        box.call("SignalProcess", process_id=process, signal="STOPP")
    with refused("FAILED_PRECONDITION", "NO_TERMINAL"):
        box.call("ResizeProcess", process_id=process, terminal={"rows": 1, "columns": 1})
    box.call("SignalProcess", process_id=process, signal="KILL")
    assert box.finish(process)[-1].ended.exit_code == 137
    box.call("SignalProcess", process_id=process, signal="TERM")


def test_a_terminal_runs_a_shell_that_can_be_resized_and_interrupted(box):
    shell = box.start(terminal={"rows": 24, "columns": 80})
    box.type(shell, b"stty size\n")
    box.expect(shell, b"24 80")
    assert (
        box.call("ResizeProcess", process_id=shell, terminal={"rows": 50, "columns": 99}).terminal.rows == 50
    )
    box.type(shell, b"sh -c 'stty size; exec sleep 600'\n")
    box.expect(shell, b"50 99")
    box.type(shell, b"\x03")
    box.type(shell, b"exit 7\n")
    assert box.finish(shell)[-1].ended.exit_code == 7


def test_starting_is_safe_to_retry_and_deleting_ends_the_whole_tree(box):
    sleepers = Sleepers()
    assert [box.start(sleepers.line, id="job", env={"KEY": "hidden"}) for _ in range(2)] == ["job", "job"]
    with refused("ALREADY_EXISTS", "PROCESS_EXISTS"):
        box.start("true", id="job")
    [listed] = box.call("ListProcesses").processes
    assert (listed.state, listed.command, dict(listed.env)) == (pb.Process.RUNNING, sleepers.line, {})
    until(lambda: len(sleepers.alive()) == Sleepers.COUNT)
    next(watcher := box.call("WatchProcessOutput", process_id="job"))
    box.call("DeleteProcess", process_id="job")
    assert sleepers.alive() == []
    assert list(watcher)[-1].ended.state == pb.Process.STOPPED
    with refused("NOT_FOUND", "PROCESS_NOT_FOUND"):
        box.call("GetProcess", process_id="job")


def test_a_process_that_cannot_start_leaves_nothing(box):
    with refused("FAILED_PRECONDITION", "SPAWN_FAILED", "no-such-program"):
        box.start(argv=["no-such-program"], id="job")
    with refused("INVALID_ARGUMENT", "BAD_CWD"):
        box.start("true", cwd="nowhere", id="job")
    for fields in ({}, {"command": "true", "argv": ["true"]}):
        with refused("INVALID_ARGUMENT", "BAD_COMMAND"):
            box.start(**fields)
    with refused("INVALID_ARGUMENT", "BAD_TERMINAL_SIZE"):
        box.start("true", terminal={"rows": 0, "columns": 1})
    assert not box.call("ListProcesses").processes


def test_only_the_latest_processes_that_ended_are_kept(server):
    box = Box.create(server)
    running = box.start("sleep 600")
    ended = [box.finish(box.start("true"))[-1].ended.id for _ in range(MAX_ENDED + 2)]
    first = box.call("ListProcesses", page_size=20)
    rest = box.call("ListProcesses", page_token=first.next_page_token)
    assert [each.id for each in (*first.processes, *rest.processes)] == [running, *ended[2:]]
