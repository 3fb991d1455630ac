"""All that can happen to a session: commands, what its agent did, time, and the results of effects."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from msgspec import Struct

from sandlot import v1 as pb
from sandlot_server.errors import SandlotError
from sandlot_server.models.relay.calls import Call
from sandlot_server.sessions.machine import notes
from sandlot_server.sessions.machine.state import DelegateCall, Link, Outcome, Rewind, Route, Tool


class Input(Struct):
    pass


# Commands. One that is refused raises, and has changed nothing.


class Create(Input): ...


class Adopt(Input):
    session: pb.Session
    fingerprint: bytes


class Update(Input):
    names: set[str]  # of the fields that change
    values: pb.Session  # has no others


class SetSecrets(Input):
    sealed_secrets: bytes
    sealed_masked: bytes
    stale_home: bool = False  # HOME may hold values that can no longer be masked


class Inherit(Input):
    """The policies of its project and its ancestors, as they are now."""

    session: pb.Session
    refusal: str  # why it cannot go on under them, or under the project's limits; empty if it can


class Suspend(Input): ...


class Drain(Input):
    """The session is to leave this server at the next safe point. Its turns stay open."""


class Unload(Input):
    """It is to leave now."""

    cancel: bool = False  # the running turn


class QueueTurn(Input):
    turn: pb.Turn
    note: notes.TurnNote


class HoldQueue(Input):
    """While another session rewinds the same folder."""

    held: bool


class CancelTurn(Input):
    turn_id: str


class Steer(Input):
    turn_id: str
    item_id: str
    text: str


class Answer(Input):
    request_id: str
    fields: Any  # a message of the request's type, with its new state
    from_parent: bool = False


class BeginRewind(Input):
    rewind: Rewind


# The server.


class Restarted(Input):
    """The state was just loaded, so no process runs and no effect is under way."""

    last_seen_ns: int  # of the former server, as far as this session shows
    failure: Outcome | None = None  # of the session itself, with which its turn is to end
    draining: bool = False


class Tick(Input):
    """A deadline has come."""

    heard: float = 0  # when the agent last spoke
    activity: str = ""  # what it was doing
    has_strays: bool = False  # a command has left a process running


class SlotTaken(Input): ...


class SlotReleased(Input): ...


# The agent.


class HomeCleared(Input): ...


class HomeRestored(Input): ...


class AgentReady(Input): ...


class Remember(Input):
    resume_token: str


class ToolCalled(Input):
    origin: str  # the turn that set the work going
    item_id: str = ""
    tool: Tool = Tool.NOT_RUN


class ToolEnded(Input):
    item_id: str


class Asked(Input):
    resource: Any  # a PermissionRequest, a Question or a ToolRequest, with its id
    origin: str = ""
    timeout_ns: int = 0


class Withdrawn(Input):
    """Of a request or a call of the delegate tool."""

    id: str
    wants_reply: bool = False


class RanUnasked(Input):
    call: pb.ToolCall


class Delegate(Input):
    call: DelegateCall
    room: float  # how many more tasks its ancestors allow


class UsageReported(Input):
    """By an agent whose calls the relay does not price."""

    usage: pb.Usage
    model: str
    is_total: bool = False  # it replaces all that was reported since the last total


class ProjectSpent(Input):
    """The project's monthly budget, and all that is stored against it."""

    budget: pb.Budget
    used: pb.Usage


class Finished(Input):
    outcome: Outcome
    going_on: Collection[str] = ()  # the ids of items whose work outlasts the turn


class AgentFailed(Input):
    error: pb.TurnError
    cannot_resume: bool = False


class AgentExited(Input): ...


# The relay.


class CallWanted(Input):
    steering: Collection[str] = ()  # the items whose text it has


class CallDelayed(Input):
    seconds: float


class ReplyBegan(Input): ...


class CallEnded(Input):
    call: Call
    cost_usd: float | None


# Children.


class ChildRequest(Input):
    """It was opened or closed."""

    child_id: str
    resource: Any
    grant_keys: frozenset[str]


class ChildRequestLost(Input):
    """A crash came before the child had stored it."""

    child_id: str
    request_id: str


class ChildUsage(Input):
    child_id: str
    total: pb.Usage


class ChildDelegated(Input):
    count: int


class ChildCreated(Input):
    child_id: str


class TaskAsleep(Input):
    child_id: str
    link: Link


class ChildAwoke(Input):
    child_id: str


class Linked(Input):
    """To its parent, or no longer."""

    linked: bool


class ParentWoken(Input):
    is_waiting: bool  # for this child's task


class TaskEnded(Input):
    child_id: str
    turn: pb.Turn


# The results of effects.


class Failed(Input):
    """The effect of the turn's phase."""

    error: SandlotError


class Moved(Input):
    """The sandbox is on this replica."""

    replica: str
    workspace: str
    remade_ns: int  # when the workspace was last made anew, its files being out of reach; 0 if never
    is_local: bool
    if_lost: SandlotError


class CheckedOut(Input):
    """The workspace has been made from the environment. With no commit, that failed."""

    base_commit: str = ""
    git_url: str = ""


class Postponed(Input):
    """The turn no longer waits for its workspace, since it or its server is stopping."""


class Prepared(Input):
    prompt: str
    routes: Sequence[Route] = ()
    workspace: str = "same"  # or "replaced" or "gone"


class Repaired(Input): ...


class Vetted(Input):
    choice: pb.AgentChoice  # with its defaults
    refusal: str = ""


class CheckpointStatus(Input):
    why_off: str


class Checkpointed(Input):
    checkpoint: str  # empty if there is none


class Outdated(Input):
    """A new process would get something else from the repository."""


class Gathered(Input):
    """What goes into a prompt."""

    task: str
    history: str = ""  # the part of the conversation that the agent does not remember
    record: Sequence[str] = ()  # of this turn so far
    instructions: str = ""  # the repository's
    examples: Mapping[str, pb.Example] = {}
    images: Sequence[Any] = ()
    files: Sequence[str] = ()


class Judged(Input):
    request_id: str
    answer: pb.PermissionRequest  # the fields of a decision; none if a person must make it
    grant_keys: frozenset[str] = frozenset()
    remarks: str = ""  # for the title
    changes: Sequence[pb.FileChange] | None = None  # the true ones, if the agent stated others


class Audited(Input):
    call: pb.ToolCall
    restriction: str  # the rule, or plan mode, that forbids it to run unasked


class AnswerRead(Input):
    item_id: str  # of the agent's last message; empty if there is none
    text: str
    output_json: str = ""
    mistake: str = ""  # against the turn's schema


class Checked(Input):
    result: pb.CheckResult | None = None  # None if it was aborted, or could not be run
    error: str = ""


class ItemsRead(Input):
    of_turn: Sequence[pb.Item]
    recent: Sequence[pb.Item] = ()  # of the session


class MemorySaved(Input):
    snapshot: notes.Snapshot | None


class Saved(Input):
    snapshot: notes.Snapshot | None = None
    file_changes: Sequence[pb.FileChange] = ()
    last_message: pb.Item | None = None
    still_working: Collection[str] = ()  # the turns whose work goes on
    cuts: Sequence[pb.Truncation] = ()  # of `file_changes`


class FilesRestored(Input):
    error: SandlotError | None = None
