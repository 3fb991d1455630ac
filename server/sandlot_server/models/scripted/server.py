"""Serves every wire format from one port on loopback. It takes any key."""

import json
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio
import anyio.lowlevel
from aiohttp import web

from sandlot_server.models.scripted import INPUT_TOKENS
from sandlot_server.models.scripted.arrivals import Arrivals
from sandlot_server.models.scripted.conversation import Conversation, Failure, Interruption, Json, Refusal
from sandlot_server.models.scripted.directives import Script
from sandlot_server.models.scripted.engine import reply_to
from sandlot_server.models.scripted.formats import (
    Format,
    anthropic_messages,
    gemini,
    openai_chat,
    openai_responses,
)

MAX_BODY_BYTES = 64 << 20
_WRITE_BYTES = 32 << 10
_STREAM_ERROR = "Scripted error in mid-stream"

_ROUTES: dict[str, Format] = {
    "/v1/messages": anthropic_messages,
    "/v1/responses": openai_responses,
    "/v1/chat/completions": openai_chat,
    "/{version}/models/{model:.+}:{method:generateContent|streamGenerateContent}": gemini,
}


@asynccontextmanager
async def serve(script: Script, port: int = 0) -> AsyncIterator[str]:
    """Gives the server's URL, with no path."""
    app = web.Application(client_max_size=MAX_BODY_BYTES)
    arrivals = Arrivals()
    for path, wire in _ROUTES.items():
        app.router.add_post(path, partial(_answer, wire, script, arrivals))
    app.router.add_post("/v1/messages/count_tokens", partial(_count_tokens, "input_tokens"))
    app.router.add_post("/{version}/models/{model:.+}:countTokens", partial(_count_tokens, "totalTokens"))
    app.router.add_get("/v1/responses", _refuse_websocket)
    # A hanging reply ends only by cancellation: when its caller leaves, or the server stops.
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.01)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", port).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        with anyio.CancelScope(shield=True):
            await runner.cleanup()


async def _answer(
    wire: Format, script: Script, arrivals: Arrivals, request: web.Request
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    try:
        body, conversation = await _read(wire, request)
        reply = reply_to(conversation, script, arrivals)
        await anyio.sleep(reply.delay)
        if body.get("stream") or body.get("method") == "streamGenerateContent":
            with suppress(ConnectionError):
                await response.prepare(request)
                await _send(response, wire.stream(reply, conversation.model))
        else:
            response = web.json_response(wire.whole(reply, conversation.model))
        arrivals.forget(reply.call)
    except Refusal as refusal:
        return _error(wire, wire.refuse(refusal))
    except Failure as failure:
        return _error(wire, failure)
    except Interruption as interruption:
        if interruption.verb == "HANG":
            await anyio.sleep_forever()
        if interruption.verb == "ERROR" and not response.prepared:
            return _error(wire, Failure(500, _STREAM_ERROR))
        if interruption.verb == "ERROR":
            await response.write(wire.stream_error(_STREAM_ERROR))
        elif (interruption.verb == "BREAK" or not response.prepared) and request.transport:
            request.transport.close()
    return response


async def _read(wire: Format, request: web.Request) -> tuple[Json, Conversation]:
    try:
        body = json.loads(await request.read()) | request.match_info  # Gemini names the model in the path
        return body, wire.read(body)
    except web.HTTPRequestEntityTooLarge:
        raise Failure(413, f"The scripted model takes at most {MAX_BODY_BYTES >> 20} MiB.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise Failure(400, f"The scripted model cannot read this request: {error!r:.200}") from None


def _error(wire: Format, failure: Failure) -> web.Response:
    headers = {}
    if failure.retry_after == 0:
        # It will not pass. A caller that tries again anyway need not wait.
        headers = {"x-should-retry": "false", "retry-after": "0", "retry-after-ms": "1"}
    elif failure.retry_after and wire is not gemini:  # Google says it in the body only
        headers = {"retry-after": str(failure.retry_after)}
    return web.json_response(wire.error(failure), status=failure.status, headers=headers)


async def _send(response: web.StreamResponse, events: Iterator[bytes]) -> None:
    pending = bytearray()
    try:
        for event in events:
            pending += event
            if len(pending) >= _WRITE_BYTES:
                await response.write(bytes(pending))
                pending.clear()
                await anyio.lowlevel.checkpoint()  # a flood must not hold up the rest of the process
    except Interruption:
        await response.write(bytes(pending))
        raise
    await response.write_eof(bytes(pending))


async def _count_tokens(field: str, _: web.Request) -> web.Response:
    return web.json_response({field: INPUT_TOKENS})


async def _refuse_websocket(_: web.Request) -> web.Response:
    """This status makes Codex fall back to plain HTTP at once."""
    return web.Response(status=426)
