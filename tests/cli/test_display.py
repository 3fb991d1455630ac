"""What a person is shown of a stream of events."""

import pytest

from sandlot import v1 as pb
from sandlot_server.cli.display import Display
from sandlot_server.cli.screen import Screen


def command(status, output=""):
    call = {"category": "COMMAND", "command": {"line": "make"}, "output": output}
    return pb.Item(id="call", turn_id="turn", status=status, tool_call=call)


@pytest.mark.parametrize(
    ("preview", "shown"),
    [
        ("", ["│ one", "│ two"]),
        ("on", ["│ one", "│ two"]),
        ("one\ntwo\n", ["│ one", "│ two"]),
        ("two", ["│ two", "the whole output:", "│ one", "│ two"]),
    ],
)
def test_output_that_the_deltas_left_out_is_shown(capsys, preview, shown):
    display = Display(Screen(), verbose=False)
    display.show(pb.Event(item_started=command("IN_PROGRESS")))
    display.show(pb.Event(item_delta={"item_id": "call", "text": preview}))
    display.show(pb.Event(item_completed=command("COMPLETED", "one\ntwo\n")))
    assert [line.strip() for line in capsys.readouterr().err.splitlines()] == ["$ make", *shown]


def test_work_that_outlives_its_turn_is_named(capsys):
    display = Display(Screen(), verbose=False)
    display.show(pb.Event(item_started=command("IN_PROGRESS")))
    display.show(pb.Event(item_updated=command("DETACHED")))
    display.show(pb.Event(turn_ended={"id": "turn", "stop_reason": "COMPLETED"}))
    assert "Still running: $ make" in capsys.readouterr().err
