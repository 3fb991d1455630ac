import socket

import pytest
from playwright.sync_api import expect

from sandlot import v1 as pb
from sandlot_server.cli import sign_in
from tests.inspector.page import button, open_tab, permission, said, transcript

pytestmark = pytest.mark.system


def test_an_agents_text_is_never_html_and_fetches_nothing(visit, server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        html = f"<img src='{url}/a' onerror='document.title=1'><script>document.title=1</script>"
        text = f"**bold** {html} ![cat]({url}/b) [run](javascript:document.title=1) [site]({url}/c)"
        session = server.session(labels={"title": html})
        session.ask(f"<link rel=preconnect href={url}>\n\n{text}\n\n![ref][1]\n\n[1]: {url}/d")
        session.start(f"THINK {text}\nWRITE page.html {html}")

        page = visit(server, f"sessions/{session.id}")
        expect(permission(page)).to_contain_text(html)
        expect(page.get_by_role("heading", level=1)).to_have_text(html)
        answer = said(page).first
        expect(answer).to_contain_text(html)
        expect(answer.locator("strong")).to_have_text("bold")
        expect(answer.get_by_role("link")).to_have_text(
            ["Image not loaded: cat", "site", "Image not loaded: ref"]
        )
        for tab in ("Transcript", "Timeline", "Events"):
            open_tab(page, tab)
            expect(page.get_by_role("region", name=tab)).to_contain_text(
                "<link" if tab != "Events" else "<img"
            )
            assert page.locator("main :is(img, script, link, iframe)").count() == 0
        expect(page).to_have_title("(1) Needs you · Sandlot")

        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
        # The listener does hear this browser, when a person asks for it.
        open_tab(page, "Transcript")
        answer.get_by_role("link", name="site").click()
        listener.settimeout(60)
        listener.accept()[0].close()


@pytest.mark.parametrize("asked", ["PERMIT echo", "WRITE a.txt"])
def test_what_is_to_be_approved_shows_its_invisible_characters(visit, server, asked):
    session = server.session()
    session.start(f"{asked} a\u202eb\u3164")
    expect(permission(visit(server, f"sessions/{session.id}"))).to_contain_text(r"a\u{202e}b\u{3164}")


def test_the_token_leaves_the_address_and_the_main_one_is_not_taken(visit, server):
    page = visit(server)
    expect(page.get_by_role("heading", level=1)).to_have_text("New session")
    assert page.url == f"{server.http_url}/ui/#/"
    button(page, "Sign out").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Sign in to Sandlot")

    page = visit(server, token=pb.Token(secret=server.token))
    expect(page.get_by_role("heading", level=1)).to_have_text("Sign in to Sandlot")
    assert server.token not in page.url + str(page.context.storage_state())


def test_an_expired_link_says_so_and_leaves_a_sign_in_alone(visit, server):
    token = server.stub.CreateToken(pb.CreateTokenRequest(token={"ttl": {"nanos": 1000}}))
    expect(visit(server, token=token).get_by_role("alert")).to_contain_text("expired")
    page = visit(server, "agents")
    page.goto(sign_in.link(server.http_url, token))
    expect(page.get_by_role("alert")).to_contain_text("earlier sign-in is kept")
    expect(page.get_by_role("heading", level=1)).to_have_text("New session")


def test_a_link_for_reading_one_session(visit, server):
    session, other = server.session(), server.session()
    session.ask("SAY shared")
    token = server.stub.CreateToken(
        pb.CreateTokenRequest(token={"read_only": True, "session_id": session.id})
    )
    page = visit(server, token=token)
    expect(transcript(page)).to_contain_text("shared")
    expect(page.get_by_role("region", name="Signed in")).to_contain_text("Read-only · one session")
    expect(page.get_by_role("navigation", name="Sessions").get_by_role("link")).to_contain_text([session.id])
    for absent in (other.id, "Terminal", "Rewind", "New", "Send", "Delete", "Inbox"):
        expect(page.locator("body")).not_to_contain_text(absent)
