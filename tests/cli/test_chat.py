import re

import pytest

from tests.support.server import FAKE, install, until

CHAT = "chat", "-a", FAKE


def prompts(session):
    return [turn.prompt for turn in session.call("ListTurns").turns]


def pending(session):
    return session.call("ListPermissionRequests", state="PENDING").permission_requests


@pytest.mark.parametrize("columns", [80, pytest.param(200, marks=pytest.mark.slow)])
def test_a_day_with_a_real_agent(window, server, work, columns):
    install("claude")
    install("codex")
    chat = window("chat", "-a", "claude", "--endpoint", "scripted", "-s", "day", columns=columns).ready()
    chat.enter("RUN echo one | tee made")
    chat.see("[a]lways")
    chat.type("y")
    chat.see("Completed")
    assert "│ one" in chat.text and (work / "made").exists()
    chat.until(lambda: re.match(r"claude · .* context \d.*\$", chat.status))

    chat.resize(60)
    chat.enter("/diff")
    chat.see("1 file changed, +1 -0")
    chat.enter("/undo")
    chat.see("Undo it?")
    assert (work / "made").exists()
    chat.type("y")
    chat.see("To have it back")
    assert not (work / "made").exists()

    for line, answer in [
        ("/model claude-opus-4-5", "claude · claude-opus-4-5"),
        ("/plan", "plan mode ·"),
        ("/plan", "Plan mode is off"),
        ("/push sandlot/x", "environment"),
        ("/nonsense", "There is no command"),
    ]:
        chat.enter(line)
        chat.see(answer)
    chat.enter("SAY some **bold** words")
    chat.see("Completed", 2)
    assert "\nsome bold words" in chat.text
    chat.enter("/compact")
    chat.see("Completed", 3)
    chat.enter("/fork")
    chat.see("a fork of day")
    chat.enter("/agent codex")
    chat.see("codex · ")
    chat.enter("SAY forked")
    chat.see("Completed", 4)
    chat.leave()
    assert "sandlot attach " in chat.text and "SAY forked" not in prompts(server.driver("day"))


def test_no_key_that_was_typed_ahead_or_is_part_of_a_word_answers(window, server, work):
    chat = window(*CHAT, "-s", "ahead", f"AWAIT {work}/go\nPERMIT touch made").ready()
    chat.see("working")
    chat.type("y")
    chat.see("> y")
    (work / "go").touch()
    chat.see("[a]lways")
    chat.type("and")
    chat.see("> yand")
    chat.until(lambda: "[a]lways" not in chat.text)
    chat.see("[a]lways")
    chat.type("\x1b[200~y\x1b[201~")
    chat.see("> yandy")
    chat.until(lambda: "[a]lways" not in chat.text)
    chat.see("[a]lways")
    assert len(pending(server.driver("ahead"))) == 1
    chat.type("n")
    chat.see("Completed")
    chat.see("> yandy\n")
    assert not (work / "made").exists()


def test_questions_and_reasons(window, server):
    chat = window(*CHAT, "-s", "asks", "ASK\nASK multi\nPERMIT touch x").ready()
    chat.see("Which? [1-2]")
    chat.type("2")
    chat.see("Numbers")
    chat.enter("1, 2")
    chat.see("[r]efuse")
    chat.type("r")
    chat.see("instead?")
    chat.enter("use y")
    chat.see("Completed")
    session = server.driver("asks")
    answers = [list(it.answers[0].choices) for it in session.call("ListQuestions").questions]
    assert answers == [["blue"], ["red", "blue"]]
    assert session.call("ListPermissionRequests").permission_requests[0].message == "use y"


def test_typing_steers_or_queues_and_escape_cancels(window, server):
    chat = window(*CHAT, "-s", "busy", "SAY begun\nHANG").ready()
    chat.see("\nbegun")
    chat.enter("/queue SAY later")
    chat.see("Queued: SAY later")
    chat.see("1 queued")
    chat.type("\x1b")
    chat.see("Cancelled")
    chat.see("Completed")
    chat.enter("HANG")
    chat.see("> HANG\n")
    chat.see("working")
    chat.enter("SAY turned")
    chat.see("Steering: SAY turned")
    chat.type("\x1b")
    chat.see("The turn ended before the model had this.")
    assert prompts(server.driver("busy")) == ["SAY begun\nHANG", "SAY later", "HANG"]


def test_lines_pastes_history_completion_and_files(window, server, work):
    (work / "src").mkdir()
    (work / "src/unique.py").write_text("x")
    chat = window(*CHAT, "-s", "edit").ready()
    chat.type("one\x1b\rtwo\\\r\x1b[200~three\r\nfour\x1b[201~ @src/un")
    chat.see("unique.py")
    chat.type("\t\r")
    chat.see("four src/unique.py")
    chat.enter("")
    chat.see("Completed")
    chat.type("/att")
    chat.see("FILE: send")
    chat.enter("ach src/unique.py")
    chat.see("takes along")
    chat.enter("SAY with")
    chat.see("Completed", 2)
    chat.leave()
    first, second = server.driver("edit").call("ListTurns").turns
    assert (first.prompt, second.attachments[0].name) == ("one\ntwo\nthree\nfour src/unique.py", "unique.py")

    again = window(*CHAT).ready()
    again.type("\x1b[A")
    again.see("> SAY with")
    again.type("\x15\x12thre")
    again.see("  three")


def test_markdown_is_drawn_and_nothing_in_it_is_hidden_or_acted_on(window, server):
    text = "# Title\n\n- one\n- two\n\n```py\nx = 1\n\ny = 2\n```\n\n"
    text += "<b>tag</b> &#x202e; \x1b]0;owned\x07\n\n[a]: hid"
    session = server.session()
    chat = window("attach", session.id).ready()
    session.ask(text)
    chat.see("Completed")
    drawn = chat.text.rpartition("> [a]: hid")[2]
    for seen in ("• one", " x = 1\n\n y = 2", "<b>tag</b> \\u202e \\x1b]0;owned\\x07", "[a]: hid"):
        assert seen in drawn
    assert "```" not in drawn and b"\x1b]0;owned" not in chat.raw and "\u202e".encode() not in chat.raw


def test_two_people_attach_and_each_sees_the_others_answer(window, server, environ):
    session = server.session()
    for number in range(5):
        session.ask(f"SAY past {number}")
    session.start("PERMIT touch one\nPERMIT touch two")
    until(lambda: pending(session))
    ada = window("attach")
    ada.see("Which one")
    ada.enter("")
    token = server.as_key("default", "APPROVER", name="bob").token
    bob = window("attach", session.id, env=environ | {"SANDLOT_TOKEN": token})
    for each in (ada, bob):
        each.see("Allow touch one?")
    assert "past 4" in ada.text and "past 1" not in ada.text
    bob.type("y")
    ada.see("allowed by bob")
    ada.see("Allow touch two?")
    ada.leave()
    bob.see("Allow touch two?")
    bob.enter("SAY me too")
    bob.see("needs the role DEVELOPER")
    bob.see("> SAY me too")
    assert len(pending(session)) == 1


def test_it_rides_out_a_restart(window, start_server, environ, work):
    server = start_server()
    env = environ | {"SANDLOT_ADDRESS": server.address, "SANDLOT_TOKEN": server.token}
    chat = window(*CHAT, "-s", "rides", "PERMIT touch made", env=env).ready()
    chat.see("[a]lways")
    server.restart()
    chat.type("y")
    chat.see("Completed")
    assert (work / "made").exists()


def test_a_run_behind_a_waiting_turn_offers_its_request_to_a_person_only(at_terminal, spawn, server):
    session = server.session()
    session.start("PERMIT touch one")
    until(lambda: pending(session))
    unattended = spawn("run", "-s", session.id, "--yes", "SAY second")
    until(lambda: len(prompts(session)) == 2)
    terminal = at_terminal("run", "-s", session.id, "SAY third")
    assert "touch one" in terminal.expect("Allow?") and pending(session)
    terminal.type("y\n")
    terminal.expect("third")
    assert unattended.wait() == 0


def test_it_needs_a_terminal(cli):
    assert "sandlot run" in cli(*CHAT, code=2).err
