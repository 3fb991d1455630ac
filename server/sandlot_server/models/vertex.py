"""Vertex AI serves Claude and Gemini in their own formats, but addresses a model in another way."""

import re
from collections.abc import MutableMapping

import msgspec

_PUBLISHER = re.compile(r"/publishers/(anthropic|google)$")
_FIRST_VERSION, _ITS_NAME_ON_VERTEX = "2023-06-01", "vertex-2023-10-16"


def is_vertex(base_url: str) -> bool:
    return bool(_PUBLISHER.search(base_url))


def adapt(path: str, headers: MutableMapping[str, str], body: bytearray) -> tuple[str, bytearray]:
    """A call's path below the publisher's URL, and its body. The API's version moves out of `headers`."""
    if not path.startswith("/v1/messages"):
        return re.sub(r"^/v1(alpha|beta)?", "", path), body  # the base URL names the version
    try:
        fields = msgspec.json.decode(body, type=dict[str, msgspec.Raw])  # the values stay as they are
        model = msgspec.json.decode(fields.get("model", msgspec.Raw(b"")), type=str)
    except msgspec.DecodeError:
        return "/models/unnamed:rawPredict", body  # for Vertex AI to refuse
    version = headers.pop("anthropic-version", _FIRST_VERSION)
    version = _ITS_NAME_ON_VERTEX if version == _FIRST_VERSION else version
    fields["anthropic_version"] = msgspec.Raw(msgspec.json.encode(version))
    if path.endswith("/count_tokens"):
        return "/models/count-tokens:rawPredict", bytearray(msgspec.json.encode(fields))
    del fields["model"]
    verb = "streamRawPredict" if bytes(fields.get("stream", b"")) == b"true" else "rawPredict"
    return f"/models/{model.replace('/', '-')}:{verb}", bytearray(msgspec.json.encode(fields))
