"""The text that an item's deltas add up to.

Only its head is held in memory. The whole of a longer text is stored once, as those deltas, and its content
id says to read it from there.
"""

from sandlot import v1 as pb
from sandlot_server.sessions.log.truncation import head

DELTAS_PREFIX = "deltas-"
_HEAD_BYTES = 900_000
_FIELDS = {"agent_message": "text", "reasoning": "text", "tool_call": "output"}


def takes_deltas(item: pb.Item) -> bool:
    return item.WhichOneof("kind") in _FIELDS


class ItemText:
    def __init__(self) -> None:
        self._head = bytearray()
        self._size = 0

    def add(self, text: str) -> None:
        data = text.encode()
        self._size += len(data)
        self._head += data[: _HEAD_BYTES - len(self._head)]

    def applied_to(self, item: pb.Item) -> pb.Item:
        """A copy of the item with this text, unless it is a tool call that has its own output."""
        result = pb.Item()
        result.CopyFrom(item)
        if self._size and not item.tool_call.output:
            kind = item.WhichOneof("kind") or ""
            setattr(getattr(result, kind), _FIELDS[kind], head(self._head, _HEAD_BYTES))
            if self._size > _HEAD_BYTES:
                path = f"{kind}.{_FIELDS[kind]}"
                others = [mark for mark in item.truncated if mark.field != path]
                mark = pb.Truncation(field=path, content_id=DELTAS_PREFIX + item.id, size_bytes=self._size)
                del result.truncated[:]
                result.truncated.extend([*others, mark])
        return result
