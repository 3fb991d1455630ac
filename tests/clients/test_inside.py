"""The server inside a sandbox, and the client outside it."""

import contextlib
import json
import shlex
import sys
from pathlib import Path

import psutil
import pytest

import sandlot
import sandlot.aio
from sandlot import _locations
from tests.support.hosted import places
from tests.support.processes import has_ended, naming
from tests.support.server import FAKE, FAKE_AGENTS, bare_environment, until

SANDLOT = str(Path(sys.executable).with_name("sandlot"))


@pytest.fixture
def inner(tmp_path):
    """The words that give a command the sandbox's environment."""
    (tmp_path / "config.toml").write_text(FAKE_AGENTS)
    env = bare_environment(tmp_path)
    env |= {"SANDLOT_DATA_DIR": tmp_path / "data", "SANDLOT_CONFIG": tmp_path / "config.toml"}
    yield ["env", "-i", *(f"{name}={value}" for name, value in env.items())]
    with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
        server = psutil.Process(json.loads((tmp_path / "data" / _locations.READY_FILE).read_text())["pid"])
        server.terminate()
        until(lambda: has_ended(server))


def test_through_the_e2b_sdk_a_server_starts_and_a_broken_stream_loses_nothing(inner, stand_ins):
    import e2b

    with places.pointed_at(stand_ins("e2b")) as cloud:
        box = e2b.Sandbox.create("sandlot", timeout=600, metadata={"sandlot-sandbox": "own"})

        def start(line):
            command = box.commands.run(line, background=True, stdin=True, timeout=0, retain_output=False)
            return command.send_stdin, (out or err for out, err, _ in command)

        with sandlot.inside(start, program=shlex.join([*inner, SANDLOT])) as client:
            session = client.create_session(agent=FAKE)
            assert session.run("SAY one").result().output_text == "one"
            cloud.cut_streams()
            assert session.run("SAY two").result().output_text == "two"


@pytest.mark.anyio
async def test_through_a_command_the_server_outlives_its_client(inner):
    async with sandlot.aio.inside(inner) as client:
        session = await client.create_session(agent=FAKE)
    async with sandlot.aio.inside(inner) as client:
        assert [each.id async for each in client.sessions()] == [session.id]
    until(lambda: not naming(SANDLOT))


def test_a_sandbox_that_cannot_serve_says_why(inner, tmp_path):
    with pytest.raises(sandlot.ServerStartError, match=r"no-such-program.*installed"):  # noqa: SIM117
        with sandlot.inside(inner, program="no-such-program"):
            pass
    (tmp_path / "config.toml").write_text("[limitz]")
    with pytest.raises(sandlot.ServerStartError, match="limitz"), sandlot.inside(inner):
        pass
