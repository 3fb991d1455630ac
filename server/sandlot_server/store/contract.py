"""What every store gives: one append-only log for each session, and what is needed to read it."""

from collections.abc import AsyncGenerator, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, Protocol

import anyio

from sandlot import v1 as pb
from sandlot_server.errors import NotFound
from sandlot_server.scoping import bare, project_of, scoped

# A session whose id starts with this is being built or erased. It is never listed, and a restart drops it.
DRAFT_PREFIX = "~"
WAKE_NOTE = "wake"  # the one note that is indexed


class Kind(IntEnum):
    """What events add up to. The numbers are stored."""

    TURN = 1
    ITEM = 2
    PERMISSION_REQUEST = 3
    QUESTION = 4
    TOOL_REQUEST = 5


class StoredEvent(NamedTuple):
    """An event that stays serialized, so that serving it costs no decoding."""

    sequence: int
    turn_id: str
    payload: int  # the field number of its payload
    data: bytes


class Resource(NamedTuple):
    first_sequence: int
    latest: pb.Event  # the last event that carries it whole


class StoredSession(NamedTuple):
    position: int  # rises in the order of creation
    session: pb.Session  # as of its latest event


class Amounts(NamedTuple):
    input_tokens: int = 0
    cached_input_tokens: int = 0
    output_tokens: int = 0
    unpriced_tokens: int = 0
    tool_calls: int = 0
    working_ns: int = 0
    cost_usd: float = 0

    def plus(self, other: "Amounts") -> "Amounts":
        return Amounts._make(ours + theirs for ours, theirs in zip(self, other, strict=True))


class Spend(NamedTuple):
    """One entry of the ledger. An agent that corrects its own figures makes a negative one."""

    time_ns: int
    payer: str
    agent: str
    model: str
    labels: Mapping[str, str]
    amounts: Amounts


class Waiting(NamedTuple):
    """An open request."""

    place: tuple[int, int, int]  # in the inbox's order
    session: pb.Session
    event: pb.Event
    turn: pb.Turn


class FeedEntry(NamedTuple):
    """One commit."""

    position: int
    deleted_id: str  # of a session, if that is what happened
    events: list[bytes]


@dataclass
class Batch:
    """What is appended to one session, all or nothing."""

    events: list[pb.Event] = field(default_factory=list)
    contents: dict[str, bytes] = field(default_factory=dict)
    notes: dict[str, bytes] = field(default_factory=dict)  # what the core keeps beside the log, by name
    spend: list[Spend] = field(default_factory=list)  # outlives the session

    def set_wake_time(self, time_ns: int | None) -> None:
        """From that time on, and not before, the session counts as unfinished. None leaves it to the log."""
        self.notes[WAKE_NOTE] = b"" if time_ns is None else time_ns.to_bytes(8)


class Records(Protocol):
    """Small values that belong to no session's log, such as sandboxes."""

    async def put_record(self, kind: str, key: str, value: bytes) -> None: ...

    async def get_record(self, kind: str, key: str) -> bytes | None: ...

    async def list_records(
        self, kind: str, after: str = "", limit: int = 1000
    ) -> Sequence[tuple[str, bytes]]:
        """Keys and values, in the order of their keys."""

    async def delete_record(self, kind: str, key: str) -> None: ...


class Store(Records, Protocol):
    """Reads see only what is committed. A session that does not exist raises NotFound."""

    async def append(self, session_id: str, batch: Batch) -> None:
        """Returns once it is durable. Sequence 1 creates the session; a gap or a repeat is refused."""

    async def read(self, session_id: str, after: int, limit: int, max_bytes: int) -> Sequence[StoredEvent]:
        """The next events: at least one if there is any."""

    async def wait(self, session_id: str, after: int) -> None:
        """Returns once there is an event past `after`, or the session is gone."""

    async def get_session(self, session_id: str) -> pb.Session: ...

    async def list_sessions(self, project: str, before: int | None, limit: int) -> Sequence[StoredSession]:
        """Newest first."""

    async def list_waiting(self, project: str, after: Sequence[int], limit: int) -> Sequence[Waiting]:
        """Oldest first, past the place `after`."""

    async def read_feed(self, project: str, after: int, limit: int) -> Sequence[FeedEntry]:
        """No entry can appear later at a lower position. Fewer than `limit` if they are large."""

    async def feed_head(self) -> int:
        """Every entry that is yet to be read by anybody lies past it."""

    async def wait_for_feed(self, project: str, after: int) -> None:
        """Returns when there may be more."""

    async def sum_spend(
        self, project: str | None, start_ns: int, end_ns: int, by: Sequence[str]
    ) -> Sequence[tuple[tuple[str | int, ...], Amounts]]:
        """By any of project, payer, agent, model, labels (as JSON) and day (since 1970); None for all."""

    async def existing_sessions(self, session_ids: Collection[str]) -> set[str]: ...

    async def next_wake_time(self) -> int | None:
        """The earliest that is yet to come."""

    async def unfinished_sessions(self, now_ns: int) -> Sequence[str]:
        """Those that are not SUSPENDED, have an open resource or are due to wake; not another replica's."""

    async def sessions_by_age(self, limit: int) -> Sequence[pb.Session]:
        """SUSPENDED sessions with no open turn, the longest unused first."""

    async def get_resource(self, session_id: str, kind: Kind, resource_id: str) -> Resource | None: ...

    async def list_resources(
        self,
        session_id: str,
        kind: Kind,
        *,
        after: int = 0,
        limit: int,
        only_open: bool = False,
        turn_id: str = "",
        newest_first: bool = False,
    ) -> Sequence[Resource]:
        """By `first_sequence`, past `after`. Fewer than `limit` if they are large; none only at the end."""

    async def read_content(self, session_id: str, content_id: str, offset: int, size: int) -> bytes | None:
        """Part of stored content; None if there is no such content."""

    async def list_contents(self, session_id: str) -> Sequence[str]: ...

    async def get_note(self, session_id: str, name: str) -> bytes | None: ...

    async def publish(self, draft_id: str, session_id: str) -> None:
        """Gives a draft its real id, so that a session built in many batches appears at once."""

    async def delete_session(self, session_id: str) -> None: ...

    async def size(self) -> int:
        """In bytes."""

    async def size_in_use(self) -> int:
        """About how much of `size` belongs to sessions that `sessions_by_age` leaves out."""

    async def check_room(self) -> None:
        """Raises ResourceExhausted if new work should not be accepted."""


class Lease(NamedTuple):
    holder: str  # a replica's name; empty if none accepts work
    address: str  # the holder's; empty while it starts
    home: str  # the replica that last started the sandbox


class Leases(Protocol):
    """Which replica works on each sandbox, and so on its sessions. Only that one can append to their logs.

    A replica keeps its leases for as long as it keeps renewing its membership.
    """

    @property
    def name(self) -> str:
        """This replica's, which is the same after a restart on the same data folder."""

    @property
    def lapsed(self) -> anyio.Event:
        """Set once the membership has run out, from when others may take the leases."""

    async def rejoin(self) -> None:
        """Waits until this is a member again, with those of its leases that nobody took."""

    async def announce(self, address: str, *, accepting: bool) -> None:
        """Where the other replicas reach this one, and whether it takes further leases."""

    async def peer(self) -> str:
        """The address of another replica that accepts work; empty if there is none."""

    async def claim(self, sandbox_id: str) -> Lease:
        """A free lease goes to its home if that accepts work, else to this replica, else to any."""

    async def make_home(self, sandbox_id: str) -> None: ...

    async def release(self, keep: Collection[str], *, only_borrowed: bool = False) -> None:
        """Frees this replica's other leases; with `only_borrowed`, those whose home accepts work again."""

    async def forget(self, sandbox_id: str) -> None: ...

    async def agents_elsewhere(self, project: str) -> tuple[int, int]:
        """How many the other replicas have reserved, and how many more they want."""

    async def reserve_agents(self, project: str, running: int, wanted: int, limit: int) -> int:
        """Sets and returns this replica's share of a project's limit: from `running` to `wanted`."""


def no_such_session(session_id: str) -> NotFound:
    return NotFound("SESSION_NOT_FOUND", f"There is no session {session_id!r}. Check the list of sessions.")


async def records_of(
    records: Records, kind: str, project: str, after: str = ""
) -> AsyncGenerator[tuple[str, bytes], None]:
    """Those whose keys are ids of that project, past the bare id `after`."""
    prefix = scoped(project, " ")[:-1]
    after = prefix + bare(after)
    while page := await records.list_records(kind, after, 200):
        for after, value in page:
            if not after.startswith(prefix):
                return
            if project_of(after) == project:
                yield after, value
