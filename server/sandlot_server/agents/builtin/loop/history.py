"""The conversation as the model sees it: kept in the session's HOME, and kept in bounds."""

import warnings
from collections.abc import Awaitable, Callable, Iterator, Sequence

from pydantic_ai import messages as m

from sandlot import v1 as pb
from sandlot_server.agents.builtin.loop.link import Link, Refused
from sandlot_server.agents.json_lines import mended

_MAX_BYTES = 40 << 20  # as base64, it must fit a line
_CHARS_PER_TOKEN = 4
_IMAGE_TOKENS = 1500
_FRAME_TOKENS = 10  # a role, an id and such, around each piece
_DROPPED = "The conversation before this point was dropped, to fit the model's context."

Summarise = Callable[[str], Awaitable[str]]  # gives nothing if it fails


async def load(link: Link, path: str) -> list[m.ModelMessage]:
    """Raises ValueError or Refused if there is none that can be used."""
    if (data := await link.read(path, _MAX_BYTES)) is None:
        raise ValueError("its history is gone")
    messages = m.ModelMessagesTypeAdapter.validate_json(b"[" + b",".join(data.splitlines()) + b"]")
    # Commands can write this file, and must not get this process to fetch an address for them.
    with warnings.catch_warnings(action="ignore"):
        return m.sanitize_messages(m.repair_messages(messages), allowed_file_url_schemes=())


async def save(link: Link, path: str, messages: Sequence[m.ModelMessage]) -> None:
    """A message a line, so that the file only grows at its end, and its snapshots share the rest."""
    data = b"".join(m.ModelMessagesTypeAdapter.dump_json([each])[1:-1] + b"\n" for each in messages)
    try:
        if len(data) > _MAX_BYTES:
            raise Refused(f"It is over {_MAX_BYTES >> 20} MiB.")
        await link.sandbox("write", path=path, data=data)
    except Refused as error:
        link.notice(pb.Notice.WARNING, f"The agent's history could not be saved. {error}")


def mend(messages: Sequence[m.ModelMessage]) -> None:
    """Makes what the model said fit to be saved and sent again."""
    for part in (part for message in messages for part in message.parts):
        match part:
            case m.TextPart() | m.ThinkingPart():
                part.content = mended(part.content)
            case m.ToolCallPart(args=str(arguments)):
                part.args = mended(arguments)


def tokens(messages: Sequence[m.ModelMessage]) -> int:
    """An estimate, which is the same for every provider."""
    pieces = (piece for message in messages for _, piece in _pieces(message))
    return sum(
        _IMAGE_TOKENS if each is None else len(each.encode()) // _CHARS_PER_TOKEN + _FRAME_TOKENS
        for each in pieces
    )


async def compact(
    link: Link, messages: list[m.ModelMessage], max_tokens: int, summarise: Summarise | None
) -> list[m.ModelMessage]:
    """Past the limit, keeps the newest messages that fit half of it, and the prompt that they work on."""
    if (before := tokens(messages)) <= max_tokens:
        return messages
    cut = _cut(messages, max_tokens // 2)
    dropped, kept = messages[:cut], messages[cut:]
    prompts = [] if any(map(_prompts, kept)) else next(filter(None, map(_prompts, reversed(dropped))), [])
    if tokens(dropped) - tokens([m.ModelRequest(prompts[-1:])]) < max_tokens // 4:
        return messages  # what is too long is the part that must stay
    key = link.new_key()
    link.item(key, pb.Item(compaction=pb.Compaction(tokens_before=before)))
    summary = _DROPPED
    if summarise and not (summary := await summarise(_as_text(dropped)[-max_tokens * _CHARS_PER_TOKEN :])):
        link.item(
            key, pb.Item(compaction=pb.Compaction(tokens_before=before), status=pb.Item.FAILED), done=True
        )
        return messages
    note = m.UserPromptPart(f"<sandlot-earlier>\n{summary}\n</sandlot-earlier>")
    messages = [m.ModelRequest([note, *prompts[-1:]]), *kept]
    compaction = pb.Compaction(tokens_before=before, tokens_after=tokens(messages))
    link.item(key, pb.Item(compaction=compaction), done=True)
    return messages


def _cut(messages: Sequence[m.ModelMessage], room: int) -> int:
    """Never between a tool call and its result."""
    cut = 0
    for at in reversed(range(len(messages))):
        room -= tokens(messages[at : at + 1])
        if room < 0 and cut:
            break
        if isinstance(message := messages[at], m.ModelResponse) or _prompts(message) == list(message.parts):
            cut = at
    return cut


def _prompts(message: m.ModelMessage) -> list[m.UserPromptPart]:
    return [part for part in message.parts if isinstance(part, m.UserPromptPart)]


def _as_text(messages: Sequence[m.ModelMessage]) -> str:
    return "\n\n".join(f"{who}: {text or '[image]'}" for each in messages for who, text in _pieces(each))


def _pieces(message: m.ModelMessage) -> Iterator[tuple[str, str | None]]:
    """Who says what. None is an image."""
    for part in message.parts:
        match part:
            case m.UserPromptPart(content=content):
                for each in [content] if isinstance(content, str) else content:
                    yield "User", each if isinstance(each, str) else None
            case m.ToolCallPart():
                yield f"Call of {part.tool_name}", part.args_as_json_str()
            case m.ToolReturnPart():
                yield "Result", part.model_response_str()
            case m.TextPart(content=text) | m.ThinkingPart(content=text) if text:
                yield "Agent", text
