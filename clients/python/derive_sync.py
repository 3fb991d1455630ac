"""Writes the blocking client, `sandlot/_sync`, from the asyncio one. Only `runtime.py` is written twice."""

import re
from pathlib import Path

PACKAGE = Path(__file__).parent / "sandlot"
HEADER = "# Generated from ../_async/{name} by `make generate`: do not edit.\n"
REWRITES = {
    r"\basync (def|for|with)\b": r"\1",
    r"\bawait ": "",
    r"\b(?:runtime\.Maybe)?Awaitable\[(\w+)\]": r"\1",
    r"\bAsyncGenerator\[([\w.]+), None\]": r"Generator[\1, None, None]",
    r"\bAsync(Generator|Iterator)\b": r"\1",
    r"\b__a(enter|exit|iter)__\b": r"__\1__",
    r"\baclosing\b": "closing",
    r"\basynccontextmanager\b": "contextmanager",
    r"\bsandlot\._async\b": "sandlot._sync",
}

for source in sorted((PACKAGE / "_async").glob("*.py")):
    if source.name != "runtime.py":
        text = source.read_text()
        for pattern, replacement in REWRITES.items():
            text = re.sub(pattern, replacement, text)
        (PACKAGE / "_sync" / source.name).write_text(HEADER.format(name=source.name) + text)
