"""What an adapter is: a declaration, a way to launch the agent, and a translator that does no I/O.

    agent's stdout -> Channel -> Translator.receive -> Output -> the session's log
    agent's stdin  <- Channel <- Output.send <- Translator.prompt, interrupt, ...

The session core owns every lifecycle rule. An adapter need not close what its agent leaves open, remember
grants, time anything out, or tell a cancel from a failure. To change a setting, the core starts the agent
again with its resume token.
"""

import base64
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any, Protocol

from sandlot import v1 as pb
from sandlot_server.config import AgentConfig, Api
from sandlot_server.models.endpoint import Endpoint
from sandlot_server.sandboxes.contract import Command, Home, Process, Sandbox

Json = dict[str, Any]
Answers = Sequence[pb.Question.Answer] | None  # None declines
Ending = tuple[pb.Turn.StopReason.ValueType, pb.TurnError | None]  # the first arguments of `Output.finish`

ATTACHMENTS = "attachments"  # under HOME: where the core saves the files that go with a prompt

# The MCP server with the session's own tools. It may have both a `url` and a `command`; the URL is better.
OWN_MCP_SERVER = "sandlot"
# An MCP call may take long, or wait for a person. The core has the limits, so the agent needs none.
MCP_CALL_SECONDS = 7 * 86_400


class Feature(StrEnum):
    """The keys of `Agent.features`."""

    TEXT_DELTAS = auto()
    REASONING = auto()
    PERMISSIONS = auto()
    INTERRUPT = auto()
    RESUME = auto()
    USAGE = auto()
    COST = auto()
    QUESTIONS = auto()
    PLAN_MODE = auto()
    TODOS = auto()
    SUBAGENTS = auto()
    STEERING = auto()
    IMAGES = auto()
    FILES = auto()
    SYSTEM_PROMPT = auto()
    MODEL = auto()
    EFFORT = auto()
    LIST_MODELS = auto()
    MCP_STDIO = auto()
    MCP_HTTP = auto()
    SKILLS = auto()
    STRUCTURED_OUTPUT = auto()
    FORK = auto()


@dataclass(frozen=True)
class NpmPackage:
    """In the first three fields these are filled in for this machine: `{platform}` (linux, darwin), `{arch}`
    (x64, arm64), `{libc}` (-musl or nothing), `{baseline}` (-baseline without AVX2).
    """

    name: str
    version: str
    executable: str  # relative to the package's folder; may hold a * for one folder
    node: str = ""  # the oldest Node that runs it; empty for a native program


@dataclass(frozen=True)
class RepositoryUse:
    """What an agent takes from a repository. Names are relative to any of its folders.

    The core reads the instructions and adds them to the system prompt, or if the agent has none, to a prompt.
    So an adapter switches off the agent's own loading of them, and sets `reads_itself` to nothing.
    """

    instructions: Sequence[str] = ("AGENTS.md",)  # in each folder, the first of these that it has
    more_instructions: Sequence[str] = ()  # files, and folders of Markdown files, that it gets as well
    imports: bool = False  # in those, `@path` brings in another file
    # What it loads whatever it is told. The core fails the turn if one leads where the agent may not read.
    reads_itself: Sequence[str] = ("AGENTS.md", "AGENT.md", "CLAUDE.md", "GEMINI.md", "QWEN.md")
    settings: Sequence[str] = ()  # the files and folders that it loads with `trust_workspace`
    commands: Sequence[str] = ()  # among those, the folders of prompts that the core puts in place of `/NAME`
    texts: Sequence[str] = ()  # among those, the files that the adapter needs to see, as FOLDER/PATTERN
    always_loads_settings: bool = False  # without that too, so the core fails the turn if there are any


@dataclass(frozen=True)
class Repository:
    root: str  # the workspace or a folder above it
    settings: Sequence[str] = ()  # the paths of the adapter's `settings` that it has, from the root down
    texts: Sequence[str] = ()  # of the files that the adapter needs to see

    def named(self, *endings: str) -> list[str]:
        return [path for path in self.settings if path.endswith(endings)]


@dataclass(frozen=True)
class Setup:
    """All that one run of an agent's process depends on."""

    session: pb.Session  # the settings in effect, with secrets filled into its MCP servers
    command: Sequence[str]  # starts the agent's program; the adapter adds the arguments
    home: str
    endpoint: Endpoint | None  # None: the agent uses a login, or finds its model by itself
    resume_token: str = ""  # what the translator last gave to `Output.remember`
    config: AgentConfig = field(default_factory=AgentConfig)
    repository: Repository = Repository("")
    run_id: str = ""  # differs with each run; a translator makes from it the ids that must never repeat


@dataclass(frozen=True)
class Image:
    media_type: str
    data: bytes

    @property
    def base64(self) -> str:
        return base64.b64encode(self.data).decode()

    @property
    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


@dataclass(frozen=True)
class Prompt:
    text: str
    images: Sequence[Image] = ()


@dataclass(frozen=True)
class Garbage:
    """Output that is not a JSON object."""

    reason: str
    text: str


class Channel(Protocol):
    """Carries native messages to and from a running agent."""

    async def send(self, message: Json) -> None:
        """May raise anyio.BrokenResourceError once the agent is gone."""

    async def receive(self) -> Sequence[Json | Garbage]:
        """All that has arrived. Raises anyio.EndOfStream when the agent's output ends."""


class Spawner(Protocol):
    """What opens a channel gets. The core owns the process: it reads stderr, and kills it in the end."""

    @property
    def sandbox(self) -> Sandbox: ...

    @property
    def home(self) -> Home: ...

    @property
    def command(self) -> Command:
        """With another `argv`, runs a program in the sandbox with the session's variables and HOME."""

    @property
    def max_line_bytes(self) -> int: ...

    async def spawn(self, env: Mapping[str, str] | None = None) -> Process:
        """Starts the launch's command, once, with these further variables."""


@dataclass(frozen=True)
class Launch:
    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)  # written first; paths are relative to HOME
    # For an agent that does not simply speak JSON lines on stdio.
    open_channel: Callable[[Spawner], AbstractAsyncContextManager[Channel]] | None = None


class Output(Protocol):
    """Where a translator puts its results. A key is any string that the translator chooses.

    Messages are copied, so the translator may keep and change them. It sets only an item's kind and, when
    completing one, a status other than COMPLETED.
    """

    def send(self, message: Json) -> None:
        """Goes to the agent once everything before it is in the log."""

    def ready(self) -> None:
        """The handshake is done, and a prompt may follow."""

    def remember(self, resume_token: str) -> None:
        """With this token and the adapter's `state_paths`, a new process continues the conversation."""

    def forget(self, reason: str) -> None:
        """Instead of `ready`: the agent cannot resume. The core starts it again with no token."""

    def fail(self, error: pb.TurnError) -> None:
        """The process is of no more use. The core stops it, and fails the turn."""

    def put_item(self, key: str, item: pb.Item, parent: str = "") -> None:
        """Starts an item, or updates it. `parent` is the key of a SUBAGENT tool call."""

    def append(self, key: str, text: str) -> None:
        """Adds text to an item that has started."""

    def complete_item(self, key: str, item: pb.Item | None = None, parent: str = "") -> None:
        """Completes an item, as it stands or as given; one that has not started is started first.

        For a message or reasoning, text beyond what was appended becomes a last delta. The key is spent.
        """

    def ask_permission(self, key: str, item_key: str, call: pb.ToolCall) -> None:
        """Answered through `Translator.resolve`. The item is started from `call` if need be.

        If it is denied, the core gives the item the status DENIED, however it is completed.
        """

    def propose_plan(self, key: str, item_key: str, plan: str) -> None:
        """For native plan mode. Answered through `Translator.resolve`."""

    def ask_question(self, key: str, item_key: str, parts: Sequence[pb.Question.Part]) -> None:
        """Answered through `Translator.answer`. `item_key` may be empty."""

    def withdraw(self, key: str) -> None:
        """The agent no longer wants an answer."""

    def add_usage(self, usage: pb.Usage, model: str) -> None:
        """The tokens of one model call. The core prices them if there is no cost."""

    def settle_usage(self, usage: pb.Usage, model: str) -> None:
        """The agent's own total, which replaces all that was added since the last `settle_usage`."""

    def offer_models(self, models: Sequence[pb.Model]) -> None:
        """Answers `Translator.list_models`."""

    def notice(self, kind: pb.Notice.Kind.ValueType, message: str) -> None: ...

    def unmapped(self, reason: str) -> None:
        """The message being translated has no event. An exception from `receive` means the same."""

    def finish(
        self,
        stop_reason: pb.Turn.StopReason.ValueType,
        error: pb.TurnError | None = None,
        detached: Collection[str] = (),
    ) -> None:
        """The prompt and all steering are answered. `detached` are the keys of items whose work goes on."""


class Translator(Protocol):
    """Speaks one process's native protocol. A subclass leaves out the methods of features that it lacks."""

    def start(self) -> None:
        """Begins the handshake."""

    def receive(self, message: Json) -> None: ...

    def prompt(self, prompt: Prompt) -> None:
        """Called only after `ready`, and never again before `finish`."""

    def interrupt(self) -> None:
        """Asks the agent to stop and `finish`. Open requests get no `resolve` or `answer` after this."""
        raise _missing(Feature.INTERRUPT)

    def resolve(self, key: str, allowed: bool, message: str) -> None:
        """After a denial the agent should go on with its turn."""
        raise _missing(Feature.PERMISSIONS)

    def answer(self, key: str, answers: Answers) -> None:
        raise _missing(Feature.QUESTIONS)

    def steer(self, prompt: Prompt) -> None:
        """Called only between `prompt` and `finish`."""
        raise _missing(Feature.STEERING)

    def list_models(self) -> None:
        raise _missing(Feature.LIST_MODELS)


class Correcting(Protocol):
    """The translator of an adapter that declares `corrects_calls`."""

    def correct(self, key: str, arguments: Json) -> None:
        """In place of `resolve`. It asks for permission again, with the approver's arguments."""


def _missing(feature: Feature) -> TypeError:
    return TypeError(f"The adapter declares {feature.value!r}, but its translator has no method for it.")


@dataclass(frozen=True)
class Adapter:
    """An agent. Third parties add one through the entry point group `sandlot.agents`."""

    id: str
    title: str
    launch: Callable[[Setup], Launch]
    translator: Callable[[Setup, Output], Translator]
    native: frozenset[Feature]  # the core emulates what it soundly can of the rest
    asks_about: frozenset[pb.ToolCall.Category.ValueType]  # the categories that always ask permission
    package: NpmPackage | None = None
    command: Sequence[str] = ()  # for an agent that cannot be installed: the program to find on PATH
    apis: Sequence[Api] = ()  # best first; none if the agent finds its model by itself
    default_endpoint: str = ""
    key_variable: str = ""  # for an agent with no endpoint: the variable that holds its account's key
    key_refused: str = ""  # what it says on stderr, as it exits, when that key is not accepted
    efforts: Sequence[str] = ()  # the values of `Session.effort`; any if empty
    state_paths: Sequence[str] = ()  # under HOME: the files and folders that are the agent's memory
    # For each SQLite database among those: the statements that take out the rights which it can hold.
    state_rights: Mapping[str, Sequence[str]] = field(default_factory=dict)
    skills_path: str = ""  # under HOME: where it looks for NAME/SKILL.md
    login_paths: Sequence[str] = ()  # under HOME: the files that hold a login
    repository: RepositoryUse = RepositoryUse()
    # Its process runs beside the server, and gets none of the session's variables. Its channel does its
    # work in the sandbox.
    outside: bool = False
    # It takes a model's final refusal as it came, tries no more, and may have an answer to it.
    handles_refusals: bool = False
    # It can run a call with an approver's arguments. Any other is started again, and its model asked to.
    corrects_calls: bool = False
    one_turn_per_process: bool = False
    verified: bool = True
    note: str = ""
