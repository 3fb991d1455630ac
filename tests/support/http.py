"""A stand-in for the sync gRPC stubs that speaks HTTP/JSON, so that one test body runs over both.

    stub = HttpStub(server.http_url, server.token)
    stub.GetSession(pb.GetSessionRequest(session_id="a"), timeout=5)

It has the calls of every service. It is strict: a reply that departs from the wire format fails the test.
"""

import functools
import itertools
import json
import re
import socket
import threading
from contextlib import suppress
from importlib import import_module
from pkgutil import iter_modules
from urllib.parse import quote

import grpc
import httpx
from google.api import annotations_pb2, httpbody_pb2
from google.protobuf import json_format, message_factory
from google.rpc import error_details_pb2, status_pb2  # noqa: F401 (to parse an error's details)

from sandlot import v1 as pb

VARIABLE = re.compile(r"\{(\w+)(=[^}]*)?\}")
HTTP_BODY = httpbody_pb2.HttpBody.DESCRIPTOR


@functools.cache
def methods():
    """Every RPC of the API, by name."""
    names = [module.name for module in iter_modules(pb.__path__) if module.name.endswith("_service_pb2")]
    files = [import_module(f"{pb.__name__}.{name}").DESCRIPTOR for name in names]
    return {
        m.name: m for file in files for service in file.services_by_name.values() for m in service.methods
    }


def http_rule(method):
    """The verb, the path's template and the body's field; None for a call that is gRPC only."""
    rule = method.GetOptions().Extensions[annotations_pb2.http]
    verb = rule.WhichOneof("pattern")
    return (verb.upper(), getattr(rule, verb), rule.body) if verb else None


class HttpError(grpc.RpcError):
    """Has what `grpc_status.rpc_status.from_call` reads."""

    def __init__(self, status, http_status=None):
        super().__init__(f"{status.code}: {status.message}")
        self.status = status
        self.http_status = http_status

    @classmethod
    def of(cls, code, message):
        return cls(status_pb2.Status(code=code.value[0], message=message))

    def code(self):
        return next(code for code in grpc.StatusCode if code.value[0] == self.status.code)

    def details(self):
        return self.status.message

    def trailing_metadata(self):
        return (("grpc-status-details-bin", self.status.SerializeToString()),)


class HttpStub:
    def __init__(self, base_url, token=None, *, verify=False):
        """`base_url` may be `unix:PATH`; `verify` is an SSL context for https."""
        path = base_url.removeprefix("unix:") if base_url.startswith("unix:") else None
        self.client = httpx.Client(
            base_url="http://localhost" if path else base_url,
            headers={"authorization": f"Bearer {token}"} if token else {},
            transport=httpx.HTTPTransport(uds=path, verify=verify, limits=httpx.Limits(max_connections=None)),
            timeout=60,
            trust_env=False,
        )

    def close(self):
        self.client.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def __getattr__(self, name):
        if name not in methods():
            raise AttributeError(name)
        return functools.partial(self._call, methods()[name])

    def _call(self, method, request, timeout=None, metadata=None, wait_for_ready=None):
        outgoing = self._request(method, request, timeout, dict(metadata or ()))
        replies = _Replies(self.client, outgoing, method, timeout)
        if method.server_streaming:
            return replies
        [reply] = replies
        return reply

    def _request(self, method, request, timeout, headers):
        verb, template, body = http_rule(method)
        later = iter(request) if method.client_streaming else iter(())
        if method.client_streaming:
            request = next(later, _message(method.input_type))
        fields = json_format.MessageToDict(request, preserving_proto_field_name=True)
        path = VARIABLE.sub(
            lambda found: quote(str(fields.pop(found[1], "")), safe="/" if found[2] else ""), template
        )
        content = None
        if body == "*":
            content, fields = json.dumps(fields), {}
        elif body and getattr(request, body).DESCRIPTOR is HTTP_BODY:
            fields.pop(body, None)
            headers["content-type"] = getattr(request, body).content_type or "application/octet-stream"
            content = (getattr(piece, body).data for piece in itertools.chain([request], later))
        elif body:
            content = json.dumps(fields.pop(body, {}))
        return self.client.build_request(
            verb, path, params=list(_flatten(fields)), content=content, headers=headers, timeout=timeout
        )


class _Replies:
    """As with gRPC, the call starts at once, and its failure is raised by reading."""

    def __init__(self, client, request, method, timeout):
        self._method = method
        self._response = self._timer = self._failure = None
        try:
            self._response = client.send(request, stream=True)
        except httpx.TransportError as error:
            self._failure = _transport_failure(error)
        if self._response and timeout:
            self._timer = threading.Timer(timeout, self._cut, [grpc.StatusCode.DEADLINE_EXCEEDED])
            self._timer.daemon = True
            self._timer.start()
        self._messages = self._read()

    def __iter__(self):
        return self

    def __next__(self):
        return next(self._messages)

    def cancel(self):
        self._cut(grpc.StatusCode.CANCELLED)

    def _cut(self, code):
        self._failure = self._failure or HttpError.of(code, code.name)
        if self._response and not self._response.is_closed:
            # Unlike closing, this wakes a thread that is reading.
            with suppress(OSError):
                stream = self._response.extensions["network_stream"]
                stream.get_extra_info("socket").shutdown(socket.SHUT_RDWR)

    def _read(self):
        try:
            for message in () if self._failure else self._parse(self._response):
                if self._failure:
                    break
                yield message
        except httpx.TransportError as error:
            self._failure = self._failure or _transport_failure(error)
        finally:
            if self._timer:
                self._timer.cancel()
            if self._response:
                self._response.close()
        if self._failure:
            raise self._failure

    def _parse(self, response):
        output = self._method.output_type
        if response.status_code != 200:
            raise HttpError(_status(json.loads(response.read())), response.status_code)
        if output is HTTP_BODY:
            media_type = response.headers.get("content-type", "")
            chunks = response.iter_bytes() if self._method.server_streaming else iter([response.read()])
            yield httpbody_pb2.HttpBody(content_type=media_type, data=next(chunks, b""))
            yield from (httpbody_pb2.HttpBody(data=chunk) for chunk in chunks)
        elif not self._method.server_streaming:
            yield json_format.Parse(response.read(), _message(output))
        else:
            for line in lines(response):
                [(key, value)] = json.loads(line).items()
                if key == "error":
                    raise HttpError(_status(value), 200)
                assert key == "result", line[:200]
                yield json_format.ParseDict(value, _message(output))


def lines(response):
    """Unlike `iter_lines`, splits at line feeds alone."""
    pieces = []
    for chunk in response.iter_bytes():
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield b"".join([*pieces, end]).decode()
            pieces = []
        pieces.append(rest)
    assert not any(pieces), "The stream ended in the middle of a line."


def _message(descriptor):
    return message_factory.GetMessageClass(descriptor)()


def _status(value):
    return json_format.ParseDict(value, status_pb2.Status())


def _transport_failure(error):
    late = isinstance(error, httpx.TimeoutException)
    return HttpError.of(
        grpc.StatusCode.DEADLINE_EXCEEDED if late else grpc.StatusCode.UNAVAILABLE, str(error)
    )


def _flatten(fields, prefix=""):
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield from ((prefix + name, item) for item in (value if isinstance(value, list) else [value]))
