"""What a step asks of the driver: writes, signals and jobs, each kind in its order."""

from collections.abc import Collection, Sequence
from typing import Any

from msgspec import Struct

from sandlot import v1 as pb
from sandlot_server.sessions.machine.inputs import Input
from sandlot_server.sessions.machine.notes import RewindNote
from sandlot_server.sessions.machine.state import Task


class Write(Struct):
    """Goes into the log's next transaction, with the state."""


class Emit(Write):
    event: pb.Event


class EmitSession(Write):
    only_state: bool  # no setting has changed


class EmitRewind(Write):
    event: pb.Rewind
    note: RewindNote  # gets the event's sequence


class Note(Write):
    name: str
    value: bytes


class Spend(Write):
    """What this session itself has used: not a child's usage, nor that of a log that it copied."""

    used: pb.Usage
    model: str
    unpriced_tokens: int = 0


class CloseItems(Write):
    """Completes the turn's open items, or marks them as going on without it."""

    turn_id: str
    stop_reason: pb.Turn.StopReason.ValueType
    going_on: Collection[str] = ()


class CloseAllItems(Write):
    """The agent's process is gone, and with it all its work."""

    stop_reason: pb.Turn.StopReason.ValueType
    keep: Collection[str] = ()
    unknown: Collection[str] = ()
    denied: Collection[str] = ()


class Signal(Struct):
    """Takes no time, and stays in the server. What it makes an agent hear waits for the commit."""


class TakeSlot(Signal): ...


class StopAgent(Signal): ...


class SendPrompt(Signal):
    text: str
    images: Sequence[Any]


class SendSteering(Signal):
    text: str


class Interrupt(Signal): ...


class Reply(Signal):
    """To whoever waits for a request, a call of the delegate tool or a rewind."""

    id: str
    value: Any  # None if the agent is not to be told


class Judge(Signal):
    request_id: str


class Audit(Signal):
    call: pb.ToolCall


class Vet(Signal):
    """Asks whether that agent and model can take the turn."""

    choice: pb.AgentChoice


class AbortCheck(Signal): ...


class ToParent(Signal):
    message: Input


class ToChild(Signal):
    child_id: str
    message: Input


class Job(Struct):
    """Begins once the step's writes are stored. Its result comes back as an input.

    All but RunCheck are safe to run again.
    """


class RunAgent(Job): ...


class FirstCheckpoint(Job):
    """It copies every file, so it is taken while a new session's agent starts."""


class ReleaseSlot(Job): ...


class RunTask(Job):
    task: Task


class WakeParent(Job): ...


class RestoreFiles(Job): ...


class TurnJob(Job):
    """A turn has one at a time, and stays in its phase until the result is in."""


class Prepare(TurnJob): ...


class Repair(TurnJob): ...


class Checkpoint(TurnJob): ...


class Gather(TurnJob): ...


class ReadAnswer(TurnJob):
    schema_json: str


class RunCheck(TurnJob): ...


class ReadItems(TurnJob): ...


class SaveMemory(TurnJob): ...


class Save(TurnJob): ...
