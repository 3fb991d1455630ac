"""A private folder for Envoy's config and its socket to the server."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sandlot_server.config.address import MAX_SOCKET_PATH_BYTES

# Its input closes when this process ends, be it by kill -9.
_SWEEPER = 'read -r _; exec rm -rf -- "$1"'


@contextmanager
def run_folder() -> Iterator[Path]:
    roomy = len(os.fsencode(tempfile.gettempdir())) < MAX_SOCKET_PATH_BYTES // 2
    folder = tempfile.mkdtemp(prefix="sandlot-", dir=None if roomy else "/tmp")
    try:
        with subprocess.Popen(
            ["/bin/sh", "-c", _SWEEPER, "sandlot-sweeper", folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.environ.get("PATH", os.defpath)},
            start_new_session=True,  # out of reach of what ends the server's whole group
        ):
            yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
