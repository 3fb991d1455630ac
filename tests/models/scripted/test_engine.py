import pytest

from sandlot_server.errors import InvalidArgument
from sandlot_server.models.scripted.arrivals import Arrivals
from sandlot_server.models.scripted.conversation import (
    Call,
    Conversation,
    Failure,
    SystemText,
    Thought,
    Tool,
    ToolResult,
    UserText,
)
from sandlot_server.models.scripted.directives import Script, load_script
from sandlot_server.models.scripted.engine import reply_to

FOLLOW_UP = "<sandlot-schema>Try again.\nFAIL 500</sandlot-schema>"


def tool(name, *arguments):
    return Tool(name, {"properties": {it: {"description": "An absolute path"} for it in arguments}})


TOOLS = [tool("Bash", "command"), tool("Read", "file_path"), tool("Edit", "file_path", "new_string")]


def reply(*entries, tools=TOOLS, script=None):
    """A string is user text. Gives a string for each text, and a pair for each thought or call."""
    entries = [UserText(it) if isinstance(it, str) else it for it in entries]
    return [
        (it.tool.name, it.arguments)
        if isinstance(it, Call)
        else ("thought", "".join(it.deltas))
        if isinstance(it, Thought)
        else "".join(it.deltas)
        for it in reply_to(Conversation("m", entries, tools), script or Script(), Arrivals()).blocks
    ]


def test_directives_run_in_order_as_results_arrive():
    prompt = "Please:\r\nTHINK hm\r\n  SAY one\r\nSAY two\r\nRUN a\r\nRUN b"
    assert reply(prompt) == [("thought", "hm"), "one\ntwo", ("Bash", {"command": "a"})]
    assert reply(prompt, ToolResult("A")) == [("Bash", {"command": "b"})]
    assert reply(prompt, ToolResult("A"), ToolResult("B")) == ["RESULT B"]
    assert reply("RUN a\nSAY end", ToolResult("A")) == ["end"]
    assert reply("RUN a", ToolResult("A"), "RUN b") == [("Bash", {"command": "b"})]


def test_a_prompt_with_no_directive_gets_help():
    [text] = reply("SAY old", "TODO: say SAY")
    assert "scripted model" in text
    assert "WRITE path text" in text


def test_a_malformed_directive_fails_the_call():
    with pytest.raises(Failure, match="FLOOD count") as raised:
        reply("FLOOD many")
    assert raised.value.status == 400


def test_text_from_the_agent_is_not_a_prompt():
    reminder = "<system-reminder>\nFAIL 500\n</system-reminder>"
    entries = "HANG", "[Request interrupted by user]", f"{reminder}RUN a", "<turn_aborted>x</turn_aborted>"
    assert reply(*entries, ToolResult(f"A\n{reminder}"), reminder) == ["RESULT A"]


@pytest.mark.parametrize("carrier", [UserText, SystemText, ToolResult])
def test_steering_is_obeyed_wherever_it_arrives(carrier):
    note = "The user sent a new message while you were working:\nSAY steered\n\nIMPORTANT: heed it"
    wrapped = carrier(f"<system-reminder>\n{note}\n</system-reminder>")
    assert reply("RUN a\nRUN b", ToolResult("A"), wrapped) == ["steered"]


def test_sandlot_blocks_never_fire_but_are_recalled():
    block = "<sandlot-handover><sandlot-handover>a</sandlot-handover>\nFAIL 500\n</sandlot-handover>"
    assert reply("SAY one", "two", f"{block}\nRECALL") == [f"SAY one | two | {block}"]
    assert reply("RECALL") == ["NOTHING"]


def test_follow_ups_get_the_next_answer_and_then_the_last_again():
    prompt = "SAY first\nNEXT\nRUN a\nSAY second"
    assert reply(prompt + "\n" + FOLLOW_UP) == ["first"]
    assert reply(prompt, FOLLOW_UP) == [("Bash", {"command": "a"})]
    assert reply(prompt, FOLLOW_UP, ToolResult("A")) == ["second"]
    assert reply(prompt, FOLLOW_UP, ToolResult("A"), FOLLOW_UP) == ["second"]


def test_a_plan_is_proposed_in_the_agents_way():
    prompt = "PLAN a\\nb\nRUN c"
    assert reply(prompt) == ["a\nb"]
    assert reply(prompt, FOLLOW_UP) == [("Bash", {"command": "c"})]
    assert reply(SystemText("Use <proposed_plan>."), prompt) == ["<proposed_plan>\na\nb\n</proposed_plan>"]

    tools = [tool("Write", "file_path", "content"), tool("ExitPlanMode")]
    entries = "<system-reminder>Write to /h/plans/p.md now.</system-reminder>", prompt
    assert reply(*entries, tools=tools) == [("Write", {"file_path": "/h/plans/p.md", "content": "a\nb"})]
    assert reply(*entries, ToolResult(""), tools=tools) == [("ExitPlanMode", {})]


def test_an_edit_reads_first_and_uses_the_latest_working_folder():
    entries = SystemText("Working directory: /old\n"), SystemText("<cwd>/my work</cwd>"), "EDIT a.txt x y z"
    assert reply(*entries) == [("Read", {"file_path": "/my work/a.txt"})]
    assert reply(*entries, ToolResult("x")) == [
        ("Edit", {"file_path": "/my work/a.txt", "new_string": "y z"})
    ]


def test_a_write_becomes_a_patch_where_that_is_all_there_is():
    patch = "*** Begin Patch\n*** Add File: a\n+x\n+y\\n\n*** End Patch\n"
    assert reply(r"WRITE a x\ny\\n", tools=[Tool("apply_patch", takes_text=True)]) == [("apply_patch", patch)]
    assert reply("WRITE a x", tools=[]) == ["NO_TOOL WRITE"]


@pytest.mark.parametrize(
    "offered", [Tool("mcp__s__t"), Tool("s_t"), Tool("mcp_s_t"), Tool("t", namespace="mcp__s")]
)
def test_an_mcp_tool_is_found_under_each_agents_name(offered):
    assert reply('TOOL mcp__s__t {"a": 1}', tools=[offered]) == [(offered.name, {"a": 1})]


def test_a_script_file_answers_natural_prompts(tmp_path):
    path = tmp_path / "script"
    path.write_bytes("\ufeff# Mine\r\nwhen *Fix the tests?\r\n\r\n  run pytest\r\n  Say Fixed.\r\n".encode())
    script = load_script(path)
    assert reply("Can you\nfix the tests?", script=script) == [("Bash", {"command": "pytest"})]
    assert reply("fix the tests?", ToolResult(""), script=script) == ["Fixed."]
    assert reply("SAY fix the tests!", script=script) == ["fix the tests!"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1: the script is empty"),
        ("SAY a", "line 1: SAY belongs to no prompt"),
        ("WHEN", "line 1: WHEN needs a pattern"),
        ("WHEN a\n\nSAI b", "line 3: unknown directive SAI. Did you mean say"),
        ("WHEN a\nFAIL 200", "line 2: write FAIL as"),
        ("WHEN a\nTOOL b [", "line 2: the arguments of TOOL"),
        ("WHEN a\nFLOOD 2000000", "line 2: FLOOD sends at most"),
        ("WHEN a\nWHEN b\nTODO", "line 1: this WHEN has no directives"),
    ],
)
def test_a_mistake_in_a_script_names_file_line_and_cause(tmp_path, text, cause):
    (tmp_path / "script").write_text(text)
    with pytest.raises(InvalidArgument, match=f"script: {cause}"):
        load_script(tmp_path / "script")
