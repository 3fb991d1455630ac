"""The command that starts in a remote sandbox: fetches the helper over stdin unless it is there, and runs it.

It is passed to `python3 -c`, and must get as far as its first check on any Python 3.
"""

import os
import sys
import types

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("python3 is " + sys.version.split()[0])

from pathlib import Path


class Absent(types.ModuleType):
    """For a package that the helper's modules import, and do their work without."""

    def __getattr__(self, name: str) -> "Absent":
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *_: object, **__: object) -> "Absent":
        return self

    def __iter__(self) -> object:
        return iter(())

    def __or__(self, other: object) -> object:
        return other


def fetch(folder: Path) -> None:
    import base64
    import io
    import shutil
    import zipfile

    print("\nsandlot: send the helper", flush=True)
    while (line := sys.stdin.buffer.readline()).startswith(b"@"):
        continue
    staging = folder.with_name(f"{folder.name}.{os.getpid()}")
    zipfile.ZipFile(io.BytesIO(base64.b64decode(line))).extractall(staging)
    try:
        staging.rename(folder)
    except OSError:  # another was quicker
        shutil.rmtree(staging)


if __name__ == "__main__":
    if not Path(sys.argv[1]).is_dir():
        fetch(Path(sys.argv[1]))
    sys.path.insert(0, sys.argv[1])
    for absent in ("google", "google.rpc", "psutil", "sandlot"):
        sys.modules[absent] = Absent(absent)
    from sandlot_server.sandboxes.remote import helper

    helper.main(*sys.argv[2:])
