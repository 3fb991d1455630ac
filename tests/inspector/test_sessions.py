import subprocess

import pytest
from playwright.sync_api import expect

from sandlot import v1 as pb
from tests.clients import scenario
from tests.inspector.page import (
    button,
    choose,
    permission,
    press_alone,
    prompt_box,
    said,
    send,
    state,
    transcript,
)
from tests.support.driver import ALLOW_ALL
from tests.support.server import install

pytestmark = pytest.mark.system


def test_create_prompt_approve_lose_the_connection_and_finish(visit, server, tmp_path):
    with scenario.dropped_in_mid_turn(server, tmp_path) as cutter:
        page = visit(server, url=cutter.url)
        page.get_by_label("First prompt").fill(scenario.PROMPT)
        page.get_by_role("combobox", name="Agent", exact=True).select_option(scenario.AGENT)
        button(page, "Try the scripted model").click()
        page.get_by_label("Workspace").fill(str(tmp_path))
        button(page, "Start session").click()

        expect(permission(page)).to_contain_text("touch started; until")
        expect(page).to_have_title("(1) Needs you · Sandlot")
        button(page, "Allow once").click()
        expect(transcript(page)).to_contain_text("Completed")
        expect(said(page)).to_have_text(["Before.", "After."])
        expect(transcript(page)).to_contain_text("Allowed by inspector")
        expect(page).to_have_title("Sandlot")


def test_a_reload_and_a_restart_lose_nothing(visit, start_server):
    server = start_server(http=True)
    session = server.session()
    page = visit(server, f"sessions/{session.id}")
    send(page, "SAY first\nPERMIT true")
    expect(permission(page)).to_be_visible()
    prompt_box(page).fill("SAY half written")

    page.reload()
    expect(said(page)).to_have_text(["first"])
    expect(permission(page)).to_be_visible()
    expect(prompt_box(page)).to_have_value("SAY half written")

    server.process.kill()
    expect(page.get_by_text("out of reach")).to_be_visible()
    prompt_box(page).press("Enter")
    server.restart()
    expect(page.get_by_text("out of reach")).to_be_hidden()
    expect(transcript(page)).to_contain_text("Parked The server stopped.")
    permission(page).get_by_role("button", name="Deny").first.click()
    expect(said(page).last).to_have_text("half written")
    expect(permission(page)).to_be_hidden()
    assert len(session.call("ListTurns").turns) == 2


def test_each_kind_of_work_is_shown(visit, server):
    session = server.session(permission_policy=ALLOW_ALL)
    page = visit(server, f"sessions/{session.id}", viewport={"width": 1200, "height": 1400})
    send(page, "THINK pondering\nTODO\nAGENT AGENT SAY deep\nRUN echo $((6 * 7)); exit 3\nWRITE a.txt fresh")
    shown = transcript(page)
    expect(shown).to_contain_text("1 file changed")
    expect(shown.locator(".reasoning")).to_contain_text("pondering")
    expect(shown.get_by_role("list", name="Plan").get_by_role("listitem")).to_have_count(2)
    expect(shown.locator(".nested", has_text="deep")).to_have_css("--depth", "2")
    expect(shown.locator(".fold", has_text="Exit 3").locator("pre")).to_have_text("42")
    expect(shown.locator(".diff .added")).to_have_text("+fresh")

    send(page, "BIG 1500000")
    shown.get_by_role("button", name="Load all 1.4 MiB").click()
    expect(shown.get_by_role("button", name="Show 1.4 MiB more")).to_be_visible()


def test_requests_are_answered_by_key(visit, server):
    session = server.session()
    session.start("PERMIT echo one\nPERMIT echo two\nASK")
    session.wait_for("permission_requested")
    server.session()  # newer, and still listed after the one that waits
    page = visit(server)
    links = page.get_by_role("navigation", name="Sessions").get_by_role("link")
    expect(links).to_have_count(2)
    expect(links.first).to_contain_text(session.id)

    page.keyboard.press("w")
    for command, key in (("echo one", "y"), ("echo two", "n")):
        expect(permission(page)).to_contain_text(command)
        expect(button(page, "Deny")).to_be_enabled()
        page.keyboard.press("/")
        page.keyboard.type("any")  # typing answers nothing
        page.keyboard.press("Escape")
        press_alone(page, key)
    expect(page.get_by_role("form", name="Question")).to_be_visible()
    page.keyboard.press("2")
    page.keyboard.press("Enter")
    expect(state(page)).to_have_text("Idle")
    decisions = [request.decision for request in session.call("ListPermissionRequests").permission_requests]
    assert decisions == [pb.PermissionRequest.ALLOW_ONCE, pb.PermissionRequest.DENY]
    assert session.call("ListQuestions").questions[0].answers[0].choices == ["blue"]


def test_steer_queue_and_stop(visit, server):
    session = server.session()
    page = visit(server, f"sessions/{session.id}")
    send(page, "SAY working\nHANG")
    expect(said(page)).to_have_text(["working"])
    prompt_box(page).fill("SAY this way")
    button(page, "Steer").click()
    expect(transcript(page)).to_contain_text("Steer · not yet with the modelSAY this way")
    expect(prompt_box(page)).to_be_empty()

    page.locator("input[type=file]").set_input_files({"name": "a.txt", "mimeType": "", "buffer": b"abc"})
    prompt_box(page).fill("SAY next")
    button(page, "Queue").click()
    expect(page.locator(".queued")).to_contain_text("SAY next")
    button(page, "Stop").click()
    expect(said(page).last).to_have_text("next")
    expect(transcript(page)).to_contain_text("Cancelled")
    expect(transcript(page)).to_contain_text("Steer · not delivered")
    expect(button(page, "a.txt · 3 B")).to_be_visible()


def test_rewind_fork_swap_and_delete(visit, server, tmp_path):
    install("codex")
    session = server.session("claude", cwd=tmp_path)
    session.ask("WRITE a.txt one")
    page = visit(server, f"sessions/{session.id}")
    dialog = page.get_by_role("dialog")

    button(page, "Rewind").click()
    button(dialog, "Rewind").click()
    expect(page.locator(".forgotten").first).to_be_visible()
    assert not (tmp_path / "a.txt").exists()
    button(page, "Undo").click()
    expect(dialog.locator(".diff")).to_contain_text("a.txt")
    assert not (tmp_path / "a.txt").exists()
    button(dialog, "Undo").click()
    expect(page.locator(".forgotten")).to_have_count(0)
    assert (tmp_path / "a.txt").exists()

    choose(page, "Fork")
    button(dialog, "Fork").click()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"Fork of {session.id}")
    page.get_by_role("link", name="Its original").click()
    expect(page.get_by_role("heading", level=1)).to_have_text(session.id)
    choose(page, "Fork")
    button(dialog, "Fork").click()
    expect(page.get_by_role("heading", level=1)).to_have_text(f"Fork 2 of {session.id}")
    choose(page, "Swap agent")
    dialog.get_by_role("combobox", name="Agent", exact=True).select_option("codex")
    button(dialog, "Swap").click()
    expect(page.locator(".heading")).to_contain_text("codex")
    send(page, "RECALL")
    expect(said(page).last).to_contain_text("a.txt one")

    choose(page, "Delete")
    button(dialog, "Delete").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("New session")
    assert len(server.stub.ListSessions(pb.ListSessionsRequest()).sessions) == 2


def test_fork_is_offered_only_while_the_agent_has_it(visit, server):
    session = server.session("builtin")
    session.ask("SAY one")
    page = visit(server, f"sessions/{session.id}")
    expect(button(page, "Fork")).to_be_visible()
    session.update(agent="fake")
    expect(button(page, "Fork")).to_be_hidden()
    expect(button(page, "Rewind")).to_be_visible()
    button(page, "Session actions").click()
    expect(page.get_by_role("menu")).to_contain_text("Swap agent")
    expect(page.get_by_role("menu")).not_to_contain_text("Fork")


def test_copied_curl_commands_run(visit, server):
    def curl(command):
        env = {"PATH": server.env["PATH"], "SANDLOT_TOKEN": server.token}
        return subprocess.run(
            ["sh", "-c", command], env=env, check=True, capture_output=True, text=True
        ).stdout

    def copied():
        button(page, "Copy as curl").click()
        expect(page.get_by_role("alert")).to_contain_text("Set SANDLOT_TOKEN")
        button(page, "Dismiss").click()
        return page.evaluate("navigator.clipboard.readText()")

    page = visit(server, permissions=["clipboard-read", "clipboard-write"])
    page.get_by_role("combobox", name="Agent", exact=True).select_option("fake")
    page.get_by_text("More settings").click()
    page.get_by_label("Id", exact=True).fill("by-curl")
    curl(copied())

    page.get_by_role("link", name="by-curl").click()
    prompt_box(page).fill("SAY it's $HOME and `id`")
    assert "turnEnded" in curl(copied())
    expect(said(page)).to_have_text(["it's $HOME and id"])

    button(page, "Send").click()
    expect(said(page)).to_have_count(2)
    choose(page, "Settings")
    page.get_by_label("Title").fill("Renamed")
    button(page, "Save").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Renamed")
    session = server.driver("by-curl")
    session.update(labels={})
    page.get_by_role("link", name="API calls").click()
    curl(page.locator(".command", has_text="UpdateSession").locator("pre").inner_text())
    assert session.get().labels == {"title": "Renamed"}
    curl(page.locator(".command", has_text="CreateTurn").locator("pre").inner_text())
    assert len(session.call("ListTurns").turns) == 3
