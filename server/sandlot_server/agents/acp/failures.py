"""Turns a JSON-RPC error into a typed failure."""

import re

from sandlot import v1 as pb
from sandlot_server.agents.acp.fields import integer, table, text
from sandlot_server.agents.contract import Json
from sandlot_server.agents.mapping import provider_error

AUTH_REQUIRED = -32000

_STATUS = re.compile(r"\b(?:api error|status|http|code)\W{1,4}([45]\d\d)\b", re.I)


def describe(error: Json) -> str:
    """Agents often put "Internal error" in the message, and the cause in the data."""
    message, data = text(error.get("message")), error.get("data")
    cause = text(data, *map(table(data).get, ("details", "message", "error")))
    if cause not in message:
        message = f"{message}: {cause}" if message else cause
    return message or f"The agent answered with error {error.get('code')}."


def failure(error: Json, otherwise: pb.TurnError.Kind.ValueType) -> pb.TurnError:
    message, data = describe(error), table(error.get("data"))
    if error.get("code") == AUTH_REQUIRED:
        return pb.TurnError(kind=pb.TurnError.AUTH, message=message)
    quoted = _STATUS.search(message)
    for value in (error.get("code"), data.get("status"), data.get("statusCode"), quoted and int(quoted[1])):
        if 400 <= (status := integer(value) or 0) < 600:
            return provider_error(status, message)
    if (by_words := provider_error(None, message)).kind != pb.TurnError.PROVIDER:
        return by_words
    return pb.TurnError(kind=otherwise, message=message)
