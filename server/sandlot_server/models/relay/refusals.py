"""Says why a call got no reply, whether to try it again, and when."""

import json
import os
import random
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp

from sandlot import v1 as pb
from sandlot_server.models.endpoint import Endpoint
from sandlot_server.models.failures import provider_error
from sandlot_server.models.retry_after import retry_after

_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 15
_LONGEST_RETRY_AFTER_SECONDS = 366 * 86_400
_MAX_MESSAGE_CHARS = 4000
# Google gives the wait in the body, and so does OpenAI for a limit that strikes after the status 200.
_WAIT_IN_BODY = re.compile(r'(?:"retryDelay":\s*"|[Tt]ry again in )(\d{1,9}(?:\.\d+)?) ?s')
# An error inside a stream has no status of its own.
_STATUS_OF = {
    "authentication_error": 401,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "invalid_request_error": 400,
    "invalid_prompt": 400,
}


@dataclass(frozen=True)
class Refusal:
    """An attempt that failed before its first byte."""

    error: pb.TurnError
    transient: bool  # worth another attempt now
    status: int | None = None
    body: str = ""
    headers: list[tuple[str, str]] = field(default_factory=list)
    connected: bool = True


def of_answer(endpoint: Endpoint, status: int, headers: list[tuple[str, str]], body: str) -> Refusal:
    if status < 400:
        message = f"The endpoint {endpoint.name} redirects. Give its final base_url."
        return Refusal(pb.TurnError(kind=pb.TurnError.PROVIDER, message=message), False)
    named = {name.lower(): value for name, value in headers}
    error = _error(endpoint, status, f"answered HTTP {status}", named, body)
    return Refusal(error, error.retryable and named.get("x-should-retry") != "false", status, body, headers)


def of_exception(endpoint: Endpoint, cause: Exception) -> Refusal:
    insecure = isinstance(cause, aiohttp.ClientSSLError)
    connected = not isinstance(cause, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)
    words, transient = type(cause).__name__, not insecure
    if isinstance(cause, aiohttp.ClientHttpProxyError):
        words, transient = f"the proxy answered HTTP {cause.status}", cause.status >= 500
    elif isinstance(cause, aiohttp.ClientConnectorCertificateError):
        words = f"{cause.certificate_error}. If a private authority signed it, set network.ca_file"
    elif isinstance(cause, OSError) and cause.errno and cause.errno > 0 and not insecure:
        words = os.strerror(cause.errno)
    elif isinstance(cause, OSError) and cause.strerror:
        words = cause.strerror
    what = "hung up before its reply" if connected and transient else "could not be reached"
    message = f"The endpoint {endpoint.name} {what}: {words}."
    if not (connected or insecure):
        message += f" Check that it is running at {endpoint.base_url}."
    error = pb.TurnError(kind=pb.TurnError.PROVIDER, message=message, retryable=transient)
    return Refusal(error, transient, connected=connected)


def in_stream(endpoint: Endpoint, details: object) -> pb.TurnError:
    """`details` is the error that a reply turned into, after the status 200."""
    fields = details if isinstance(details, dict) else {}
    code = str(fields.get("code") or fields.get("type"))
    status = int(code) if re.fullmatch(r"[45]\d\d", code, re.ASCII) else _STATUS_OF.get(code)
    return _error(endpoint, status, "failed in its reply", {}, json.dumps({"error": details}))


def pause(refusal: Refusal, failures: int, seconds_left: float) -> float | None:
    """How long to wait before the next attempt; None to give up."""
    asked = refusal.error.retry_after.ToNanoseconds() / 1e9
    if not refusal.transient or seconds_left <= 0 or asked > seconds_left:
        return None
    doubled = min(_FIRST_PAUSE_SECONDS * 2.0 ** min(failures - 1, 10), _LONGEST_PAUSE_SECONDS)
    return max(asked, min(doubled * random.uniform(0.75, 1), seconds_left))


def _error(
    endpoint: Endpoint, status: int | None, what: str, headers: Mapping[str, str], body: str
) -> pb.TurnError:
    error = provider_error(status, body)
    if error.kind == pb.TurnError.AUTH:
        source = endpoint.key_source
        what = f"refused the key from {source}" if source else "wants a key, and has no api_key_env"
        what += f" (HTTP {status})" if status else ""
    elif error.kind == pb.TurnError.RATE_LIMIT and not error.retryable:
        what += ", as its quota is used up"
    elif status == 404:
        what += ", so check the model's name and the base URL"
    if (seconds := _retry_after(headers, body)) > 0 and error.retryable:
        error.retry_after.FromNanoseconds(round(min(seconds, _LONGEST_RETRY_AFTER_SECONDS) * 1e9))
        what += f", and asked for a wait of {seconds:.0f} s" if seconds >= 1 else ""
    words = _words(body)[:_MAX_MESSAGE_CHARS].encode(errors="replace").decode()
    error.message = f"The endpoint {endpoint.name} {what}{f': {words}' if words else '.'}"
    return error


def _words(body: str) -> str:
    """The provider's own message, out of the JSON around it."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        error = json.loads(body)
        error = (error[0] if isinstance(error, list) else error)["error"]
        if isinstance(words := error if isinstance(error, str) else error["message"], str):
            return words
    return body.strip()


def _retry_after(headers: Mapping[str, str], body: str) -> float:
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    if (seconds := retry_after(headers)) is not None:
        return seconds
    return float(match[1]) if (match := _WAIT_IN_BODY.search(body)) else 0
