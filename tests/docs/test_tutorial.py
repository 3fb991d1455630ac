"""The tutorial as it stands, after the installation, with an empty home."""

import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

from tests.support.manual import DOCS, blocks
from tests.support.programs import free_port
from tests.support.screens import Window
from tests.support.server import bare_environment, install, until


def test_from_a_chat_to_a_pushed_branch(tmp_path):
    install("claude")
    _, make, serve, chat, show = blocks(DOCS / "tutorial.md", "sh")
    mend, diff, spoil, undo, push = (text.strip() for text in blocks(DOCS / "tutorial.md", "text"))
    env = bare_environment(tmp_path) | {"SANDLOT_LISTEN": f"127.0.0.1:{free_port()}", "SANDLOT_HTTP": "off"}
    env["PATH"] = f"{Path(sys.executable).parent}:{env['PATH']}"
    folder = Path(env["HOME"], "sandlot-tutorial")
    subprocess.run(["sh", "-ec", make], env=env, check=True)

    with ExitStack() as stack:

        def start_server():
            server = stack.enter_context(subprocess.Popen(shlex.split(serve), env=env, cwd=folder))
            stack.callback(server.terminate)
            until(Path(env["HOME"], ".local/share/sandlot/server.json").exists)
            return server

        server = start_server()
        arguments = shlex.split(chat.splitlines()[-1])[1:]
        window = stack.enter_context(closing(Window(arguments, env, folder))).ready()
        window.enter(mend)
        window.see("[a]lways")
        server.send_signal(signal.SIGINT)
        assert server.wait() == 0
        start_server()
        window.type("y")
        window.see("Completed")
        window.enter(diff)
        window.see("-Helo\n+Hello")
        for line, question, outcome in [
            (spoil, "Allow rm", "Changed: greeting.txt\nCompleted"),
            (undo, "Undo it?", "To have it back"),
            (push, "Push this", "Pushed sandlot/greeting"),
        ]:
            seen = window.text.count(outcome)
            window.enter(line)
            window.see(question)
            window.type("y")
            window.see(outcome, seen + 1)
        window.leave()
    assert subprocess.check_output(shlex.split(show), env=env, cwd=folder) == b"Hello\n"
