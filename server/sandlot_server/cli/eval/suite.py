"""A suite file. Its sessions and turns are written with the API's own field names."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sandlot import v1 as pb
from sandlot_server.cli.eval.document import as_json, is_blank, read_yaml
from sandlot_server.cli.eval.expectations import KINDS, Expectation, read_expectation
from sandlot_server.config.loader import typed_path
from sandlot_server.config.merging import laid_over
from sandlot_server.config.messages import mistake, read_message, read_seconds, read_table

MAX_REPEAT = 1000
MAX_PARALLEL = 64

_KEYS = ("name", "config", "repeat", "parallel", "timeout", "min_pass_rate", "session", "targets", "cases")
_TURN_KEYS = (
    "prompt",
    "variables",
    "output_schema_json",
    "output_format",
    "max_output_retries",
    "budget",
    "check",
)
_CASE_KEYS = ("name", "environment", "ref", "workspace", "files", "attachments", "expect", *_TURN_KEYS)


@dataclass(frozen=True)
class Case:
    name: str
    where: str  # its key in the file
    source: dict[str, str]  # a session's `environment` and `ref`, if it names them
    workspace: Path | None
    files: dict[str, str]
    attachments: list[Path]
    turn: pb.Turn
    expectations: list[Expectation]


@dataclass(frozen=True)
class Suite:
    path: Path
    name: str
    config: Path | None
    repeat: int
    parallel: int
    seconds: float
    min_pass_rate: float
    targets: dict[str, pb.Session]
    cases: list[Case]


def read_suite(path: Path) -> Suite:
    return _Reader(path).suite()


def read_rate(text: str) -> float:
    """Raises ValueError for a mistake."""
    text = text.strip()
    with suppress(ValueError):
        if 0 <= (rate := float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)) <= 1:
            return rate
    raise ValueError(f"expected a share such as 0.9 or 90%, not {text!r}.")


def unfit_for_a_trial(session: pb.Session) -> str:
    """The first setting that would keep a trial from being fresh, or from running unattended."""
    given = {name: getattr(session, name) for name in ("id", "cwd", "sandbox_id", "tools")}
    given |= {"sandbox.id": session.sandbox.id, "sandbox.workspace": session.sandbox.workspace}
    return next((name for name, value in given.items() if value), "")


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path

    def suite(self) -> Suite:
        top = self._table(read_yaml(self._path), _KEYS, "")
        seconds = read_seconds(top.get("timeout", "10m"), self._path, "timeout")
        if not seconds:
            raise mistake(self._path, "timeout", "it must be more than zero.")
        cases = [self._case(each, f"cases[{at}]") for at, each in enumerate(_listed(top.get("cases", [])))]
        if not cases:
            raise mistake(self._path, "cases", "there are none. Add one with a name and a prompt.")
        first_with = {case.name: case for case in reversed(cases)}
        for case in cases:
            if first_with[case.name] is not case:
                raise mistake(self._path, f"{case.where}.name", "another case has that name. Change one.")
            if not case.turn.budget.HasField("max_working_time"):
                case.turn.budget.max_working_time.FromNanoseconds(round(seconds * 1e9))
        return Suite(
            path=self._path,
            name=self._text(top.get("name", self._path.stem), "name"),
            config=self._existing(top["config"], "config") if "config" in top else None,
            repeat=self._count(top.get("repeat", "1"), "repeat", MAX_REPEAT),
            parallel=self._count(top.get("parallel", "4"), "parallel", MAX_PARALLEL),
            seconds=seconds,
            min_pass_rate=self._rate(top.get("min_pass_rate", "1")),
            targets=self._targets(top),
            cases=cases,
        )

    def _targets(self, top: dict[str, Any]) -> dict[str, pb.Session]:
        shared, tables = self._session(top.get("session", {}), "session"), top.get("targets")
        if not isinstance(tables, dict) or not tables:
            raise mistake(
                self._path, "targets", "expected names with settings, such as `one: {agent: claude}`."
            )
        targets = {
            str(name): laid_over(shared, self._session(each, f"targets.{name}"))
            for name, each in tables.items()
        }
        for name, session in targets.items():
            if not (session.agent or session.profile):
                raise mistake(self._path, f"targets.{name}", "it needs an agent or a profile. Add one.")
        return targets

    def _session(self, table: object, where: str) -> pb.Session:
        session = read_message(table, pb.Session(), self._path, where)
        if key := unfit_for_a_trial(session):
            cause = "each trial runs unattended, in a new session and sandbox. Remove this."
            raise mistake(self._path, f"{where}.{key}", cause)
        return session

    def _case(self, table: object, where: str) -> Case:
        case = self._table(table, _CASE_KEYS, where)
        if "output_schema_json" in case:
            case["output_schema_json"] = as_json(case["output_schema_json"])
        turn = read_message(
            {key: case[key] for key in _TURN_KEYS if key in case}, pb.Turn(), self._path, where
        )
        self._text(turn.prompt, f"{where}.prompt")
        files = case.get("files", {})
        if not isinstance(files, dict) or not all(isinstance(text, str) for text in files.values()):
            raise mistake(self._path, f"{where}.files", "expected paths, each with the file's text.")
        workspace = self._existing(case["workspace"], f"{where}.workspace") if "workspace" in case else None
        if workspace and not workspace.is_dir():
            raise mistake(self._path, f"{where}.workspace", f"{workspace} is not a folder.")
        return Case(
            name=self._text(case.get("name", ""), f"{where}.name"),
            where=where,
            source={
                key: self._text(case[key], f"{where}.{key}") for key in ("environment", "ref") if key in case
            },
            workspace=workspace,
            files=files,
            attachments=[
                self._existing(each, f"{where}.attachments") for each in _listed(case.get("attachments", []))
            ],
            turn=turn,
            expectations=[
                expectation
                for at, each in enumerate(_listed(case.get("expect", [])))
                for expectation in self._expectations(each, f"{where}.expect[{at}]")
            ],
        )

    def _expectations(self, table: object, where: str) -> list[Expectation]:
        found = []
        for kind, value in read_table(table, KINDS, self._path, where).items():
            try:
                found.append(read_expectation(kind, value, self._path.parent))
            except ValueError as error:
                raise mistake(self._path, f"{where}.{kind}", str(error)) from None
        if not found:
            raise mistake(self._path, where, f"it is empty. Give one of: {', '.join(KINDS)}.")
        return found

    def _table(self, table: object, keys: tuple[str, ...], where: str) -> dict[str, Any]:
        """A key with nothing after it counts as left out."""
        return {
            key: value
            for key, value in read_table(table, keys, self._path, where).items()
            if not is_blank(value)
        }

    def _text(self, value: object, where: str) -> str:
        if not isinstance(value, str) or not value.strip():
            raise mistake(self._path, where, "it needs some text.")
        return value.strip()

    def _existing(self, value: object, where: str) -> Path:
        path = self._path.parent / typed_path(self._text(value, where).replace("\\", "/"))
        if not path.exists():
            raise mistake(
                self._path, where, f"{path} does not exist. Paths are relative to the suite's file."
            )
        return path.absolute()

    def _count(self, value: object, where: str, most: int) -> int:
        if not (str(value).isdecimal() and 1 <= int(str(value)[:10]) <= most):
            raise mistake(self._path, where, f"expected a whole number from 1 to {most}, not {value!r}.")
        return int(str(value))

    def _rate(self, value: object) -> float:
        try:
            return read_rate(str(value))
        except ValueError as error:
            raise mistake(self._path, "min_pass_rate", str(error)) from None


def _listed(value: Any) -> list[Any]:
    """A single entry may be written without its dash."""
    return value if isinstance(value, list) else [value]
