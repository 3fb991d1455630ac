"""The page shows what really happened, and no slip destroys anything."""

import pytest
from playwright.sync_api import expect

from tests.conformance.agents.test_inputs import PNG
from tests.inspector.page import (
    button,
    choose,
    open_tab,
    permission,
    press_alone,
    prompt_box,
    said,
    send,
    state,
    transcript,
)

pytestmark = pytest.mark.system

PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}


def endings(session):
    return [
        turn.StopReason.Name(turn.stop_reason) for turn in session.call("ListTurns").turns if turn.stop_reason
    ]


def test_a_removed_prompt_and_a_failed_turn(visit, server, tmp_path):
    session = server.session(cwd=tmp_path)
    session.start("AWAIT go\nFAIL 401 bad key")
    session.start("SAY never")
    page = visit(server, f"sessions/{session.id}")
    button(page, "Remove from the queue").click()
    expect(page.locator(".removed")).to_contain_text("It never ranSAY never")
    expect(transcript(page)).not_to_contain_text("Cancelled")
    (tmp_path / "go").touch()
    expect(page.locator(".failure")).to_contain_text("valid key")
    expect(page.get_by_role("navigation", name="Sessions")).to_contain_text("Failed")
    send(page, "SAY fine")
    expect(page.get_by_role("navigation", name="Sessions")).to_contain_text("Idle")


def test_a_wait_is_no_part_of_a_command_and_the_bars_fill_the_turn(visit, server):
    session = server.session()
    turn = session.start("SLEEP 0.3\nPERMIT true\nSAY done")
    page = visit(server, f"sessions/{session.id}")
    expect(button(page, "Allow once")).to_be_enabled()
    press_alone(page, "y")
    expect(page.locator(".fold", has_text="Allowed by").locator("button small")).to_contain_text(" ms")
    session.finish(turn)
    session.call("RewindSession", turn_id=turn.id)

    open_tab(page, "Timeline")
    expect(page.locator(".turn")).to_contain_text("Rewound")
    expect(page.locator(".step")).to_contain_text(
        ["Starting", "The model", "Waits for permission", "Checkpoint"]
    )
    widths = page.locator(".bar").evaluate_all("(bars) => bars.map((bar) => parseFloat(bar.style.width))")
    assert sum(widths) == pytest.approx(100, abs=0.1)
    page.get_by_role("link", name="Waits for permission").click()
    expect(page.locator(".event").first).to_contain_text("permission_requested")
    expect(page.locator(".event").last).to_contain_text("permission_resolved")


def test_nothing_is_allowed_before_its_end_has_been_in_view(visit, server):
    session = server.session()
    session.start(f"PERMIT echo {'long ' * 150}; rm -f x")
    page = visit(server, f"sessions/{session.id}", **PHONE)
    more = page.get_by_role("button", name="There is more below")
    expect(button(page, "Deny")).to_be_enabled()
    expect(button(page, "Allow once")).to_be_disabled()
    more.tap()
    page.locator(".preview").evaluate("(box) => box.scrollTo(0, box.scrollHeight)")
    expect(more).to_be_hidden()
    expect(button(page, "Allow once")).to_be_enabled()


def test_double_clicks_and_stray_words(visit, server):
    session = server.session()
    page = visit(server, f"sessions/{session.id}")
    for prompt, name in ("HANG", "Send"), ("PERMIT true", "Queue"):
        prompt_box(page).fill(prompt)
        button(page, name).dblclick(delay=80)
        expect(prompt_box(page)).to_be_empty()
    assert endings(session) == []
    button(page, "Stop").dblclick(delay=150)
    expect(button(page, "Deny")).to_be_enabled()
    page.keyboard.type("any day a", delay=150)
    press_alone(page, "x")
    assert endings(session) == ["CANCELLED"] and state(page).inner_text() == "Waiting"

    choose(page, "Suspend")
    expect(page.get_by_role("dialog")).to_contain_text("This cancels 1 turn:PERMIT true")
    button(page, "Cancel").click()
    assert endings(session) == ["CANCELLED"]


def test_attachments_and_answers_are_kept(visit, server, tmp_path):
    session = server.session()
    page = visit(server, f"sessions/{session.id}")
    (tmp_path / "cat.png").write_bytes(PNG)
    (tmp_path / "huge.bin").write_bytes(bytes(32 << 20))
    page.locator("input[type=file]").set_input_files([tmp_path / "cat.png", tmp_path / "huge.bin"])
    expect(page.get_by_role("alert")).to_contain_text("huge.bin")
    open_tab(page, "Events")
    open_tab(page, "Transcript")
    send(page, "ASK text")
    expect(transcript(page).get_by_role("img", name="cat.png")).to_have_js_property("complete", True)
    page.get_by_label("Your own answer").fill("mauve")
    page.reload()
    expect(page.get_by_label("Your own answer")).to_have_value("mauve")


def test_files_follow_a_turn_and_an_upload_asks(visit, server, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real/inside.txt").touch()
    (tmp_path / "linked").symlink_to("real")
    session = server.session(cwd=tmp_path)
    page = visit(server, f"sessions/{session.id}/files")
    expect(page.get_by_role("link", name="linked")).to_be_visible()

    (tmp_path / "late.txt").write_text("mine")
    asked = []
    page.on("dialog", lambda dialog: asked.append(dialog.message) or dialog.dismiss())
    with page.expect_event("dialog"):
        page.locator("input[type=file]").set_input_files({"name": "late.txt", "mimeType": "", "buffer": b"x"})
    assert (asked, (tmp_path / "late.txt").read_text()) == (["Replace late.txt?"], "mine")

    session.start("RUN touch made\nAWAIT go")
    expect(page.get_by_role("link", name="made")).to_be_visible()
    (tmp_path / "go").touch()
    expect(page.get_by_role("link", name="made")).to_contain_text("New")
    page.get_by_role("link", name="linked").click()
    expect(page.get_by_role("link", name="inside.txt")).to_be_visible()

    page.route("**/files:write*", lambda route: route.abort())
    page.locator("input[type=file]").set_input_files({"name": "lost.txt", "mimeType": "", "buffer": b"x"})
    expect(page.get_by_role("alert")).to_contain_text("lost.txt was not sent")


def test_the_transcript_follows_through_approvals(visit, server):
    session = server.session()
    session.start("PERMIT seq 40\nSAY more\nWRITE a.txt x\n" * 3 + "SAY The end.")
    page = visit(server, f"sessions/{session.id}")
    for asked in ["Run this command?", "Make this change?"] * 3:
        button(permission(page).filter(has_text=asked), "Allow once").click()
    expect(said(page).last).to_contain_text("The end.")
    expect(page.locator(".turn-end")).to_be_in_viewport()


def test_w_visits_every_waiting_session(visit, server):
    sessions = [server.session() for _ in range(3)]
    for session in sessions:
        session.wait_for("permission_requested", turn=session.start("PERMIT true"))
    page = visit(server)
    expect(page).to_have_title("(3) Needs you · Sandlot")
    for session in reversed(sessions):
        page.keyboard.press("w")
        expect(page.get_by_role("heading", level=1)).to_have_text(session.id)
