"""All that a session's machine knows. It is plain data, and is stored with the events of each step."""

import math
from enum import StrEnum, auto
from typing import Any

from msgspec import Struct, field

from sandlot import v1 as pb
from sandlot_server.models.relay.calls import Call
from sandlot_server.sessions.machine.notes import Conversation, RestorePoint, RewindNote, SessionNote

DELEGATED_TURN = "task"  # the id of the turn in which a child does its task


class Outcome(Struct, frozen=True):
    stop_reason: pb.Turn.StopReason.ValueType
    error: pb.TurnError | None = None


def failure(kind: pb.TurnError.Kind.ValueType, message: str, *, retryable: bool = False) -> Outcome:
    reason = pb.Turn.LIMIT_REACHED if kind == pb.TurnError.LIMIT else pb.Turn.FAILED
    return Outcome(reason, pb.TurnError(kind=kind, message=message, retryable=retryable))


COMPLETED = Outcome(pb.Turn.COMPLETED)
CANCELLED = Outcome(pb.Turn.CANCELLED)
SERVER_RESTART = failure(
    pb.TurnError.SERVER_RESTART, "The server stopped while the turn ran.", retryable=True
)


class Phase(StrEnum):
    """Of the running turn. docs/architecture.md has them as a table and a diagram."""

    PREPARING = auto()
    REPAIRING = auto()
    ROUTING = auto()
    CHECKPOINTING = auto()
    STARTING = auto()
    COMPOSING = auto()
    WORKING = auto()
    INTERRUPTING = auto()
    ANSWERED = auto()
    REVIEWING = auto()
    PLANNING = auto()
    CHECKING = auto()
    BACKING_OFF = auto()
    FALLING_BACK = auto()
    DIAGNOSING = auto()
    PAUSING = auto()
    PAUSED = auto()
    CLOSING = auto()
    SAVING = auto()


class Route(Struct):
    choice: pb.AgentChoice
    profile: str = ""  # empty for the way back to the session's own agent and model
    number: int = 0


class Link(StrEnum):
    """Between a parent and the child that does a task."""

    NEEDED = auto()
    MADE = auto()  # RunTask is under way
    ASLEEP = auto()  # the child has paused and left memory, and will wake its parent


class Task(Struct):
    """What a child session is to do."""

    profile: str
    prompt: str
    child_id: str = ""  # set once it is begun
    item_id: str = ""
    created: bool = False  # the child exists
    aborted: bool = False
    link: Link = Link.NEEDED
    answers: dict[str, bytes] = {}  # for the child's requests, by id, until it says that they are closed
    counted: pb.Usage = field(default_factory=pb.Usage)  # the child's usage that the parent has
    report: dict[str, str] | None = None  # set once it has ended

    @property
    def is_running(self) -> bool:
        return bool(self.child_id) and not self.report


class DelegateCall(Struct):
    tasks: list[Task]
    parallel: bool
    waiter: str  # the id of the agent's call; empty since a pause
    digest: bytes = b""
    abandoned: bool = False  # the agent has hung up


class Sent(StrEnum):
    NO = auto()
    AS_STEERING = auto()
    AS_FOLLOW_UP = auto()


class Steering(Struct):
    item_id: str
    text: str
    sent: Sent = Sent.NO


class Turn(Struct):
    resource: pb.Turn  # as it was logged
    fallbacks: list[pb.AgentChoice] = []  # that are left
    phase: Phase = Phase.PREPARING
    busy: bool = False  # the phase's effect is under way
    deadline: float = math.inf  # of the phase
    stop: Outcome | None = None  # how it will end, whatever the agent says
    outcome: Outcome | None = None  # of the latest prompt or start; from CLOSING on, of the turn
    routes: list[Route] = []  # whose conditions hold, and that have not been tried
    routed_to: str = ""
    rewind_point: RestorePoint | None = None  # from before the route
    # The next prompt.
    prompted: bool = False  # an agent has had one of this turn
    follow_up: str = ""  # what the agent is to answer, if not the task
    repeats_task: bool = True
    steering: list[Steering] = []  # that the model is not known to have
    # Attempts.
    attempt: int = 1
    retries: int = 0  # with the present agent and model
    corrections: int = 0
    checks: int = 0  # begun
    failed_checks: int = 0
    # Pauses.
    resumable: bool = True  # else its state was not stored, and only the log is known
    park_time: float = math.inf
    resume_phase: Phase | None = None  # where it goes on, once its workspace is ready
    interrupted: bool = False  # a prompt was cut off, and the agent has yet to be told
    waiting_items: list[str] = []  # tool calls that had not run
    repeated_calls: int = 0  # so many are made again, and were counted already
    has_news: bool = False  # an answer has come that the agent has not been told of
    cuts: int = 0  # since the latest progress
    resume_by_ns: int = 0
    retry_ns: int = 0
    memory_saved: bool = False  # the mid-turn snapshot has all of it
    # The agent's memory.
    earlier: RestorePoint | None = None  # from after the route
    refusal: Outcome | None = None  # how the latest prompt ended, if the model refused an input
    as_text: Conversation | None = None  # being tried in place of the agent's own memory
    memory_replaced: bool = False
    # Results.
    summary_item: str = ""
    plan_verdict: str = ""
    output_json: str = ""
    check_result: pb.CheckResult | None = None
    # Children.
    delegate_calls: dict[str, DelegateCall] = {}
    children: int = 0  # how many tasks it and its descendants have delegated

    @property
    def id(self) -> str:
        return self.resource.id

    @property
    def is_prompting(self) -> bool:
        """The agent has a prompt that it has not finished."""
        return self.phase in (Phase.WORKING, Phase.INTERRUPTING) and not self.outcome

    @property
    def is_ending(self) -> bool:
        return self.phase in (Phase.CLOSING, Phase.SAVING)

    @property
    def is_paused(self) -> bool:
        return self.phase in (Phase.PAUSING, Phase.PAUSED)

    @property
    def unsent_steering(self) -> list[Steering]:
        return [each for each in self.steering if each.sent is Sent.NO]

    @property
    def tasks(self) -> list[Task]:
        return [task for call in self.delegate_calls.values() for task in call.tasks]

    @property
    def has_linked_child(self) -> bool:
        return any(task.link is Link.MADE for task in self.tasks)

    def enter(self, phase: Phase, deadline: float = math.inf) -> None:
        self.phase, self.busy, self.deadline = phase, False, deadline

    def close(self, outcome: Outcome) -> None:
        self.outcome = self.stop or outcome
        self.enter(Phase.CLOSING)


class Tool(StrEnum):
    """Where a tool call stands whose item is open."""

    NOT_RUN = auto()  # it has yet to be allowed, or the server itself would run it
    RUNNING = auto()
    SUBAGENT = auto()  # which acts only through calls of its own


class Agent(Struct):
    """One run of the agent's process."""

    heard: float  # when it last spoke, or last had a reason not to
    started_in: str = ""  # the turn that started it
    prompted_in: str = ""  # the latest turn that gave it a prompt
    checked_in: str = ""  # the latest turn that found it up to date with the repository
    ready: bool = False
    stopping: bool = False
    error: pb.TurnError | None = None  # why it is stopping, unless it was simply told to
    cannot_resume: bool = False
    tools: dict[str, Tool] = {}  # of the running turn, by item
    background: set[str] = set()  # the items that have outlived their turns
    draining: bool = False  # it gets no more approvals and no more replies of the model
    quiet_time: float = 0  # until then it may still be saving a tool's result

    @property
    def runs_a_tool(self) -> bool:
        return Tool.RUNNING in self.tools.values()


class ModelCalls(Struct):
    """What the relay has seen since the agent's latest prompt."""

    step: Call | None = None  # the latest call that was not an aside
    latest: Call | None = None
    broken: int = 0  # replies in a row
    open: int = 0  # replies that have begun and not ended


class Request(Struct):
    """A permission request, a question or a tool request that is open."""

    resource: Any  # as it was logged, or will be once the policy has judged it
    logged: bool = False
    deadline: float = math.inf
    grant_keys: frozenset[str] = frozenset()  # what ALLOW_FOR_SESSION would cover
    from_agent: bool = True  # else it is a child's, or the turn's own review of a plan
    waiter: str = ""  # the id under which the running agent asked; empty since a pause
    item_id: str = ""  # of the call that it is for now
    digest: bytes = b""
    description: str = ""
    child_id: str = ""
    child_request_id: str = ""


class Held(Struct):
    """An answer that the agent has not had."""

    digest: bytes
    answer: bytes  # the fields of a request that belong to an answer
    statement: str  # for the model
    item_id: str = ""
    denied: bool = False


class Allowance(Struct):
    """An ended turn's budget, which still binds the work that it left running."""

    budget: pb.Budget
    used: pb.Usage


class Meter(Struct):
    session: pb.Usage = field(default_factory=pb.Usage)
    turn: pb.Usage = field(default_factory=pb.Usage)
    provisional: pb.Usage = field(default_factory=pb.Usage)  # reported since the agent's latest total
    allowances: dict[str, Allowance] = {}  # by turn
    project: Allowance | None = None  # its month, as last read, with this session's use since
    payer: str = ""  # who asked for the latest turn
    model: str = ""  # of the latest call
    context_tokens: int = 0  # the turn's largest call, since agents make small ones on the side
    unpriced_model: str | None = None  # of a call whose cost is unknown
    unreported_by: str = ""  # who left out the usage of a call
    next_store: float = math.inf  # working time passes with no event, so it is stored now and then


class Rewind(Struct):
    event: pb.Rewind
    note: RewindNote
    target: RestorePoint
    busy: bool = False


class Slot(StrEnum):
    """A place among `max_live_agents`, and with it a claim on the sandbox."""

    NONE = auto()
    ASKED = auto()
    HELD = auto()
    RELEASING = auto()


class State(Struct):
    session: pb.Session
    note: SessionNote = field(default_factory=SessionNote)
    queue: list[pb.Turn] = []
    turn: Turn | None = None
    agent: Agent | None = None
    requests: dict[str, Request] = {}
    held: list[Held] = []
    meter: Meter = field(default_factory=Meter)
    calls: ModelCalls = field(default_factory=ModelCalls)
    rewind: Rewind | None = None
    slot: Slot = Slot.NONE
    audits: int = 0  # calls that ran unasked, and that the policy has yet to judge
    queue_held: bool = False
    agent_wanted: bool = False  # it should be started, even with no turn to run
    suspending: bool = False  # the agent is to stop once no turn runs
    unloading: bool = False  # and no further work starts on this server
    linked: bool = False  # its parent is in memory, and gets its messages
    parent_uninformed: bool = False
    background_stop: str = ""  # why the work that goes on between turns must end
    wall_ns: int = 0  # of the latest step
    monotonic: float = 0

    @property
    def turn_id(self) -> str:
        return self.turn.id if self.turn else ""

    def has_turn(self, turn_id: str) -> bool:
        return turn_id in (self.turn_id, *(turn.id for turn in self.queue))

    @property
    def awaits_checkout(self) -> bool:
        return bool(self.session.environment and not self.session.base_commit)

    @property
    def is_busy(self) -> bool:
        return bool(self.turn or self.queue)

    @property
    def is_waiting(self) -> bool:
        """For an answer."""
        return any(request.logged for request in self.requests.values())

    @property
    def is_dormant(self) -> bool:
        """Nothing will happen until a caller asks for it, or its time to wake comes."""
        turn = self.turn
        if turn and (turn.busy or turn.phase not in (Phase.PAUSED, Phase.CLOSING) or turn.has_linked_child):
            return False
        is_telling = self.parent_uninformed and not self.unloading
        return self.slot is Slot.NONE and not (self.rewind or self.audits or is_telling)
