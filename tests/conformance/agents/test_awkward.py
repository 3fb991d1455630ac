"""Values that agents like to expand, schemas that they stumble on, and jobs that outlast a command."""

import json
import re
import shlex
from contextlib import closing

import pytest

from tests.support import awkward_mcp
from tests.support.awkward_mcp import ANYTHING, EITHER, decoded, stdio
from tests.support.driver import ALLOW_ALL, select
from tests.support.server import Server, until

NAME = """a b,c%41 $HOME {env:PATH} ~'"`é[x]*#?!@x;&=\\n"""
REFUSED = {"gemini": r'[\\"%]', "opencode": r"[\\?%]", "pi": r"\\"}
VALUES = [
    "$HOME ${PATH:-x} $$ $(id) `id` %PATH% %41 {env:PATH} {file:/etc/hostname} \\n \"'é😀 @README.md",
    "!echo run",
    "~/path",
    "",
]
WORD = f"!{VALUES[0]} ${{HOME}}"


@pytest.mark.slow
def test_a_job_left_in_the_background_holds_up_nothing_and_goes_on(session, file):
    job = f"until [ -e {file}.go ]; do sleep 0.1; done; echo late; touch {file}; sleep 300"
    [item] = session.run(f"RUN echo early; ({job}) &", "ALLOW_ONCE").items("tool_call")
    assert (item.status, item.tool_call.output.split()[0]) == (item.COMPLETED, "early")
    if session.get().agent in ("gemini", "opencode"):  # where it is for Sandlot to keep its output open
        file.path.with_name(f"{file.path.name}.go").touch()
        until(file.path.exists)


@pytest.mark.slow
def test_every_value_arrives_exactly(agent, tmp_path):
    name = re.sub(REFUSED.get(agent.id, "$"), "", NAME)
    (cwd := tmp_path.resolve() / name).mkdir()
    (cwd / "AGENTS.md").write_text("Indent with tabs.")
    server = Server()
    server.data_dir = server.folder / name  # which is in the path of the agent's HOME
    with closing(server), awkward_mcp.serve_http() as far:
        session = server.start().session(
            agent.id,
            cwd=cwd,
            permission_policy=ALLOW_ALL,
            system_prompt=VALUES[0],
            env={"PLAIN": VALUES[0]},
            secrets={"HIDDEN": WORD},
            tools=[
                {"name": "either", "input_schema_json": json.dumps(EITHER)},
                {"name": "anything", "input_schema_json": json.dumps(ANYTHING)},
            ],
            mcp_servers=[
                stdio("near", *VALUES, "two\nlines ${HOME}", env={"WORD": "${HIDDEN}"}),
                {"name": "far", "url": f"{far.url}/%41$HOME?a=%2F", "headers": {"X-Word": "${HIDDEN}"}},
            ],
        )
        if agent.id in ("gemini", "opencode"):
            (quoted := cwd / NAME).mkdir()
            assert "cannot use" in server.session(agent.id, cwd=quoted).run("SAY hi").turn.error.message
        system = session.ask("SYSTEM")
        assert VALUES[0] in system
        assert "Indent with tabs." in system
        assert decoded(session.ask("TOOL mcp__near__given")) == [[*VALUES, "two\nlines ${HOME}"], WORD]
        assert decoded(session.ask("TOOL mcp__far__given")) == ["/%41$HOME?a=%2F", WORD]
        for prompt in ("/help", "!id", "$skill", f"@{cwd}/AGENTS.md"):
            assert session.ask(f"{prompt}\nSAY {VALUES[0]}") == VALUES[0]

        session.call("SuspendSession")
        session.ask(f'RUN printf "%s\\n" "$PWD" "$PLAIN" "$HIDDEN" {shlex.quote(VALUES[0])} > seen')
        assert (cwd / "seen").read_text().splitlines() == [str(cwd), VALUES[0], WORD, VALUES[0]]
        written = session.run("WRITE %41$x.txt text")
        [request], [change] = written.all("permission_requested"), written.turn.file_changes
        # Gemini CLI's own tool decodes the model's argument. A rule must see the file that it then writes.
        assert change.path == ("A$x.txt" if agent.id == "gemini" else "%41$x.txt")
        assert [each.path for each in request.tool_call.file_changes] == [change.path]

        assert "7" in session.ask('TOOL mcp__near__anything {"value": 7}')
        turn = session.start('TOOL mcp__sandlot__either {"number": 7}')
        request = session.wait_for("tool_requested", turn=turn)
        session.call("AnswerToolRequest", id=request.id, output="found")
        assert json.loads(request.input_json) == {"number": 7}
        assert "found" in session.finish(turn).text

        session.ask("TOOL mcp__near__die")
        assert decoded(session.ask("TOOL mcp__near__given"))[1] == WORD
        notices = select(session.events(), "notice")
        [failure] = (each.message for each in notices if each.kind == each.MCP_SERVER_FAILED)
        assert "near stopped" in failure
