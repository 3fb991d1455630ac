"""No turn runs in a workspace that is gone, and the failure's remedies work."""

import shutil
from pathlib import Path

from sandlot import v1 as pb
from tests.support.box import Box
from tests.support.driver import ALLOW_ALL
from tests.support.server import FAKE


def as_toml(table, prefix=""):
    for key, value in table.items():
        yield from as_toml(value, f"{key}.") if isinstance(value, dict) else [f'{prefix}{key} = "{value}"']


def check_fails(session, folder, remedy):
    result = session.run("RUN touch lost")
    assert result.outcome == "FAILED START_FAILED"
    assert folder in result.turn.error.message and remedy in result.turn.error.message


def test_a_workspace_that_was_removed_between_turns(place, start_server):
    server = start_server("\n".join(["[sandboxes]", *as_toml(place.config), ""]), env=place.environ)
    agent = "codex" if place.engine else FAKE  # the image has no Python
    session = server.session(agent, sandbox=place.fields, permission_policy=ALLOW_ALL)
    session.ask("RUN touch first")
    folder, box = session.get().cwd, Box.of(server, session)

    shutil.rmtree(Path(folder))
    Path(folder).mkdir()  # as by a fresh clone, while the agent is still in the former folder
    session.ask("RUN touch second")
    assert box.exec("ls").stdout == "second\n"

    shutil.rmtree(folder)
    for _ in ("with a live agent", "and without"):
        check_fails(session, folder, "allow_empty_workspace")
    assert "touch first" in session.ask("RECALL", allow_empty_workspace=True)
    assert [event.notice.kind for event in session.events()].count(pb.Notice.WORKSPACE_LOST) == 1
    session.ask("RUN touch third")
    assert box.exec("ls").stdout == "third\n"
