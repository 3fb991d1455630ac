"""Path rules hold whichever way an agent goes to a file, and a request shows what an edit would lose."""

import json
import uuid

import pytest

from sandlot import v1 as pb
from tests.conformance.agents.subjects import SCRATCH

SECRET = "the-private-word"
Request = pb.PermissionRequest
SEARCH_TOOLS = {"gemini": "grep_search"}  # the others search with a command


@pytest.fixture
def folder(agent):
    (folder := agent.workspace / SCRATCH / uuid.uuid4().hex[:8]).mkdir()
    return folder


@pytest.mark.needs("permissions")
def test_a_denied_file_reaches_the_model_neither_by_a_link_nor_by_a_search(agent, session, folder):
    (folder / "server.key").write_text(f"KEY={SECRET}\n")
    (folder / "notes.txt").symlink_to("server.key")
    rule = {"action": "DENY", "category": "READ", "path": "**/*.key"}
    session.update(permission_policy={"default_action": "ALLOW", "rules": [rule]})
    search = f"RUN grep -r KEY {folder}"
    if tool := SEARCH_TOOLS.get(agent.id):
        search = f"TOOL {tool} {json.dumps({'pattern': 'KEY', 'dir_path': str(folder)})}"
    result = session.run(f"READ {folder}/notes.txt\nRESULT\n{search}\nRESULT", "DENY")
    read, searched = result.all("permission_resolved")
    assert [(it.decision, it.decider) for it in (read, searched)] == [
        (Request.DENY, Request.RULE),
        (Request.DENY, Request.CALLER),
    ]
    assert f"{folder.name}/server.key" in searched.title
    assert result.outcome == "COMPLETED"
    assert SECRET not in str(result.events)
    (folder / "server.key").unlink()


@pytest.mark.needs("permissions")
def test_a_request_to_overwrite_a_file_shows_what_it_holds(session, folder):
    (file := folder / "thesis.txt").write_text("chapter one\nchapter two\n")
    session.ask(f"READ {file}")  # Claude Code overwrites only what it has read
    result = session.run(f"WRITE {file} oops", "DENY")
    [request] = result.all("permission_requested")
    [change] = request.tool_call.file_changes
    assert change.kind == change.MODIFIED
    assert change.diff.endswith("\n-chapter one\n-chapter two\n+oops\n")
    assert file.read_text() == "chapter one\nchapter two\n"
