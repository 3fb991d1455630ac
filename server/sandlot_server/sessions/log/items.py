"""The items that are open. Each starts, gets its deltas and completes once, whatever the agent does."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TypeAlias

from sandlot import v1 as pb
from sandlot_server.masking.masker import map_texts
from sandlot_server.sessions.log.ids import new_id
from sandlot_server.sessions.log.item_text import ItemText, takes_deltas
from sandlot_server.sessions.log.writer import Log

Status: TypeAlias = pb.Item.Status.ValueType

_REMEMBERED_KEYS = 1000
_FINAL = (pb.Item.COMPLETED, pb.Item.FAILED, pb.Item.DENIED, pb.Item.CANCELLED)


class SpentKey(Exception):
    """Output for an item that is not open."""


@dataclass(eq=False)
class OpenItem:
    item: pb.Item
    turn_id: str  # of its events: empty once it is detached
    parent: "OpenItem | None"
    takes_deltas: bool
    text: ItemText = field(default_factory=ItemText)
    chars: int = 0  # appended so far, before masking
    held: str = ""  # waits for more, because a secret may begin with it
    asked: bool = False  # for permission
    denied: bool = False
    approved: pb.ToolCall | None = None  # a call of one of the session's own tools, which has yet to arrive
    correction: tuple[list[pb.FileChange], list[pb.FileChange]] | None = None  # as stated, and as shown
    origin: str = ""  # the turn that set its work going, which may have ended
    awaits_reply: bool = False  # the agent has completed it, but the model's reply may still break off
    cut: Status | None = None  # how it must end, as its reply did not finish

    @property
    def is_prose(self) -> bool:
        return self.item.WhichOneof("kind") in ("agent_message", "reasoning")


class Items:
    def __init__(self, log: Log, on_tool_call: Callable[[OpenItem], object]) -> None:
        self.turn_id = ""  # that new items belong to
        self.last_message: pb.Item | None = None  # the turn's latest from the agent itself
        self._log = log
        self._on_tool_call = on_tool_call
        self._open: dict[str, OpenItem] = {}
        self._spent: dict[str, tuple[str, bool]] = {}  # by key: its id, and whether the core closed it
        # Appends are gathered and handled together, which is what makes a burst cheap.
        self._gathering: OpenItem | None = None
        self._gathered: list[str] = []
        self._latest_turn = ""
        self._replies = 0  # of the model, that the relay is passing on
        self._cut: Status | None = None  # from the end of an unfinished reply until the next begins
        self._overlapped = False  # another went on beside that one, so it is not sure whose an item is
        log.before_emit = self.flush

    def reply_begins(self) -> None:
        self._replies, self._cut = self._replies + 1, None

    def reply_ends(self, status: Status) -> None:
        """The relay tells of it before the agent does, so some of the reply's items may be yet to come."""
        self._replies -= 1
        if status != pb.Item.COMPLETED:
            self._overlapped = self._replies > 0
            self._cut = None if self._overlapped else status
            for entry in self._open.values():
                entry.cut = status if entry.is_prose else None
        self._close_prose(lambda entry: entry.awaits_reply)

    def origins(self) -> set[str]:
        return {entry.origin for entry in self._open.values()}

    def get(self, key: str) -> OpenItem | None:
        return self._open.get(key)

    def is_spent(self, key: str) -> bool:
        return key in self._spent

    def find(self, item_id: str) -> OpenItem | None:
        return next((entry for entry in self._open.values() if entry.item.id == item_id), None)

    def approved(self) -> list[OpenItem]:
        return [entry for entry in self._open.values() if entry.approved]

    def adopt(self, item: pb.Item) -> None:
        """One that an earlier server left open."""
        self._open[item.id] = OpenItem(
            item, "" if item.status == item.DETACHED else item.turn_id, None, False
        )

    def put(self, key: str, given: pb.Item, parent_key: str = "") -> OpenItem | None:
        """None if the core has closed the item, so that the agent's word on it comes too late."""
        if entry := self._open.get(key):
            if self._absorb(entry, given):
                self._log.emit(entry.turn_id, item_updated=entry.text.applied_to(entry.item))
            return entry
        return None if self._is_late(key) else self._start(key, given, parent_key)

    def append(self, key: str, text: str) -> None:
        entry = self._open.get(key)
        if entry is None or not entry.takes_deltas or type(text) is not str:
            if self._is_late(key):
                return
            raise SpentKey("text for an item that cannot take it")
        if entry.cut and not self._cut:
            entry = self._carry_on(key, entry)
        if entry is not self._gathering:
            self.flush()
            self._gathering = entry
        self._gathered.append(text)

    def flush(self) -> None:
        """Turns the gathered appends into deltas."""
        if (entry := self._gathering) is None:
            return
        text = "".join(self._gathered)
        self._gathering = None
        self._gathered.clear()
        entry.chars += len(text)
        shown, entry.held = self._log.masker.stream(entry.held + text)
        if self._log.raw is not None and shown != text:
            self._log.raw = map_texts(self._log.raw, lambda each: shown if each == text else each)
        self._show(entry, shown)

    def complete(self, key: str, given: pb.Item | None, parent_key: str = "") -> pb.Item | None:
        """Returns the item, if it is a tool call."""
        if (entry := self._open.get(key)) is None:
            if self._is_late(key):
                return None
            if given is None:
                raise SpentKey("the end of an item that never started")
            entry = self._start(key, given, parent_key)
        elif given is not None:
            self._absorb(entry, given)
        status = given.status if given and given.status in _FINAL else pb.Item.COMPLETED
        if status == pb.Item.COMPLETED and entry.is_prose and self._replies and not entry.cut:
            entry.awaits_reply = True
        else:
            self._close(key, status, False)
        return entry.item if entry.item.HasField("tool_call") else None

    def with_descendants(self, keys: Collection[str]) -> set[str]:
        """Their ids."""
        found: set[str] = set()
        for key, entry in self._open.items():  # parents come first
            if key in keys or (entry.parent and entry.parent.item.id in found):
                found.add(entry.item.id)
        return found

    def close_turn(
        self, turn_id: str, stop_reason: pb.Turn.StopReason.ValueType, going_on: Collection[str]
    ) -> None:
        """Completes the turn's open items, or marks them as going on without it."""
        self.turn_id, self._latest_turn = "", turn_id
        for key, entry in reversed(list(self._open.items())):
            if entry.turn_id == turn_id and entry.item.id in going_on:
                self.flush()
                entry.item.status = pb.Item.DETACHED
                self._log.emit(turn_id, item_updated=entry.text.applied_to(entry.item))
                entry.turn_id = ""
            elif entry.turn_id == turn_id:
                self._close(key, _status_when_cut(entry.item, stop_reason), True)

    def close_all(
        self,
        stop_reason: pb.Turn.StopReason.ValueType,
        keep: Collection[str],
        unknown: Collection[str],
        denied: Collection[str],
    ) -> None:
        """The agent's process is gone, and with it all its work and the meaning of its keys."""
        for key, entry in reversed(list(self._open.items())):
            item = entry.item
            entry.denied, item.outcome_unknown = entry.denied or item.id in denied, item.id in unknown
            if item.id not in keep:
                self._close(
                    key, item.FAILED if item.outcome_unknown else _status_when_cut(item, stop_reason), True
                )
        self._spent.clear()
        self._replies, self._cut = 0, None

    def current_step(self) -> str:
        calls = [entry.item.tool_call for entry in self._open.values() if entry.item.HasField("tool_call")]
        return f"running {(calls[-1].title or calls[-1].name)[:200]!r}" if calls else "waiting for the model"

    def _is_late(self, key: str) -> bool:
        if key in self._spent and not self._spent[key][1]:
            raise SpentKey("output for an item that is complete")
        return key in self._spent

    def _start(self, key: str, given: pb.Item, parent_key: str) -> OpenItem:
        if given.WhichOneof("kind") is None:
            raise SpentKey("an item of no kind")
        parent = self._open.get(parent_key)
        self._close_prose(
            lambda entry: entry.parent is parent and (entry.awaits_reply or bool(entry.cut and not self._cut))
        )
        turn_id = parent.turn_id if parent else self.turn_id
        item = _content_of(given)
        item.id, item.turn_id, item.status = new_id("item"), turn_id, pb.Item.IN_PROGRESS
        item.parent_item_id = parent.item.id if parent else self._spent.get(parent_key, ("",))[0]
        self._log.emit(turn_id, item_started=item)
        entry = self._open[key] = OpenItem(item, turn_id, parent, takes_deltas(item))
        entry.origin = parent.origin if parent else self.turn_id or self._latest_turn
        entry.cut = self._cut if entry.is_prose else None
        if text := given.agent_message.text or given.reasoning.text:
            self.append(key, text)
        if item.HasField("tool_call"):
            self._on_tool_call(entry)
        return entry

    def _carry_on(self, key: str, entry: OpenItem) -> OpenItem:
        """Text for an item whose reply was cut. Some agents add a retry's text to the same item."""
        if self._overlapped:  # then it was another's reply
            entry.cut = None
            return entry
        self._close(key, pb.Item.COMPLETED, True)
        del self._spent[key]
        parent_key = next((name for name, each in self._open.items() if each is entry.parent), "")
        fresh = self._start(key, _content_of(entry.item), parent_key)
        fresh.chars = entry.chars
        return fresh

    def _close_prose(self, which: Callable[[OpenItem], bool]) -> None:
        for key in [key for key, entry in self._open.items() if which(entry)]:
            self._close(key, pb.Item.COMPLETED, True)

    def _absorb(self, entry: OpenItem, given: pb.Item) -> bool:
        """Takes in a newer version of the item. False if deltas say all that is new."""
        self.flush()
        kind = given.WhichOneof("kind")
        if kind is None:
            return False
        if kind != entry.item.WhichOneof("kind"):
            raise SpentKey("an item that changed its kind")
        if kind in ("agent_message", "reasoning"):
            self._gathering, self._gathered = entry, [getattr(given, kind).text[entry.chars :]]
            self.flush()
            return False
        changed: bool = getattr(entry.item, kind) != getattr(given, kind)
        getattr(entry.item, kind).CopyFrom(getattr(given, kind))
        return changed

    def _show(self, entry: OpenItem, text: str) -> None:
        if text:
            entry.text.add(text)
            self._log.delta(entry.turn_id, entry.item.id, text)

    def _close(self, key: str, status: Status, by_core: bool) -> None:
        self.flush()
        entry = self._open.pop(key)
        self._show(entry, self._log.masker.text(entry.held))
        if entry.cut and status == pb.Item.COMPLETED:
            status = entry.cut
        entry.item.status = pb.Item.DENIED if entry.denied else status
        item = self._log.emit(entry.turn_id, item_completed=entry.text.applied_to(entry.item)).item_completed
        if entry.turn_id and item.agent_message.text and not item.parent_item_id:
            self.last_message = item
        self._spent[key] = item.id, by_core
        if len(self._spent) > _REMEMBERED_KEYS:
            del self._spent[next(iter(self._spent))]


def _status_when_cut(item: pb.Item, stop_reason: pb.Turn.StopReason.ValueType) -> Status:
    """For an item that the agent left open when its turn ended."""
    if stop_reason == pb.Turn.FAILED:
        return pb.Item.FAILED
    finished = stop_reason == pb.Turn.COMPLETED and not item.HasField("tool_call")
    return pb.Item.COMPLETED if finished else pb.Item.CANCELLED


def _content_of(given: pb.Item) -> pb.Item:
    """A copy, without the text that only deltas may bring."""
    item = pb.Item()
    item.CopyFrom(given)
    for kind in ("agent_message", "reasoning"):
        if given.WhichOneof("kind") == kind:
            getattr(item, kind).text = ""
    return item
