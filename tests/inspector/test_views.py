import pytest
from playwright.sync_api import expect

from tests.inspector.page import button, open_tab, permission, said, state, transcript
from tests.support.server import bare_environment

pytestmark = pytest.mark.system


def test_the_timeline_and_the_events(visit, server):
    session = server.session()
    session.ask("RUN echo needle\nUSAGE 1200 34 0 0.25\nSAY done")
    page = visit(server, f"sessions/{session.id}/timeline")
    timeline = page.get_by_role("region", name="Timeline")
    expect(timeline.locator(".turn")).to_contain_text("1.2K tokens in, 34 out · $0.2500")
    expect(timeline.locator(".step")).to_contain_text(["Starting", "echo needle", "Checkpoint"])

    open_tab(page, "Events")
    page.get_by_label("Kind of event").select_option("item_completed")
    page.get_by_label("Filter events").fill("NEEDLE")
    rows = page.get_by_role("region", name="Events").locator(".event")
    expect(rows).to_contain_text(["userMessage", "toolCall"])
    expect(rows).to_have_count(2)
    rows.last.get_by_role("button").click()
    expect(rows.last).to_contain_text('"exitCode": 0')


def test_files_are_listed_read_uploaded_and_downloaded(visit, server, tmp_path):
    (folder := tmp_path / "a b#c").mkdir()
    (folder / "é%.html").write_text("<b>plain</b>")
    page = visit(server, f"sessions/{server.session(cwd=tmp_path).id}/files")
    page.get_by_role("link", name="a b#c").click()
    expect(page.get_by_role("link", name="é%.html")).to_be_visible()
    page.locator("input[type=file]").set_input_files({"name": "up.bin", "mimeType": "", "buffer": b"\0\xff"})
    page.get_by_role("link", name="up.bin").click()
    expect(page.get_by_text("No preview")).to_be_visible()
    with page.expect_download() as download:
        button(page, "Download").click()
    assert download.value.path().read_bytes() == (folder / "up.bin").read_bytes() == b"\0\xff"
    page.go_back()
    page.get_by_role("link", name="é%.html").click()
    expect(page.locator("pre")).to_have_text("<b>plain</b>")


def test_the_terminal_outlives_a_reload(visit, server):
    page = visit(
        server, f"sessions/{server.session().id}/terminal", permissions=["clipboard-read", "clipboard-write"]
    )
    screen = page.locator(".xterm-rows")
    expect(page.get_by_label("Terminal input")).to_be_focused()
    page.keyboard.type("kept=$((6 * 7)); printf '\\033[31mred%s\\033[0m\\n' $kept\n")
    expect(screen.get_by_text("red42", exact=True)).to_have_css("color", "rgb(204, 0, 0)")
    page.keyboard.type("printf '\\033[38;2;1;2;3mtrue%s\\033[0m\\n' $kept\n")
    expect(screen.get_by_text("true42", exact=True)).to_have_css("color", "rgb(1, 2, 3)")
    screen.get_by_text("true42", exact=True).dblclick(force=True)
    page.keyboard.press("Control+c")
    expect(page.get_by_role("alert")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "true42"
    page.reload()
    expect(screen).to_contain_text("red42")
    page.keyboard.type("exit $kept\n")
    expect(page.get_by_text("The shell ended with code 42.")).to_be_visible()


def test_agents_show_their_features_and_an_installations_progress(visit, start_server, tmp_path):
    """With an `npm` that waits, and then fails."""
    (npm := tmp_path / "npm").write_text(
        f"#!/bin/sh\nuntil [ -e {tmp_path}/go ]; do sleep 0.05; done; echo 'no registry' >&2; exit 1"
    )
    npm.chmod(0o755)
    path = f"{tmp_path}:{bare_environment(tmp_path)['PATH']}"
    server = start_server(http=True, env={"PATH": path, "SANDLOT_AGENTS_DIR": str(tmp_path / "agents")})
    page = visit(server, "agents")
    expect(page.get_by_role("row", name="Steering").get_by_label("Native").first).to_be_visible()
    card = page.get_by_role("article", name="Codex")
    card.get_by_role("button", name="Install").click()
    expect(card.get_by_role("status")).to_contain_text("@openai/codex")
    (tmp_path / "go").touch()
    expect(card).to_contain_text("no registry")


def test_a_phone_in_the_dark(visit, server):
    session = server.session()
    session.start(f"SAY {'wide' * 100}\nPERMIT echo {'long' * 50}")
    phone = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}
    page = visit(server, color_scheme="dark", **phone)
    expect(page.locator("html")).to_have_css("background-color", "rgb(27, 27, 26)")
    expect(page.get_by_title("Sessions that need you")).to_have_text("1")
    button(page, "Sessions").tap()
    button(page, "Light or dark").tap()
    expect(page.locator("html")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.get_by_role("link", name=session.id).tap()
    expect(button(permission(page), "Allow once")).to_be_in_viewport(ratio=1)
    button(page, "Allow once").tap()
    expect(state(page)).to_have_text("Idle")
    for tab in ("Changes", "Timeline", "Events", "Files", "Transcript"):
        open_tab(page, tab)
        widest = "Math.max(...[...document.querySelectorAll('html, .scroller')].map((e) => e.scrollWidth))"
        assert page.evaluate(widest) <= 360, tab


def test_a_session_of_100_000_events_stays_smooth(visit, start_server):
    server = start_server(http=True)
    session = server.session(include_raw=True)  # so that no deltas are merged
    for _ in range(20):
        session.start("THINK hm\nSAY Some **words**.\n" * 700 + "FLOOD 800 8")
    session.finish(session.start("SAY The end."))
    assert session.get().last_sequence > 100_000

    page = visit(server)
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable", {"timeDomain": "threadTicks"})  # CPU time, which load does not change

    def metric(name):
        return next(
            m["value"] for m in devtools.send("Performance.getMetrics")["metrics"] if m["name"] == name
        )

    def cpu_ms(action):
        before = metric("TaskDuration")
        action()
        return (metric("TaskDuration") - before) * 1000

    def load():
        page.get_by_role("link", name=session.id).click()
        expect(said(page).last).to_have_text("The end.")
        expect(said(page).last).to_be_in_viewport()

    def scroll():
        transcript(page).evaluate("""async (box) => {
            for (let frame = 0; frame < 100; frame++) {
                box.scrollTop -= 100;
                await new Promise(requestAnimationFrame);
            }
        }""")

    def stream():
        button(page, "Latest").click()
        session.ask("PACE 50 10\nSAY Over.")
        expect(said(page).last).to_contain_text("Over.")
        expect(said(page).last).to_be_in_viewport()

    def search():
        open_tab(page, "Events")
        page.get_by_label("Filter events").fill("the end.")
        expect(page.locator(".toolbar")).not_to_contain_text(",")

    costs = {"load": cpu_ms(load), "frame": cpu_ms(scroll) / 100, "delta": cpu_ms(stream) / 50}
    elements = page.locator("*").count()
    costs["search"] = cpu_ms(search)
    print("ms of the page's main thread:", costs, "elements:", elements)
    assert elements < 2000
    assert costs["frame"] < 33
    assert costs["delta"] < 80
    assert costs["load"] < 15_000
