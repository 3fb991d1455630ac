"""The sessions of embedded servers, kept after their command has ended.

Each `run` or `chat` has a data folder and a server of its own, so none sees another's keys or outlives it.
An index in the folder says what is there, so that finding a session starts no server.
"""

import os
import socket
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock
import msgspec

import sandlot
from sandlot import v1 as pb
from sandlot._embedded import EmbeddedServer
from sandlot._locations import DEFAULT_ADDRESS, TOKEN_FILE, data_dir
from sandlot._sync.client import connect_to
from sandlot._target import Target, local_address, local_token
from sandlot_server.errors import FailedPrecondition
from sandlot_server.sandboxes.local.paths import remove_folder

KEEP_DAYS = 30
KEEP_PER_FOLDER = 50
_WAIT_SECONDS = 60
_ONLY_FILES = ("host", "landlock", "bubblewrap")  # any other sandbox is for its provider to remove
_BUSY = (pb.Session.RUNNING, pb.Session.WAITING)


class Entry(msgspec.Struct):
    session: bytes
    title: str = ""

    @property
    def info(self) -> pb.Session:
        return pb.Session.FromString(self.session)


class Index(msgspec.Struct):
    started_in: str
    config: str = ""
    repository: str = ""
    sessions: dict[str, Entry] = {}


@dataclass
class Kept:
    folder: Path
    index: Index
    is_ours: bool = False  # this process has started its server

    @contextmanager
    def reach(self, *, shared: bool = False, may_join: bool = True) -> Iterator[Target]:
        """Starts its server. One that is `shared` lasts long enough for other commands to join it."""
        lock = filelock.FileLock(self.folder / "owner.lock", thread_local=False)
        deadline = time.monotonic() + _WAIT_SECONDS
        while not lock.is_locked:
            try:
                lock.acquire(timeout=0.05)
            except filelock.Timeout:
                if (live := self.live_target()) and may_join:
                    yield live
                    return
                if live or time.monotonic() > deadline:
                    name = next(iter(self.index.sessions), "SESSION")
                    cause = (
                        f"Another command has this session open. End that, or run `sandlot attach {name}`."
                    )
                    raise FailedPrecondition("DATA_DIR_IN_USE", cause) from None
        try:
            with self._serve(shared) as target:
                yield target
        finally:
            if not self.index.sessions:
                remove_folder(self.folder)
            lock.release()

    def live_target(self) -> Target | None:
        address = (self.folder / "shared").exists() and local_address(self.folder)
        return Target(address, local_token(self.folder)) if address else None

    def record(self, info: pb.Session, title: str = "") -> None:
        self.index.sessions[info.id] = Entry(info.SerializeToString(), title)
        self._write()

    @contextmanager
    def _serve(self, shared: bool) -> Iterator[Target]:
        (self.folder / "shared").unlink(missing_ok=True)
        server = embedded(self.folder, self.index.config, self.index.repository)
        with server as target, connect_to(target, 0) as client:
            self.is_ours = True
            if self.index.sessions:  # a command that was killed has left its turn to be resumed
                _stop_work(client)
            if shared:
                (self.folder / "shared").touch()
            try:
                yield target
            finally:
                with suppress(sandlot.Unavailable):
                    _stop_work(client)
                    self._take_stock(client)
        (self.folder / "sandlot.db-reserve").unlink(missing_ok=True)  # only a running server needs it

    def _take_stock(self, client: sandlot.Client) -> None:
        found = {}
        for info in client.sessions():
            info.state = info.SUSPENDED  # once the server has stopped
            found[info.id] = Entry(info.SerializeToString(), title_of(client, info))
        self.index.sessions = found
        self._write()

    def _write(self) -> None:
        (draft := self.folder / f"index.{os.getpid()}").write_bytes(msgspec.json.encode(self.index))
        draft.replace(self.folder / "index.json")


@contextmanager
def embedded(folder: Path, config: str, repository: str) -> Iterator[Target]:
    server = EmbeddedServer(folder, config, {**os.environ, "SANDLOT_OWN_REPOSITORY": repository or "-"})
    try:
        yield server.wait_until_ready()
    finally:
        server.stop()


def create(index: Index) -> Kept:
    data_dir().mkdir(mode=0o700, parents=True, exist_ok=True)
    _remove_old()
    (folder := data_dir() / "runs" / uuid.uuid4().hex[:12]).mkdir(mode=0o700, parents=True)
    return Kept(folder, index)


def everything() -> list[Kept]:
    """The most recently used first."""
    found = []
    for path in data_dir().glob("runs/*/index.json"):
        with suppress(OSError, msgspec.DecodeError):
            index = msgspec.json.decode(path.read_bytes(), type=Index)
            found.append((path.stat().st_mtime, Kept(path.parent, index)))
    return [kept for _, kept in sorted(found, key=lambda pair: -pair[0])]


def holding(session_id: str) -> Kept | None:
    return next((kept for kept in everything() if session_id in kept.index.sessions), None)


def machine_has_a_server() -> bool:
    """Also one that is down: a name that it holds must not start a second session elsewhere."""
    if local_address(data_dir()) or (data_dir() / TOKEN_FILE).exists():
        return True
    host, _, port = DEFAULT_ADDRESS.partition(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def title_of(client: sandlot.Client, info: pb.Session) -> str:
    """Its label `title`, or else the start of its first prompt."""
    with suppress(sandlot.NotFound):
        title = info.labels.get("title") or next(client.session(info.id).turns(page_size=1), pb.Turn()).prompt
        return title.strip().partition("\n")[0][:80]
    return ""


def _stop_work(client: sandlot.Client) -> None:
    for info in list(client.sessions()):
        if info.state in _BUSY:
            client.session(info.id).suspend()


def _remove_old() -> None:
    newer: Counter[str] = Counter()
    for kept in everything():
        newer[kept.index.started_in] += 1
        with suppress(OSError, sandlot.SandlotError, FailedPrecondition):  # it is in use, or gone
            days = (time.time() - (kept.folder / "index.json").stat().st_mtime) / 86_400
            if days > KEEP_DAYS or newer[kept.index.started_in] >= KEEP_PER_FOLDER:
                _remove(kept)


def _remove(kept: Kept) -> None:
    with filelock.FileLock(kept.folder / "owner.lock").acquire(blocking=False):
        if any(entry.info.sandbox.provider not in _ONLY_FILES for entry in kept.index.sessions.values()):
            server = embedded(kept.folder, kept.index.config, kept.index.repository)
            with server as target, connect_to(target, 0) as client:
                for info in list(client.sessions()):
                    if not info.parent_session_id:
                        client.session(info.id).delete()
        remove_folder(kept.folder)
