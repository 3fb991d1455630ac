"""Plans, profiles and delegation."""

import json

import pytest
from playwright.sync_api import expect

from sandlot import v1 as pb
from tests.inspector.page import button, permission, said, send, state, transcript
from tests.support.server import install

pytestmark = pytest.mark.system

PROFILES = """
[profiles.lead]
description = "Hands out work."
agent = "claude"
endpoint = "scripted"
delegation.profiles = ["worker"]

[profiles.worker]
agent = "fake"

[profiles.careful]
permission_policy.default_action = "DENY"
"""


def choice(page, name):
    return page.get_by_role("combobox", name=name, exact=True)


@pytest.mark.parametrize("agent", ["claude", "codex"])  # with a plan mode of its own, and with Sandlot's
def test_a_plan_is_denied_and_another_approved(visit, server, agent):
    install(agent)
    page = visit(server)
    choice(page, "Agent").select_option(agent)
    button(page, "Try the scripted model").click()
    page.get_by_text("More settings").click()
    choice(page, "Mode").select_option(label="Plan first")
    page.get_by_label("First prompt").fill("PLAN Do nothing.")
    button(page, "Start session").click()
    expect(permission(page)).to_contain_text("Do nothing.")
    button(page, "Deny and stop").click()
    expect(transcript(page)).to_contain_text("Cancelled")
    expect(page.locator(".heading")).to_contain_text("plan mode")

    send(page, "PLAN 1. Look\\n2. Fix\nSAY Carried out.")
    expect(permission(page).get_by_role("listitem")).to_have_text(["Look", "Fix"])
    button(page, "Approve").click()
    expect(said(page).last).to_have_text("Carried out.")
    expect(transcript(page).get_by_role("listitem")).to_have_text(["Look", "Fix"])
    expect(page.locator(".heading")).not_to_contain_text("plan mode")

    page.get_by_role("link", name="New", exact=True).click()
    expect(choice(page, "Mode")).to_be_visible()  # the form keeps it, so it is not folded away


def test_the_form_asks_for_what_a_profile_leaves_open(visit, start_server):
    server = start_server(PROFILES, http=True)
    page = visit(server)
    choice(page, "Profile").select_option("worker")
    expect(choice(page, "Agent")).to_be_hidden()
    expect(choice(page, "Permissions")).to_be_visible()

    choice(page, "Profile").select_option("careful")
    expect(choice(page, "Permissions")).to_be_hidden()
    choice(page, "Agent").select_option("fake")
    page.get_by_label("First prompt").fill("PERMIT true")
    page.get_by_label("Workspace").fill("/no/such/folder")
    button(page, "Start session").click()
    expect(page.get_by_role("alert")).to_contain_text("/no/such/folder")
    page.get_by_label("Workspace").clear()
    button(page, "Start session").click()
    expect(said(page)).to_have_text(["denied"])
    expect(page.get_by_role("alert")).to_be_hidden()

    server.config = ""  # the form still holds the profile's name
    server.restart()
    page.get_by_role("link", name="New", exact=True).click()
    button(page, "Start session").click()
    expect(page.get_by_text("Nothing has been said yet")).to_be_visible()
    sessions = server.stub.ListSessions(pb.ListSessionsRequest()).sessions
    assert [each.profile for each in sessions] == ["", "careful"]


def test_a_child_is_answered_in_its_parent_and_each_links_to_the_other(visit, start_server):
    install("claude")
    page = visit(start_server(PROFILES, http=True))
    task = {"profile": "worker", "prompt": "SAY begun\nPERMIT echo one\nPERMIT echo two\nASK"}
    choice(page, "Profile").select_option("lead")
    expect(page.get_by_text("Hands out work.")).to_be_visible()
    page.get_by_label("First prompt").fill(
        f"Split\nTOOL mcp__sandlot__delegate {json.dumps({'tasks': [task]})}"
    )
    button(page, "Start session").click()

    expect(permission(page)).to_contain_text("echo one")
    page.get_by_role("link", name="Open the child session").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Task for worker")
    expect(said(page)).to_have_text(["begun"])
    page.get_by_role("link", name="Its parent").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("Split")

    button(page, "Allow once").click()
    expect(permission(page)).to_contain_text("echo two")
    button(page, "Deny").click()
    question = page.get_by_role("form", name="Question")
    expect(question.get_by_role("link", name="From a child session")).to_be_visible()
    button(question, "Decline").click()
    expect(state(page)).to_have_text("Idle")
    expect(transcript(page).locator(".nested")).to_contain_text(["Allowed by", "Denied by", "Declined"])
