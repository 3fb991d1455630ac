"""Images and files that go with a prompt: stored as content, and handed to the agent when the turn runs."""

import mimetypes

import anyio

from sandlot import v1 as pb
from sandlot_server.agents.contract import ATTACHMENTS, Adapter, Feature, Image
from sandlot_server.agents.features import require
from sandlot_server.errors import InvalidArgument, ResourceExhausted
from sandlot_server.sandboxes.contract import Home
from sandlot_server.sessions.driver.live_session import LiveSession
from sandlot_server.sessions.log.truncation import content_id
from sandlot_server.sessions.reading.content import read_content, read_whole

MAX_ATTACHMENTS = 100
_IMAGE_SIGNATURES = {
    "image/png": (0, b"\x89PNG"),
    "image/jpeg": (0, b"\xff\xd8\xff"),
    "image/gif": (0, b"GIF8"),
    "image/webp": (8, b"WEBP"),
}


async def check(live: LiveSession, turn: pb.Turn) -> dict[str, bytes]:
    """Fills in a new turn's attachments' media types, and takes out their bytes, which it returns by id."""
    contents, room = {}, live.services.limits.max_request_bytes
    if len(turn.attachments) > MAX_ATTACHMENTS:
        raise InvalidArgument("BAD_ATTACHMENT", f"A turn takes at most {MAX_ATTACHMENTS} attachments.")
    for number, attachment in enumerate(turn.attachments):
        where, name = f"attachments[{number}]", attachment.name
        if name in (".", "..") or len(name.encode()) > 255 or "/" in name or not name.isprintable():
            raise InvalidArgument(
                "BAD_ATTACHMENT", f"{where}.name must be a plain file name, with no folder."
            )
        if len(attachment.media_type) > 255:
            raise InvalidArgument("BAD_ATTACHMENT", f"{where}.media_type is too long for a media type.")
        data, claimed = attachment.data, attachment.media_type.lower()
        if attachment.content_id and not data:
            data = await read_whole(live.services.store, live.id, attachment.content_id, room + 1)
        if (room := room - len(data)) < 0:
            raise ResourceExhausted(
                "REQUEST_TOO_LARGE",
                f"A turn's attachments may take {live.services.limits.max_request_bytes} bytes in all "
                "(limits.max_request_bytes). Upload the rest to the workspace.",
            )
        attachment.ClearField("data")
        attachment.content_id = await anyio.to_thread.run_sync(content_id, data)
        attachment.size_bytes, contents[attachment.content_id] = len(data), data
        image = next(
            (kind for kind, (at, mark) in _IMAGE_SIGNATURES.items() if data.startswith(mark, at)), ""
        )
        if claimed in _IMAGE_SIGNATURES and not image:
            raise InvalidArgument("BAD_ATTACHMENT", f"{where} is not the {claimed} that its media_type says.")
        guessed = mimetypes.guess_type(name)[0]
        if image and (not claimed or claimed.startswith("image/")):
            require(live.adapter, Feature.IMAGES, where)
            claimed = image
        attachment.media_type = (
            claimed or (guessed not in _IMAGE_SIGNATURES and guessed) or "application/octet-stream"
        )
    return contents


def check_fit(adapter: Adapter, turn: pb.Turn) -> None:
    """For an agent that takes a turn over."""
    if any(attachment.media_type in _IMAGE_SIGNATURES for attachment in turn.attachments):
        require(adapter, Feature.IMAGES, "an image")


async def deliver(live: LiveSession, turn: pb.Turn, home: Home) -> tuple[list[Image], list[str]]:
    """The images, and the paths at which the other files now are."""
    check_fit(live.adapter, turn)
    images, paths = [], []
    for attachment in turn.attachments:
        source = live.services.store, live.id, attachment.content_id
        if attachment.media_type in _IMAGE_SIGNATURES:
            images.append(Image(attachment.media_type, await read_whole(*source)))
        else:
            path = f"{ATTACHMENTS}/{attachment.content_id[:12]}/{attachment.name or 'file'}"
            await home.files.write(path, read_content(*source))
            paths.append(f"{home.path}/{path}")
    return images, paths
