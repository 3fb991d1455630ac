"""The helper's code, packed for a sandbox that has nothing but Python."""

import base64
import functools
import hashlib
import importlib.util
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_SERVER = Path(__file__).parents[2]
_OURS = (
    "__init__.py",
    "concurrency.py",
    "errors.py",
    "sandboxes/*.py",
    "sandboxes/checkpoints/*.py",
    "sandboxes/local/*.py",
    *(f"sandboxes/remote/{name}.py" for name in ("__init__", "checkpoints", "helper", "link")),
)
_LIBRARIES = ("anyio", "sniffio", "typing_extensions")  # all pure Python


class Bundle(NamedTuple):
    boot: str  # the source of boot.py
    digest: str
    line: bytes  # a zip file, in base64


def _sources() -> Iterator[tuple[Path, Path]]:
    """Each file, and the folder that it is imported from."""
    for pattern in _OURS:
        yield from ((file, _SERVER.parent) for file in _SERVER.glob(pattern))
    for name in _LIBRARIES:
        if (spec := importlib.util.find_spec(name)) and spec.origin:
            origin = Path(spec.origin)
            if spec.submodule_search_locations:
                yield from ((file, origin.parents[1]) for file in origin.parent.rglob("*.py"))
            else:
                yield origin, origin.parent


@functools.cache
def bundle() -> Bundle:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for file, root in sorted(_sources()):
            # An entry made this way has a fixed date, so the same code has the same digest.
            entry = zipfile.ZipInfo(str(file.relative_to(root)))
            archive.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED)
    boot = Path(__file__).with_name("boot.py").read_text()
    return Bundle(
        boot, hashlib.sha256(packed.getvalue()).hexdigest()[:16], base64.b64encode(packed.getvalue())
    )
