"""What every sandbox provider gives. Paths are as the processes inside see them."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from anyio.abc import ByteReceiveStream, ByteSendStream, ByteStream

from sandlot import v1 as pb

if TYPE_CHECKING:  # this module also runs inside remote sandboxes, which lack msgspec
    from sandlot_server.config.schema import SandboxesConfig


# Owns the sandboxes, and the HOME, in which an environment's scripts run. No session can have this id.
SET_UP = "~set-up"
MOUNT_PATH = "/workspace"


class TerminalSize(NamedTuple):
    rows: int
    columns: int


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    env: Mapping[str, str]  # added to the sandbox's base (PATH, locale); nothing else is inherited
    cwd: str = ""  # the workspace if empty
    session_id: str = ""  # the session whose HOME it gets
    mounts: Sequence[Path] = ()  # host files and folders that it must be able to read, at the same paths
    # Runs it on a terminal: all output is on stdout, and closing stdin types the end-of-file character.
    terminal: TerminalSize | None = None


class Process(Protocol):
    """A live process, together with everything that it starts."""

    @property
    def stdin(self) -> ByteSendStream: ...

    @property
    def stdout(self) -> ByteReceiveStream: ...

    @property
    def stderr(self) -> ByteReceiveStream: ...

    async def signal(self, number: int) -> None:
        """Signals the process itself. Harmless once it has ended."""

    async def resize(self, size: TerminalSize) -> None:
        """Raises FailedPrecondition if it has no terminal. Harmless once it has ended."""

    async def wait(self) -> int:
        """Its exit code, or minus the signal that ended it. A child that holds its pipes is no delay.

        A provider that isolates may give 128 plus the signal instead, if the signal did not come from us,
        and may end what the process leaves behind.
        """

    async def kill(self) -> None:
        """Ends its whole tree, and returns when that is gone. Repeatable, and works while cancelled.

        Output that was already written can still be read; then the streams end.
        """

    async def aclose(self) -> None:
        """Kills it and frees its pipes."""


@dataclass(frozen=True)
class FileInfo:
    path: str  # relative to the root of its Files
    kind: Literal["file", "directory", "symlink", "other"]
    size: int
    mode: int
    modified_ns: int
    link_target: str = ""
    inode: int = 0  # tells it from another that was put in its place


class Files(Protocol):
    """Files under one root. No path or link leads out of it; a missing file raises NotFound."""

    async def stat(self, path: str) -> FileInfo:
        """A link is described, not followed."""

    async def list(
        self, path: str, *, recursive: bool = False, after: str = "", limit: int | None = None
    ) -> Sequence[FileInfo]:
        """In the order of their paths: the first `limit` whose paths come after `after`."""

    def read(self, path: str) -> AsyncIterator[bytes]: ...

    async def write(self, path: str, data: bytes | AsyncIterable[bytes], *, mode: int | None = None) -> None:
        """Replaces the file atomically, making its folders if need be."""

    async def delete(self, path: str, *, recursive: bool = False) -> None: ...

    async def mkdir(self, path: str) -> None:
        """Makes its parents too. Harmless if the folder exists."""

    async def link(self, path: str, target: str) -> None:
        """Makes a symbolic link and its folders, in place of any file or link. `target` is not checked."""

    async def move(self, source: str, target: str, *, overwrite: bool = False) -> None:
        """Makes the target's folders if need be. Raises AlreadyExists unless `overwrite`."""


@dataclass(frozen=True)
class Home:
    """A session's private folder, for its agent's own state."""

    path: str
    files: Files


@dataclass(frozen=True)
class Survey:
    """Questions about absolute paths, which need not be in the workspace or exist."""

    paths: Sequence[str] = ()
    globs: Sequence[str] = ()  # to expand as a shell does
    folders: Sequence[str] = ()  # to search, through links too
    wanted: Sequence[str] = ()  # for the files that have a name which one of these matches, by fnmatch


@dataclass(frozen=True)
class Findings:
    """The answers to a Survey. A path is spelt as it was asked for, or as in `matches` or `inside`."""

    # A path's names: as written, after each link on its way, its hard links, and last the real one.
    names: dict[str, list[str]] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    matches: dict[str, list[str]] = field(default_factory=dict)  # by glob
    inside: dict[str, list[str]] = field(default_factory=dict)  # by folder: the wanted files
    unsure: list[str] = field(default_factory=list)  # what could not be followed or listed to its end


class Sandbox(Protocol):
    @property
    def workspace(self) -> str: ...

    @property
    def files(self) -> Files:
        """The workspace."""

    async def home(self, session_id: str) -> Home:
        """Made on first use."""

    async def survey(self, survey: Survey) -> Findings:
        """Where paths lead, for the permission policy. Takes a few seconds at most."""

    async def spawn(self, command: Command) -> Process:
        """Raises SandlotError if the program cannot be started; or, where that cannot be known, exits 127."""

    async def dial(self, port: int) -> ByteStream:
        """Connects to a port on the sandbox's loopback."""

    def expose(self, serve: Callable[[ByteStream], Awaitable[None]]) -> AbstractAsyncContextManager[int]:
        """Listens on a port of the sandbox's loopback, and runs `serve` outside for each connection."""

    async def memory_kills(self) -> int:
        """How often the memory limit has killed a process since `connect`."""


class OwnFiles(NamedTuple):
    """What the server keeps outside its data folder, by real paths."""

    config: Path | None = None
    private: Sequence[Path] = ()  # such as a store or a TLS key


@dataclass(frozen=True)
class Site:
    """What a provider is told of the server."""

    data_dir: Path  # with no link in it; never to be seen from a sandbox that isolates
    agents_dir: Path  # never to be changed from one
    environ: Mapping[str, str]
    config: "SandboxesConfig"
    own_files: OwnFiles = OwnFiles()  # noqa: RUF009 - a tuple

    @property
    def hidden(self) -> list[Path]:
        """All that a sandbox that isolates must not see, whatever else it is given."""
        return [self.data_dir, *self.own_files.private, *filter(None, [self.own_files.config])]

    @property
    def user_home(self) -> Path:
        return Path(self.environ.get("HOME") or Path.home()).resolve()

    def folder(self, sandbox_id: str) -> Path:
        """For whatever is kept of one sandbox on this machine. Removed after `destroy`."""
        return self.data_dir / "sandboxes" / sandbox_id


class Provider(Protocol):
    """Third parties add one through the entry point group `sandlot.providers`: a `Site -> Provider`.

    Calls for one sandbox never overlap, and it asks only for what `describe` declares.
    """

    async def describe(self) -> pb.Provider:
        """What it enforces, and whether it works here. Called for each new sandbox, so it must be quick."""

    async def create(self, sandbox: pb.Sandbox) -> str:
        """Returns the `external_id` by which later calls find it, after a restart too."""

    async def connect(self, sandbox: pb.Sandbox) -> Sandbox | None:
        """Wakes it if need be. None if it is gone."""

    async def suspend(self, sandbox: pb.Sandbox) -> None:
        """Stops it, also if a server that was killed had started it. Repeatable; harmless if it is gone."""

    async def destroy(self, sandbox: pb.Sandbox) -> None:
        """Repeatable; harmless if it is gone. Only a local one is sure to be suspended first."""

    async def delete_home(self, sandbox: pb.Sandbox, session_id: str) -> None:
        """Repeatable; harmless if it is gone."""

    async def aclose(self) -> None:
        """Frees the provider's own resources. Its sandboxes were suspended first."""


class Remote(Provider, Protocol):
    """A provider that does not declare `local_workspace` has these too."""

    @property
    def agents_folder(self) -> str:
        """Where agents are installed inside its sandboxes."""

    def settle(self, sandbox: pb.Sandbox) -> None:
        """Fills in a new sandbox's workspace, and refuses settings that it cannot apply. Creates nothing."""

    async def disconnect(self, sandbox: pb.Sandbox) -> None:
        """Lets go of it without stopping it, since another replica may be using it by now. Repeatable."""
