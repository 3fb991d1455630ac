from google.protobuf import json_format

from sandlot import v1 as pb
from tests.support.archives import download
from tests.support.driver import ALLOW_ALL, refused

LONG = 1_200_000


def test_json_lines_are_the_items_with_nothing_cut_short(server):
    session = server.session()
    session.ask("SAY hello\nRUN echo wörld")
    session.ask(f"BIG {LONG}")
    *items, long = (json_format.Parse(line, pb.Item()) for line in download(session, "JSONL").splitlines())
    assert items == list(session.call("ListItems").items)[: len(items)]
    assert len(items) == 4
    assert (long.agent_message.text, list(long.truncated)) == ("x" * LONG, [])


def test_markdown_shows_each_kind_of_item(server):
    session = server.session(id="log", permission_policy=ALLOW_ALL)
    prompt = "THINK hm\nTODO\nRUN echo out\nWRITE a.txt new\nAGENT SAY nested"
    session.ask(prompt)
    text = download(session, "MARKDOWN").decode()
    assert text.startswith(f"# Session log\n\n## User\n\n{prompt}\n\n### Reasoning\n\nhm\n")
    assert "- [x] first\n- [ ] second" in text
    assert "### shell (completed)\n\n```sh\necho out\n```\n\n```\nout\n```" in text
    assert "```diff\n--- /dev/null\n+++ b/a.txt\n@@ -0,0 +1 @@\n+new\n```" in text
    assert "> ## Agent\n> \n> nested" in text


def test_in_markdown_an_agents_text_is_no_html_and_fetches_no_image(server):
    session = server.session()
    session.ask("SAY <img src=x> ![a](b) `<kept>`")
    session.ask(r"RUN printf '\140\140\140\n\074b>'")
    text = download(session, "MARKDOWN").decode()
    assert "## Agent\n\n&lt;img src=x> !\\[a](b) `<kept>`" in text
    assert "````\n```\n<b>\n````" in text


def test_an_empty_session_gives_an_empty_file_and_an_unknown_format_is_refused(server):
    session = server.session()
    assert download(session, "JSONL") == b""
    with refused("INVALID_ARGUMENT", "MALFORMED_REQUEST", saying="MARKDOWN"):
        download(session, 99)
    with refused("NOT_FOUND"):
        download(server.driver("absent"), "JSONL")


def test_markdown_lists_each_turns_changed_files_and_marks_the_rewound_turns(server):
    session = server.session("keeper", permission_policy=ALLOW_ALL)
    session.ask("RUN seq 3 > a.txt")
    turn = session.run(r"RUN echo 1 > a.txt; printf '\0' > \`b\`").turn
    rewind = session.call("RewindSession", turn_id=turn.id)
    _, kept, rewound = download(session, "MARKDOWN").decode().split("\n## User")
    assert kept.endswith("### Changed files\n\n- `a.txt`: added, +3 -0\n") and "rewound" not in kept
    assert rewound.startswith(" (rewound)\n\n*This turn was rewound.")
    assert "- `a.txt`: modified, +0 -2\n" in rewound and "- `` `b` ``: added, binary\n" in rewound
    session.call("RewindSession", undo_id=rewind.id)
    assert b"rewound" not in download(session, "MARKDOWN")
