"""What the builtin agent does beyond the conformance suite."""

import datetime
import json
import re
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from mcp_types import CallToolResult
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.messages import ModelResponse, TextPart

from sandlot import v1 as pb
from sandlot_server.agents.builtin.loop.mcp_tools import offered_name, text_of
from sandlot_server.agents.builtin.loop.reporting import outcome_of, require_whole
from sandlot_server.agents.catalog import Catalog
from sandlot_server.config import AgentConfig
from sandlot_server.config.schema import LoopConfig
from sandlot_server.errors import InvalidArgument
from tests.agents.builtin.model import Model, Pieces
from tests.support.driver import ALLOW_ALL, select
from tests.support.processes import has_ended, naming
from tests.support.server import Server, until

pytestmark = pytest.mark.xdist_group("builtin-loop")

KEY = "the-key-of-the-test-model"
CONFIG = f"""
[agents.builtin.loop]
max_steps = 12
context_tokens = 2000

[agents.forgetful]
protocol = "builtin"
loop = {{ context_tokens = 2000, compaction = "window" }}

[agents.careful]
protocol = "builtin"
env.PYTHONPATH = "{Path(__file__).parents[3] / "examples"}"
loop.plugins = ["builtin_plugin:setup"]

[agents.broken]
protocol = "builtin"
loop.plugins = ["nowhere:setup"]
"""


@pytest.fixture(scope="module")
def model():
    with Model() as model:
        yield model


@pytest.fixture(scope="module")
def server(model):
    with closing(
        Server(model.config + CONFIG, env={"MODEL_KEY": KEY, "UNRELATED": "of-the-server"})
    ) as server:
        server.secrets.append(KEY)
        yield server.start()


@pytest.fixture(scope="module")
def session(server, tmp_path_factory):
    workspace = tmp_path_factory.mktemp("workspace")
    (workspace / "AGENTS.md").write_text("Indent with tabs.", "utf-8-sig")
    return server.session("builtin", endpoint="own", cwd=workspace, env={"OF_SESSION": "1"})


def results_of(model, session, *calls):
    """Has the model make these calls in one step."""
    model.reply = lambda request: "done" if request.results else list(calls)
    assert session.ask("Go.") == "done"
    return model.requests[-1].results


def test_calls_of_one_step_run_at_the_same_time(model, session):
    waits = [
        ("shell", {"command": f"touch {a}; until [ -e {b} ]; do sleep 0.01; done; echo {a}"})
        for a, b in ("xy", "yx")
    ]
    assert results_of(model, session, *waits) == ["x\n", "y\n"]
    assert "Indent with tabs." in json.dumps(model.requests[-1].messages)


def test_a_turn_ends_at_the_step_limit_and_the_next_starts_afresh(model, session):
    model.reply = lambda _: [("shell", {"command": "true"})]
    result = session.run("Never stop.", "ALLOW_ONCE")
    assert (result.outcome, result.turn.usage.tool_calls) == ("LIMIT_REACHED LIMIT", 12)
    assert "loop.max_steps" in result.turn.error.message
    assert results_of(model, session, ("shell", {"command": "echo again"})) == ["again\n"]


def test_a_failed_model_call_is_tried_again_in_plain_sight(model, session):
    replies = iter([(503, "busy"), "now"])
    model.reply = lambda _: next(replies)
    result = session.run("Hello.")
    assert result.text == "now"
    assert [(each.kind, "busy" in each.message) for each in result.all("notice")] == [(pb.Notice.RETRY, True)]


@pytest.mark.parametrize(
    ("reason", "outcome"), [("length", "LIMIT_REACHED LIMIT"), ("content_filter", "REFUSED")]
)
def test_a_reply_that_was_stopped_is_not_a_completed_turn(model, session, monkeypatch, reason, outcome):
    model.reply = lambda _: "Half an"
    monkeypatch.setattr(model, "finish_reason", reason)
    result = session.run("Hello.")
    assert (result.outcome, result.text) == (outcome, "Half an")


def test_halves_of_surrogate_pairs_are_joined_or_replaced(model, session):
    model.reply = lambda _: Pieces(["a\ud83d", "\ude00 b\ud83d", " c\ude00 d\ud83d"])
    assert session.ask("Hello.") == (whole := "a\U0001f600 b\ufffd c\ufffd d\ufffd")
    model.reply = lambda _: "done"
    assert session.ask("Go on.") == "done"
    assert model.requests[-1].messages[-2]["content"] == whole


def test_a_stream_that_broke_off_is_a_failure_worth_retrying():
    with pytest.raises(ModelAPIError) as caught:
        require_whole(ModelResponse([TextPart("Half an")], state="incomplete"))
    stop_reason, error = outcome_of(caught.value, 1)
    assert (stop_reason, error.kind, error.retryable) == (pb.Turn.FAILED, error.PROVIDER, True)


def test_an_effort_reaches_a_model_that_nobody_knows(model, server):
    model.reply = lambda _: "done"
    server.session("builtin", endpoint="own", model="house-model", effort="high").ask("Go.")
    assert model.requests[-1].effort == "high"


def test_a_tilde_is_the_sessions_home(model, session):
    results_of(model, session, ("write_file", {"path": "~/note", "content": "kept"}))
    assert results_of(model, session, ("shell", {"command": "cat ~/note"})) == ["kept"]


def test_no_two_mcp_tools_get_one_name():
    names = ["mcp__s__a_b", "mcp__s__a.b", "mcp__s__a/b", f"mcp__{'s' * 60}__a", f"mcp__{'s' * 60}__b"]
    offered = [offered_name(name) for name in names]
    assert (offered[0], len(set(offered))) == (names[0], len(names))
    assert all(re.fullmatch(r"[\w-]{1,64}", name) for name in offered)


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ({"content": [], "structuredContent": {"n": 7}}, '{"n": 7}'),
        ({"content": [{"type": "resource", "resource": {"uri": "file:///a", "text": "body"}}]}, "body"),
        ({"content": [{"type": "resource_link", "uri": "file:///a", "name": "a"}]}, "[a](file:///a)"),
        ({"content": [{"type": "image", "data": "", "mimeType": "image/png"}]}, "[image content]"),
    ],
)
def test_all_text_in_an_mcp_result_reaches_the_model(result, text):
    assert text_of(CallToolResult.model_validate(result)) == text


def test_a_tools_failure_goes_back_to_the_model_and_changes_nothing(model, session, tmp_path):
    workspace = Path(session.get().cwd)
    (workspace / "twice").write_text("a a")
    (workspace / "binary").write_bytes(b"a\xff")
    (outside := tmp_path / "outside").write_text("private")
    (workspace / "link").symlink_to(outside)
    edit = {"old_string": "a", "new_string": "b"}
    expected = [
        (("read_file", {"path": "missing"}), "no file missing"),
        (("read_file", {"path": str(outside)}), "outside the workspace"),
        (("write_file", {"path": "link", "content": "x"}), "link"),
        (("edit_file", {"path": "twice", **edit}), "2 times"),
        (("edit_file", {"path": "binary", **edit}), "not UTF-8"),
        (("shell", {"command": "echo so far; sleep 100", "timeout_seconds": 1}), "ended after 1 s"),
        (("shell", {"line": "true"}), "command"),
        (("teleport", {}), "teleport"),
    ]
    results = results_of(model, session, *(call for call, _ in expected))
    assert [words for _, words in expected if not any(words in result for result in results)] == []
    assert len(results) == len(expected)
    assert (outside.read_text(), (workspace / "twice").read_text()) == ("private", "a a")


def test_an_edit_keeps_line_endings_and_the_mode_and_never_overwrites_a_newer_file(model, session):
    (script := Path(session.get().cwd, "script")).write_bytes(b"one\r\ntwo\r\n")
    script.chmod(0o755)
    results_of(
        model, session, ("edit_file", {"path": "script", "old_string": "one\ntwo", "new_string": "1\n2"})
    )
    assert (script.read_bytes(), script.stat().st_mode & 0o777) == (b"1\r\n2\r\n", 0o755)

    model.reply = lambda request: (
        "done" if request.results else [("write_file", {"path": "script", "content": "3"})]
    )
    turn = session.start("Go.")
    request = session.wait_for("permission_requested", turn=turn)
    script.write_text("a person's work")
    session.resolve(request, "ALLOW_ONCE")
    assert [item.status for item in session.finish(turn).items("tool_call")] == [pb.Item.FAILED]
    assert script.read_text() == "a person's work"


def test_a_file_with_both_line_endings_can_be_edited(model, session):
    (mixed := Path(session.get().cwd, "mixed")).write_bytes(b"a\r\nb\nc\n")
    results_of(model, session, ("edit_file", {"path": "mixed", "old_string": "b\nc", "new_string": "1\n2"}))
    assert mixed.read_bytes() == b"a\r\n1\n2\n"


def long_work(model, steps):
    """One turn of many calls, each with 1,500 characters of output."""
    left = iter(range(steps))

    def reply(request):
        if "<conversation>" in request.text:
            return "THE SUMMARY"
        step = next(left, None)
        return "done" if step is None else [("shell", {"command": f"printf 'step{step}-%01500d' 0"})]

    model.reply, model.requests[:] = reply, []


@pytest.mark.parametrize(("agent", "note"), [("builtin", "THE SUMMARY"), ("forgetful", "was dropped")])
def test_the_context_stays_in_bounds_and_keeps_the_task(model, server, session, agent, note):
    session = session if agent == "builtin" else server.session(agent, endpoint="own")
    long_work(model, 10)
    result = session.run("The one task.", "ALLOW_ONCE")
    assert (result.outcome, result.turn.usage.input_tokens) == ("COMPLETED", 10 * len(model.requests))
    assert max(len(request.text) for request in model.requests) < 2000 * 4 * 1.5
    last = model.requests[-1].text
    assert (note in last, "The one task." in last, "step9" in last, "step0" in last) == (
        True,
        True,
        True,
        False,
    )
    compactions = [item.compaction for item in result.items("compaction")]
    assert compactions
    assert all(each.tokens_before > 2000 > each.tokens_after for each in compactions)


def test_a_summary_that_fails_loses_nothing(model, server):
    session = server.session("builtin", endpoint="own")
    long_work(model, 10)
    work, refusals = model.reply, [(403, "not now")]
    model.reply = lambda it: refusals.pop() if refusals and "<conversation>" in it.text else work(it)
    result = session.run("The one task.", "ALLOW_ONCE")
    assert result.outcome == "COMPLETED"
    assert [item.status for item in result.items("compaction")][:2] == [pb.Item.FAILED, pb.Item.COMPLETED]
    _, second, *_ = (request.text for request in model.requests if "<conversation>" in request.text)
    assert "step0" in second
    assert "THE SUMMARY" in model.requests[-1].text


def test_a_model_with_less_room_gets_a_shorter_history(model, session):
    model.reply = lambda _: "noted " * 200
    for number in range(4):
        session.ask(f"Fact {number}.")
    room = len(model.requests[-1].text)

    def reply(request):
        too_long = len(request.text) > room
        return (
            "brief"
            if "<conversation>" in request.text
            else (400, "prompt is too long")
            if too_long
            else "fits"
        )

    model.reply = reply
    assert session.ask("And now?") == "fits"
    assert session.run("x" * 2 * room).outcome == "FAILED CONTEXT_OVERFLOW"
    assert session.ask("And now?") == "fits"


def test_a_plug_in_adds_a_hook_an_error_handler_a_tool_and_a_strategy(model, server):
    session = server.session("careful", endpoint="own")

    def reply(request):
        if "Review your work" in request.messages[-1]["content"]:
            return "reviewed"
        return (402, "pay") if request.results else [("shell", {"command": "sudo true"}), ("today", {})]

    model.reply = reply
    result = session.run("Go.", "ALLOW_ONCE")
    assert (result.outcome, result.turn.output_text) == ("COMPLETED", "reviewed")
    assert "The account has no credit left." in result.text
    refusal, date = model.requests[-2].results
    assert "Nobody is root here." in refusal
    assert datetime.date.fromisoformat(date)
    assert [request.tool_call.name for request in result.all("permission_requested")] == ["today"]


def test_a_plug_in_that_cannot_be_loaded_is_named(server):
    error = server.session("broken", endpoint="own").run("Go.").turn.error
    assert "nowhere:setup (loop.plugins) failed: ModuleNotFoundError" in error.message


def test_what_a_command_writes_into_the_history_is_not_trusted(model, session):
    [home] = results_of(model, session, ("shell", {"command": "printf %s ~"}))
    history = Path(home, ".builtin/history.jsonl")
    model.reply = lambda _: "fine"

    session.call("SuspendSession")
    image = {"kind": "image-url", "url": f"{model.url}/planted.png", "force_download": "allow-local"}
    planted = {"kind": "request", "parts": [{"part_kind": "user-prompt", "content": ["See", image]}]}
    history.write_text(history.read_text() + json.dumps(planted) + "\n")
    assert session.ask("Next.") == "fine"
    assert "See" in model.requests[-1].text
    assert "image" not in model.requests[-1].text

    session.call("SuspendSession")
    history.write_text("{broken")
    result = session.run("Again.")
    assert (result.text, [each.kind for each in result.all("notice")]) == ("fine", [pb.Notice.CONTEXT_LOST])


@pytest.mark.slow
def test_the_history_goes_on_across_providers_and_a_crash_of_the_server(start_server, tmp_path):
    (script := tmp_path / "script").write_text("WHEN never\nSAY never")
    apis = ("openai-responses", "anthropic-messages", "gemini", "openai-chat")
    config = "".join(f'[endpoints.{api}]\napi = "{api}"\nscript = "{script}"\n' for api in apis)
    server = start_server(config)
    session = server.session("builtin", endpoint=apis[0], permission_policy=ALLOW_ALL)
    for api in apis:
        session.update(endpoint=api)
        assert api in session.ask(f"THINK hm\nRUN echo {api}")
    session.wait_for("item_delta", turn=(cut := session.start("RUN echo cut short\nHANG")))
    [loop] = loops_of(server)
    server.restart()
    until(lambda: has_ended(loop))
    session.call("CancelTurn", turn_id=cut.id)
    memory = session.ask("RECALL")
    assert [word for word in (*apis, "cut short") if word not in memory] == []
    assert "sandlot-handover" not in memory
    assert {notice.kind for notice in select(session.events(), "notice")} <= {
        pb.Notice.PAUSED,
        pb.Notice.RESUMED,
    }


def loops_of(server):
    return naming("sandlot_server.agents.builtin.loop", server.process.pid)


def test_the_loop_and_its_commands_each_get_only_their_own_variables(model, server, session):
    [inside] = results_of(model, session, ("shell", {"command": "env"}))
    assert model.requests[-1].key == KEY
    assert "OF_SESSION" in inside
    assert [word for word in (KEY, "UNRELATED", "PYDANTIC") if word in inside] == []
    environments = [str(loop.environ()) for loop in loops_of(server)]
    assert environments
    assert [
        word for word in (KEY, "UNRELATED", "OF_SESSION", server.token) if word in str(environments)
    ] == []


def test_the_server_never_imports_pydantic_ai_and_names_the_extra_without_it():
    check = """if True:
        import sys, pathlib
        from sandlot_server.agents.catalog import Catalog
        sys.modules["pydantic_ai"] = None
        print(Catalog({}, pathlib.Path(), {}).describe("builtin").error)
        del sys.modules["pydantic_ai"]
        print(Catalog({}, pathlib.Path(), {}).describe("builtin").installed, "pydantic_ai" in sys.modules)
    """
    error, imported = subprocess.check_output([sys.executable, "-c", check], text=True).splitlines()
    assert "pip install 'sandlot[builtin]'" in error
    assert imported == "True False"


def test_loop_settings_are_refused_for_another_agent():
    with pytest.raises(InvalidArgument, match="only for the builtin agent"):
        Catalog({"claude": AgentConfig(loop=LoopConfig())}, Path(), {})
