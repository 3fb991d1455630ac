"""Changes, the inbox, environments, keys and spend."""

import os
from pathlib import Path

import pytest
from playwright.sync_api import expect

from sandlot import v1 as pb
from tests.environments.conftest import Site, config_for
from tests.inspector.page import button, choose, open_tab, said, transcript
from tests.support.git_servers import GIT_TOKEN, http_host
from tests.support.manual import ROOT
from tests.support.repositories import git, write

pytestmark = pytest.mark.system

PROFILE = """
[profiles.ticket]
agent = "forkable"
prompt_template = "{{ prompt }}\\nSAY for {{ team }}"
"""
CODE = '''def total(prices):
    """The sum,
    with no tax."""
    return sum(prices) + 1
'''


@pytest.fixture
def site(start_server, tmp_path):
    with http_host(tmp_path / "host") as host:
        yield Site(start_server(config_for(host, PROFILE), env={"GIT_TOKEN": GIT_TOKEN}, http=True), host)


def as_admin(server):
    return server.stub.CreateToken(pb.CreateTokenRequest(token={"name": "inspector", "admin": True}))


def test_work_is_reviewed_commented_on_and_pushed_as_shown(visit, site):
    origin, session = site.start({"src/cart.py": CODE})
    session.ask("RUN sed -i 's/ + 1//' src/cart.py")
    session.ask("RUN printf '\\0' > logo.png")
    page = visit(site.server, f"sessions/{session.id}/changes")
    changes = page.get_by_role("region", name="Changes", exact=True)
    expect(changes.locator(".file")).to_contain_text(["logo.pngAdded · Binary", "src/cart.py+1−1"])  # noqa: RUF001
    expect(changes.locator(".added .hljs-keyword")).to_have_text("return")
    expect(changes.locator(".same .hljs-string").last).to_contain_text("with no tax")
    button(page, "Side by side").click()
    expect(changes.locator(".sides", has=page.locator(".added")).locator(".removed")).to_contain_text("+ 1")

    page.get_by_label("From turn").select_option(index=2)
    expect(changes.locator(".file")).to_have_count(1)
    expect(button(page, "Push")).to_be_disabled()
    page.get_by_label("From turn").select_option(index=0)

    for line, text in ("line 4", "Why?"), ("old line 4", "Keep this."):
        button(page, f"Add a comment on {line}").press("Enter")
        page.keyboard.type(text)
    page.reload()
    button(page, "Send 2 comments").click()
    button(page.get_by_role("dialog"), "Send").click()
    expect(said(page)).to_contain_text(["Keep this."])
    prompt = session.call("ListTurns").turns[2].prompt
    assert (
        "src/cart.py, line 4:\n>     return sum(prices)\nWhy?" in prompt and "4 of the old version" in prompt
    )

    open_tab(page, "Changes")
    button(page, "Push").click()
    session.ask("RUN touch unseen")
    button(page.get_by_role("dialog"), "Push").click()
    expect(page.get_by_role("alert")).to_contain_text("changed")
    button(page, "Cancel").click()
    expect(changes).to_contain_text("unseen")
    button(page, "Push").click()
    button(page.get_by_role("dialog"), "Push").click()
    expect(page.get_by_role("alert")).to_contain_text("Pushed")
    assert "unseen" in git(origin.bare, "ls-tree", f"sandlot/{session.id}").decode()
    open_tab(page, "Transcript")
    expect(transcript(page)).to_contain_text("inspector pushed 1 commit")


def test_an_environment_is_built_and_chosen_with_a_profiles_variables(visit, site):
    page = visit(site.server, "environments", token=as_admin(site.server))
    button(page, "New environment").click()
    page.get_by_label("Name").fill("shop")
    page.get_by_label("Git address").fill(site.origin({"a": "a"}).url)
    page.get_by_label("Set-up script").fill("echo half $((6 * 7))\nsleep 600")
    button(page, "Save").click()
    button(page, "Build").click()
    expect(page.get_by_role("region", name="Output of shop")).to_contain_text("half 42")
    button(page, "Cancel the build").click()
    expect(page.get_by_role("article", name="shop").get_by_role("status")).to_contain_text("Cancelled")
    button(page, "Edit").click()
    page.get_by_label("Set-up script").fill("true")
    button(page, "Save").click()

    page.get_by_role("link", name="New", exact=True).click()
    page.get_by_role("combobox", name="Profile").select_option("ticket")
    page.get_by_role("combobox", name="Environment").select_option("shop")
    page.get_by_label("team", exact=True).fill("search")
    page.get_by_label("First prompt").fill("RUN cat a")
    button(page, "Start session").click()
    expect(said(page)).to_have_text(["for search"])
    expect(page.locator(".heading")).to_contain_text("shop")


def test_a_key_signs_in_and_corrects_a_command_in_the_inbox(visit, start_server, tmp_path):
    server = start_server(http=True)
    server.session().ask("USAGE 10 10 0 1.5")
    admin = visit(server, "project", token=as_admin(server))
    expect(admin.get_by_role("heading", name="Spend")).to_have_text("Spend: $1.50")
    expect(admin.get_by_role("figure").get_by_role("img", name="$1.50")).to_have_count(1)
    button(admin, "New key").click()
    admin.get_by_label("Name").fill("lead")
    admin.get_by_label("Role").select_option(index=1)
    button(admin, "Make the key").click()
    key = admin.get_by_role("region", name="The new key").locator("pre").inner_text()

    page = visit(server)
    button(page, "Sign out").click()
    page.get_by_label("Or use a key").fill(f" {key} ")
    button(page, "Sign in").click()
    expect(page.get_by_role("region", name="Signed in")).to_have_text(
        "leadReads and answers · project default"
    )
    expect(page.get_by_text("Nothing waits")).to_be_visible()
    for agent, title, prompt in ("claude", "first", "RUN touch wrong"), ("fake", "second", "ASK"):
        (last := server.session(agent, cwd=tmp_path, labels={"title": title})).start(prompt)
        expect(page.get_by_role("article").last).to_contain_text(title)
    button(page, "Correct it").click()
    page.get_by_label("Corrected call").fill("touch right")
    button(page, "Allow as corrected").click()
    expect(page.get_by_role("article")).to_have_count(1)
    last.call("SuspendSession")
    expect(page.get_by_text("Nothing waits")).to_be_visible()
    page.get_by_role("link", name="first").click()
    expect(transcript(page)).to_contain_text("Completed")
    assert (tmp_path / "right").exists() and not (tmp_path / "wrong").exists()
    expect(page.get_by_role("textbox", name="Prompt")).to_be_hidden()

    button(admin, "Revoke").click()
    button(admin.get_by_role("dialog"), "Revoke").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Your sign-in has ended")


def test_an_archive_is_imported(visit, server):
    session = server.session("builtin")
    session.ask("SAY carried over")
    page = visit(server, f"sessions/{session.id}")
    with page.expect_download() as download:
        choose(page, "Save as an archive")
    page.get_by_role("link", name="New", exact=True).click()
    button(page, "Import an archive").click()
    page.get_by_label("Archive", exact=True).set_input_files(download.value.path())
    button(page, "Import").click()
    expect(said(page)).to_have_text(["carried over"])
    assert session.id not in page.url


@pytest.mark.parametrize("width", [1280, 360])
@pytest.mark.parametrize("theme", ["light", "dark"])
def test_every_view_passes_axe_and_fits(visit, site, theme, width):
    """With SHOTS set to a folder, it leaves a picture of each there."""
    _, session = site.start({"src/cart.py": CODE}, setup="echo ready")
    session.ask(
        "TODO\nRUN sed -i 's/ + 1//' src/cart.py; touch NOTES\nUSAGE 900 40 0 0.3\nSAY It is **fixed**."
    )
    session.call("RewindSession", turn_id=session.run("FAIL 429 slow down").turn.id)
    session.update(permission_policy={"default_action": "ASK"})
    session.start("PERMIT make test" + " && echo more" * 60)
    device = {"viewport": {"width": width, "height": 800}, "color_scheme": theme}
    page = visit(site.server, token=as_admin(site.server), **device)
    page.evaluate((ROOT / "clients/node_modules/axe-core/axe.min.js").read_text())
    views = {
        "transcript": ".request",
        "changes": ".added",
        "timeline": ".step",
        "events": ".event",
        "files": ".files a",
    }
    views = {f"sessions/{session.id}/{tab}": mark for tab, mark in (views | {"terminal": ".xterm"}).items()}
    views |= {
        "inbox": ".request",
        "environments": ".card",
        "project": ".table td",
        "agents": ".card",
        "new": "select",
    }
    faults = []
    for route, mark in views.items():
        page.evaluate("(route) => { location.hash = `#/${route}` }", route)
        expect(page.locator(mark).first).to_be_visible()
        found = page.evaluate("axe.run()")["violations"]
        serious = (it for it in found if it["impact"] in ("serious", "critical"))
        faults += [(route, it["id"], it["nodes"][0]["html"][:120]) for it in serious]
        assert page.evaluate("document.documentElement.scrollWidth") <= width, route
        if folder := os.environ.get("SHOTS"):
            page.screenshot(path=Path(folder, f"{theme}-{width}-{route.rpartition('/')[2]}.png"))
    assert faults == []


def test_a_diff_of_1_000_files_and_100_000_lines_draws_only_what_is_in_view(visit, server, tmp_path):
    body = "".join(f"value_{n} = compute({n}, 'text')\n" for n in range(100))
    write(tmp_path / "source", {f"pkg{n // 50}/file{n}.py": body for n in range(1000)})
    (tmp_path / "work").mkdir()
    session = server.session(cwd=tmp_path / "work", sandbox={"provider": "host"})
    session.ask("RUN cp -r ../source/. .")
    page = visit(server, f"sessions/{session.id}/timeline")
    expect(page.locator(".step").first).to_be_visible()
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable", {"timeDomain": "threadTicks"})

    def cpu_ms():
        metrics = devtools.send("Performance.getMetrics")["metrics"]
        return next(it["value"] for it in metrics if it["name"] == "TaskDuration") * 1000

    began = cpu_ms()
    open_tab(page, "Changes")
    changes = page.get_by_role("region", name="Changes", exact=True)
    expect(changes.locator(".added").first).to_be_visible()
    opened = cpu_ms()
    changes.evaluate("""async (box) => {
        for (let frame = 0; frame < 100; frame++) {
            box.scrollTop += 100;
            await new Promise(requestAnimationFrame);
        }
    }""")
    print(f"ms of the main thread: {opened - began:.0f} to open, {(cpu_ms() - opened) / 100:.1f} a frame")
    expect(page.locator(".toolbar")).to_contain_text("1,000 files, +100000")
    page.get_by_role("region", name="Changed files").get_by_role("button", name="file20.py").click()
    expect(changes.locator(".file", has_text="file20.py")).to_be_in_viewport()
    assert page.locator("*").count() < 3000
