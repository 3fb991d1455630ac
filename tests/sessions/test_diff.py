"""GetDiff, GetPatch and PreviewRewind, and rewinds among other people's work, through a real server."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandlot import v1 as pb
from tests.support.driver import refused, select
from tests.support.repositories import commit_all, contents, git, numbered, write
from tests.support.server import FORKABLE_AGENT


def paths(session, **turns):
    return [change.path for change in session.call("GetDiff", **turns).file_changes]


def test_a_diff_covers_the_session_or_a_range_and_follows_rewinds(server, tmp_path):
    session = server.session(cwd=tmp_path)
    nothing = session.call("GetDiff")
    for name in "abc":
        session.run(f"RUN echo {name} > {name}", id=name)
    write(tmp_path, {"mine": "a person's"})
    whole = session.call("GetDiff")
    assert (whole.total_files, whole.added_lines, paths(session)) == (3, 3, ["a", "b", "c"])
    assert paths(session, from_turn_id="b") == ["b", "c"]
    assert paths(session, from_turn_id="b", to_turn_id="b") == ["b"]

    first = session.call("GetDiff", page_size=2)
    rest = session.call("GetDiff", page_size=2, page_token=first.next_page_token)
    assert [*first.file_changes, *rest.file_changes] == list(whole.file_changes)
    assert (rest.digest, rest.next_page_token) == (whole.digest, "")

    session.call("RewindSession", turn_id="b", id="back")
    session.run("RUN touch d", id="d")
    assert (paths(session), paths(session, to_turn_id="b")) == (["a", "d"], ["a", "b"])
    with refused("INVALID_ARGUMENT", "BAD_PAGE", "changed"):
        session.call("GetDiff", page_token=first.next_page_token)
    session.call("RewindSession", undo_id="back")
    assert paths(session) == ["a", "b", "c", "d"]
    session.run("RUN rm d")
    assert session.call("GetDiff").digest == whole.digest != nothing.digest
    session.call("RewindSession", turn_id="a", keep_files=True)
    assert session.call("GetDiff").digest == whole.digest
    session.call("RewindSession", turn_id="a")
    assert (session.call("GetDiff"), set(contents(tmp_path))) == (nothing, {"mine"})
    session.call("RewindSession", turn_id="c")
    assert (paths(session), set(contents(tmp_path))) == (["a", "b"], {"a", "b", "mine"})

    with refused("INVALID_ARGUMENT", "BAD_RANGE"):
        session.call("GetDiff", from_turn_id="c", to_turn_id="a")
    with refused("NOT_FOUND", "TURN_NOT_FOUND"):
        session.call("GetDiff", to_turn_id="other")
    with refused("FAILED_PRECONDITION", "TURN_NOT_RUN"):
        session.call("GetDiff", to_turn_id=session.start("HANG").id)
    session.call("SuspendSession")


def test_a_patch_from_a_subfolder_applies_exactly_and_the_diff_is_masked(server, tmp_path):
    write(top := tmp_path / "top", {"pkg/old": numbered(9), "pkg/latin": b"caf\xe9\r\n", "pkg/run": "x"})
    commit_all(top)
    shutil.copytree(top, copy := tmp_path / "copy")
    session = server.session(cwd=top / "pkg", secrets={"KEY": "a-secret-value"})
    session.run("RUN mv old new; printf '\\351\\n' >> latin; chmod +x run; ln -s run link; echo $KEY > key")
    session.run("RUN head -c 3000 /dev/zero > zeros")
    git(copy / "pkg", "apply", stdin=b"".join(piece.data for piece in session.call("GetPatch")))
    assert contents(copy, with_git=False) == contents(top, with_git=False)
    assert "+[masked]" in str(session.call("GetDiff"))


def test_a_turn_with_no_checkpoint_is_an_error_and_no_empty_diff(server_with, tmp_path):
    session = server_with("[checkpoints]\nmax_files = 2").session(cwd=tmp_path)
    turn = session.run("RUN touch a b c").turn
    for name, fields in (("GetDiff", {}), ("RewindSession", {"turn_id": turn.id})):
        with refused("FAILED_PRECONDITION", "NO_CHECKPOINT", "max_files"):
            session.call(name, **fields)


def test_a_rewind_keeps_other_work_and_names_what_conflicts(server_with, tmp_path):
    write(tmp_path, {"merged": numbered(9), "clash": "old\n"})
    session = server_with(FORKABLE_AGENT).session("forkable", cwd=tmp_path)
    turn = session.run("RUN touch made; sed -i '1s/.*/agent/' merged clash").turn
    session.fork().run("RUN touch forked")
    write(tmp_path, {"merged": numbered(9, l1="agent", l9="mine"), "clash": "mine\n", "thesis": "mine"})
    session.update(agent="fake")
    later = contents(tmp_path)

    preview = session.call("PreviewRewind", turn_id=turn.id)
    assert (preview.conflicts, preview.forgotten_turn_ids) == (["clash"], [turn.id])
    assert (preview.swaps_agent, preview.agent_choice.agent) == (True, "forkable")
    with refused("FAILED_PRECONDITION", "REWIND_CONFLICT", "'clash'"):
        session.call("RewindSession", turn_id=turn.id, id="back")
    assert (contents(tmp_path), session.get().agent) == (later, "fake")

    rewind = session.call("RewindSession", turn_id=turn.id, id="back", force=True)
    assert (rewind.file_changes, rewind.conflicts) == (preview.file_changes, ["clash"])
    assert {path: data.decode() for path, (data, _) in contents(tmp_path).items()} == {
        "merged": numbered(9, l9="mine"),
        "clash": "old\n",
        "thesis": "mine",
        "forked": "",
    }

    write(tmp_path, {"made": "mine"})
    assert session.call("PreviewRewind", undo_id="back").conflicts == ["made"]
    with refused("FAILED_PRECONDITION", "REWIND_CONFLICT", "'made'"):
        session.call("RewindSession", undo_id="back")
    (tmp_path / "made").unlink()
    session.call("RewindSession", undo_id="back")
    assert contents(tmp_path) == later


@pytest.fixture
def paused_git(start_server, tmp_path):
    """A server whose git stops once, at the command that `pause-at` names, until the gate is opened."""
    os.mkfifo(gate := tmp_path / "gate")
    script = f"""#!/bin/sh
if [ "$1" = "$(/bin/cat {tmp_path}/pause-at)" ]; then echo > {tmp_path}/pause-at; read _ < {gate}; fi
exec {shutil.which("git")} "$@"
"""
    write(tmp_path, {"bin/git": script, "pause-at": "", "workspace/sub/file": numbered(9)})
    (tmp_path / "bin/git").chmod(0o755)
    return start_server(env={"PATH": f"{tmp_path}/bin:{os.defpath}"})


def test_no_turn_starts_in_the_folder_during_a_rewind(paused_git, tmp_path):
    session, other = (paused_git.session(cwd=tmp_path / name) for name in ("workspace", "workspace/sub"))
    turn = session.run("RUN sed -i '1s/.*/agent/' sub/file").turn
    other.ask("SAY ready")
    write(tmp_path, {"workspace/sub/file": numbered(9, l1="agent", l9="mine"), "pause-at": "merge-file"})
    with ThreadPoolExecutor() as threads:
        rewinding = threads.submit(session.call, "RewindSession", turn_id=turn.id)
        with (tmp_path / "gate").open("w"):
            waiting = other.start("RUN head -1 file")
            assert other.call("GetTurn", turn_id=waiting.id).state == pb.Turn.QUEUED
        rewinding.result()
    assert "line 1" in other.finish(waiting).items("tool_call")[0].tool_call.output


def test_a_rewind_that_a_crash_cut_off_is_finished_by_the_next_server_and_can_be_undone(paused_git, tmp_path):
    session = paused_git.session(cwd=(workspace := tmp_path / "workspace"))
    before = contents(workspace)
    turn = session.run("RUN echo new > sub/file; touch made").turn
    after = contents(workspace)
    (tmp_path / "bin/git").write_text(
        (tmp_path / "bin/git").read_text().replace("if [", f"if [ ! -e {workspace}/made ] && [")
    )
    write(tmp_path, {"pause-at": "cat-file"})
    with ThreadPoolExecutor() as threads:
        threads.submit(session.call, "RewindSession", turn_id=turn.id, id="back")
        with (tmp_path / "gate").open("w"):
            paused_git.restart()
    [rewound] = select(session.events(), "session_rewound")
    assert (contents(workspace), len(rewound.file_changes)) == (before, 2)
    assert session.call("RewindSession", turn_id=turn.id, id="back") == rewound
    assert "sub/file" not in session.ask("ECHO")
    session.call("RewindSession", undo_id="back")
    assert contents(workspace) == after
