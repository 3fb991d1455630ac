"""The Inspector's parts, by the names that a screen reader gives them."""


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def transcript(page):
    return page.get_by_role("region", name="Transcript")


def said(page):
    return transcript(page).locator(".markdown")


def prompt_box(page):
    return page.get_by_role("textbox", name="Prompt", exact=True)


def permission(page):
    return page.get_by_role("region", name="Permission request")


def state(page):
    return page.get_by_role("status", name="State")


def send(page, prompt):
    prompt_box(page).fill(prompt)
    button(page, "Send").click()


def open_tab(page, name):
    page.get_by_role("navigation", name="Views").get_by_role("link", name=name).click()


def choose(page, action):
    button(page, "Session actions").click()
    page.get_by_role("menuitem", name=action, exact=True).click()


def press_alone(page, key):
    """With no other key in the second before it."""
    page.evaluate("new Promise((resume) => setTimeout(resume, 1100))")
    page.keyboard.press(key)
