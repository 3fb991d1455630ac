"""Which of SQLite's commits wait for the disk, as the kernel sees it."""

import subprocess
import sys

import pytest

from tests.support.programs import find

WRITES = """
import anyio, os, sys
from pathlib import Path
from sandlot_server.store.sqlite import open_sqlite
from tests.conformance.stores.building import Log, turn

async def main():
    async with open_sqlite(Path(sys.argv[1]), survive_power_loss=sys.argv[2] == "True") as store:
        log, delta = await Log(store).create(), {"item_delta": {"item_id": "i", "text": "x"}}
        for write in (
            lambda: log.add(turn("turn_queued", "t")),
            lambda: log.add(delta, delta),
            lambda: log.add(delta, notes={"a": b"b"}),
            lambda: log.add(delta, turn("turn_ended", "t")),
            lambda: store.put_record("kind", "key", b"value"),
        ):
            os.umask(0o22)  # marks the place in the trace
            await write()
        os.umask(0o22)

anyio.run(main)
"""


@pytest.mark.system
@pytest.mark.parametrize("deltas_too", [False, True])
def test_every_commit_is_synced_but_one_of_deltas_alone(tmp_path, deltas_too):
    strace = find("strace", "apt-get install strace")
    trace = [strace, "--follow-forks", "--trace=fsync,fdatasync,umask", f"--output={tmp_path / 'trace'}"]
    subprocess.run([*trace, sys.executable, "-c", WRITES, tmp_path / "store.db", str(deltas_too)], check=True)
    writes = (tmp_path / "trace").read_text().split("umask(022")[-6:-1]
    assert ["sync(" in calls for calls in writes] == [True, deltas_too, True, True, True]
