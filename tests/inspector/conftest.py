"""The committed bundle, served by Envoy, in the system's Chromium."""

import shutil

import pytest

from sandlot import v1 as pb
from sandlot_server.cli import sign_in
from tests.support.driver import WAIT_SECONDS

QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
ON_VIOLATION = (
    "addEventListener('securitypolicyviolation', (e) => reportError(Error(`CSP: ${e.blockedURI}`)))"
)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import expect, sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "These tests need Chromium on PATH: install the package chromium."
    expect.set_options(timeout=WAIT_SECONDS * 500)
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program, args=QUIET)
        yield chromium
        chromium.close()


@pytest.fixture
def visit(browser):
    """Opens a signed-in page. An uncaught error, or whatever the page's policy blocks, fails the test."""
    contexts, errors = [], []

    def visit(server, route="", *, url=None, token=None, **device):
        contexts.append(context := browser.new_context(**device))
        context.set_default_timeout(WAIT_SECONDS * 500)
        context.add_init_script(ON_VIOLATION)
        context.on("weberror", lambda event: errors.append(event.error.message))
        asked = pb.CreateTokenRequest(token={"name": sign_in.TOKEN_NAME})
        token = token or server.stub.CreateToken(asked)
        server.secrets.append(token.secret)
        page = context.new_page()
        page.goto(sign_in.link(url or server.http_url, token))
        page.wait_for_selector("h1", state="attached")
        if route:
            page.goto(f"{url or server.http_url}/ui/#/{route}")
        return page

    yield visit
    for context in contexts:
        context.close()
    assert not errors
