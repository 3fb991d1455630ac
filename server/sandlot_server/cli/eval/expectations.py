"""What a case can expect of a turn. Each kind is read once, and then says what is wrong with an attempt."""

import inspect
import re
import runpy
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import anyio

from sandlot import aio
from sandlot import v1 as pb
from sandlot_server.cli.eval.document import as_json
from sandlot_server.cli.text import plain_output
from sandlot_server.errors import InvalidArgument, suggest
from sandlot_server.settings import structured_output

_OUTPUT_CHARS = 4000


@dataclass(frozen=True)
class Attempt:
    turn: pb.Turn
    items: list[pb.Item]
    sandbox: aio.Sandbox
    seconds: float  # for a command


@dataclass(frozen=True)
class Result:
    """What a Python check is given."""

    text: str
    turn: pb.Turn
    items: list[pb.Item]
    workspace: Path  # a copy


Expectation = Callable[[Attempt], Awaitable[str]]  # gives an empty text if it is met


def read_expectation(kind: str, value: Any, folder: Path) -> Expectation:
    """Raises ValueError for a mistake."""
    if kind == "schema":
        return _schema(as_json(value))
    if not isinstance(value, str) or not (value.strip() or kind == "equals"):
        raise ValueError("expected text. Put it in quotes.")
    if kind == "python":
        return _python(value, folder)
    return _command(value) if kind == "command" else _text(kind, value)


KINDS = ("command", "contains", "not_contains", "equals", "matches", "schema", "python")


def _text(kind: str, wanted: str) -> Expectation:
    try:
        pattern = re.compile(wanted if kind == "matches" else re.escape(wanted), re.MULTILINE)
    except re.error as error:
        raise ValueError(f"this is not a regular expression: {error}.") from None

    async def fault(attempt: Attempt) -> str:
        text = attempt.turn.output_text
        if kind == "equals":
            return "" if text.strip() == wanted.strip() else f"The answer is not {wanted.strip()!r}."
        if kind == "not_contains":
            return f"The answer contains {wanted!r}." if pattern.search(text) else ""
        verb = "match" if kind == "matches" else "contain"
        return "" if pattern.search(text) else f"The answer does not {verb} {wanted!r}."

    return fault


def _command(line: str) -> Expectation:
    async def fault(attempt: Attempt) -> str:
        ran = await attempt.sandbox.exec(line, timeout=attempt.seconds)
        if ran.exit_code == 0 and not ran.timed_out:
            return ""
        how = "ran out of time" if ran.timed_out else f"exited with {ran.exit_code}"
        return f"`{line.strip()}` {how}.\n{plain_output(ran.stdout + ran.stderr)[-_OUTPUT_CHARS:]}".strip()

    return fault


def _schema(schema_json: str) -> Expectation:
    try:
        structured_output.check_trusted_schema(schema_json, "this")
    except InvalidArgument as error:
        raise ValueError(error.message) from None

    async def fault(attempt: Attempt) -> str:
        try:
            await structured_output.extract(attempt.turn.output_json or attempt.turn.output_text, schema_json)
        except structured_output.Mismatch as mismatch:
            return f"The answer does not meet the schema: {mismatch}."
        return ""

    return fault


def _python(reference: str, folder: Path) -> Expectation:
    file, _, name = reference.strip().rpartition(":")
    if not file:
        raise ValueError("write it as FILE.py:FUNCTION.")
    functions = _functions_of(folder / file.replace("\\", "/"))
    if name not in functions:
        raise ValueError(f"{file} has no function {name}. {suggest(name, functions)}")

    async def fault(attempt: Attempt) -> str:
        with tempfile.TemporaryDirectory(prefix="sandlot-eval-") as copy:
            await attempt.sandbox.download("", copy)
            result = Result(attempt.turn.output_text, attempt.turn, attempt.items, Path(copy))
            try:
                verdict = await anyio.to_thread.run_sync(functions[name], result)
                verdict = await verdict if inspect.isawaitable(verdict) else verdict
            except (Exception, SystemExit) as error:
                return f"{name} raised {type(error).__name__}: {error}".removesuffix(": ")
        return "" if verdict is None or verdict is True else f"{name} returned {verdict!r}."

    return fault


@cache
def _functions_of(path: Path) -> dict[str, Callable[[Result], Any]]:
    try:
        return {name: value for name, value in runpy.run_path(str(path)).items() if inspect.isfunction(value)}
    except Exception as error:
        raise ValueError(f"{path.name} cannot be loaded: {type(error).__name__}: {error}") from None
