"""What the core stores beside a session's log. These are part of the stored format: only add fields."""

import msgspec
from msgspec import Struct, field

SESSION_NOTE = "session"
STATE_NOTE = "state"
CHECKOUT_NOTE = "checkout"  # set once anything may have been put into the workspace from its environment
PUSHES_NOTE = "pushes"
MID_TURN_SNAPSHOT = "mid-turn snapshot"
AGENT_SETTINGS = ("agent", "model", "endpoint", "effort")


class Conversation(Struct):
    """How the agent's conversation is continued."""

    resume_token: str = ""
    begun: bool = False  # the agent has had a prompt, so there is something to resume
    needs_handover: bool = False
    forgotten_turns: tuple[str, ...] = ()  # by rewinds; they are left out of a hand-over too
    instructions_digest: str = ""  # of the repository's, if the agent was given them in a prompt
    summary_item: str = ""  # of the latest compaction: in a hand-over, it stands for all that came before
    left_out: tuple[str, ...] = ()  # the items and turns that a model may have refused
    untold_turns: tuple[str, ...] = ()  # were taken out of the agent's memory; it gets a record of them

    def anew(self, *, needs_handover: bool) -> "Conversation":
        return Conversation(
            needs_handover=needs_handover,
            forgotten_turns=self.forgotten_turns,
            summary_item=self.summary_item,
            left_out=self.left_out,
        )


class SessionNote(Struct):
    fingerprint: bytes = b""  # of the request that created it
    sealed_secrets: bytes = b""
    sealed_masked: bytes = b""  # values that are no longer, or never were, among its secrets
    grants: set[str] = field(default_factory=set)  # digests, since a command line can hold a secret
    conversation: Conversation = field(default_factory=Conversation)
    latest_snapshot: str = ""  # a turn's id
    ahead_of_snapshot: bool = False  # the agent has had a prompt since, as after a crash
    has_mid_turn_snapshot: bool = False  # from a pause; it is newer than that one
    stale_home: bool = False  # the agent's state in HOME must give way to that snapshot
    children: list[str] = field(default_factory=list)  # the sessions that it has delegated to
    replica: str = ""  # where its latest turn ran, if there are several
    workspace_remade_ns: int = 0  # the latest loss of its workspace that it knows of


class TurnNote(Struct):
    fingerprint: bytes
    sealed_prompt: bytes = b""  # what the agent gets, if the log has it masked or without its template


class Snapshot(Struct):
    """The agent's memory at the end of a turn."""

    agent: str
    conversation: Conversation
    files: dict[str, list[str]]  # by path under HOME: the ids of its compressed chunks


class RestorePoint(Struct):
    """What a rewind goes back to."""

    checkpoint: str  # of the workspace; empty if there is none
    settings: dict[str, str]  # AGENT_SETTINGS
    conversation: Conversation
    latest_snapshot: str  # empty if none has all of the agent's memory
    own_settings: dict[str, str]  # the same, without any route or fallback


class RewindNote(Struct):
    fingerprint: bytes
    replaced: RestorePoint
    sequence: int  # of its event; until it is done, of the one before
    done: bool = False
    # What the files in `replaced.checkpoint` became. Empty in Sandlot 0.1, which put a whole checkpoint back.
    restored: str = ""
    conflicts: list[str] = field(default_factory=list)


def before_note(turn_id: str) -> str:
    return f"before/{turn_id}"


def after_note(turn_id: str) -> str:
    """Holds the id of the checkpoint at the turn's end."""
    return f"after/{turn_id}"


def rewind_note(rewind_id: str) -> str:
    return f"rewind/{rewind_id}"


def turn_note(turn_id: str) -> str:
    return f"turn/{turn_id}"


def snapshot_note(turn_id: str) -> str:
    return f"snapshot/{turn_id}"


def encode(note: Struct) -> bytes:
    return msgspec.json.encode(note)
