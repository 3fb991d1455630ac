import json

import pytest

from sandlot_server.models.relay.calls import Ending, Tokens
from sandlot_server.models.relay.replies import ReplyReader

# An answer that quotes the fields of a reply, and is long enough to be shortened on its way.
TEXT = 'é\\"usage": {"input_tokens": 9}, "finish_reason": "length"\n\ndata: [DONE]\n' * 4000


def messages(reason):
    counts = {"input_tokens": 10, "cache_read_input_tokens": 40, "cache_creation_input_tokens": 50}
    return [
        {"type": "message_start", "message": {"model": "m", "usage": counts | {"output_tokens": 1}}},
        {"type": "content_block_delta", "delta": {"text": TEXT}},
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": 20}},
    ]


def responses(reason):
    usage = {"input_tokens": 100, "output_tokens": 20}
    usage["input_tokens_details"] = {"cached_tokens": 40, "cache_write_tokens": 50}
    response = {"output": [{"text": TEXT}], "usage": usage, "model": "m", "error": None}
    return [
        {"type": "response.created", "response": {"usage": None, "error": None}},
        {
            "type": "response.incomplete" if reason else "response.completed",
            "response": response | {"incomplete_details": reason and {"reason": reason}},
        },
    ]


def chat(reason):
    usage = {"prompt_tokens": 100, "completion_tokens": 20}
    usage["prompt_tokens_details"] = {"cached_tokens": 40, "cache_write_tokens": 50}
    return [
        {"choices": [{"delta": {"content": TEXT}, "finish_reason": None}], "usage": None},
        {"choices": [], "usage": usage, "model": "m"},
        {"choices": [{"delta": {}, "finish_reason": reason}], "usage": None},
    ]


def gemini(reason):
    usage = {"promptTokenCount": 100, "candidatesTokenCount": 15, "thoughtsTokenCount": 5}
    return [
        {"candidates": [{"content": TEXT}], "usageMetadata": {"promptTokenCount": 102}, "modelVersion": "m"},
        {"candidates": [{"finishReason": reason}], "usageMetadata": usage | {"cachedContentTokenCount": 40}},
    ]


APIS = {
    "anthropic-messages": (messages, ["tool_use", "max_tokens", "refusal"]),
    "openai-responses": (responses, [None, "max_output_tokens", "content_filter"]),
    "openai-chat": (chat, ["stop", "length", "content_filter"]),
    "gemini": (gemini, ["STOP", "MAX_TOKENS", "SAFETY"]),
}


def stream(events, newline="\n"):
    return "".join(f": ping{newline * 2}data: {json.dumps(each)}{newline * 2}" for each in events).encode()


def read(api, body, size=1 << 30):
    reader = ReplyReader(api)
    for start in range(0, len(body), size):
        reader.feed(body[start : start + size])
    reader.finish()
    return reader


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(("size", "newline"), [(37, "\r\n"), (4099, "\n"), (1 << 30, "\n")])
def test_usage_and_ending_are_read_however_the_bytes_arrive(api, size, newline):
    events, reasons = APIS[api]
    tokens = Tokens(input=100, output=20, cache_read=40, cache_write=0 if api == "gemini" else 50)
    for reason, ending in zip(reasons, [Ending.WHOLE, Ending.TRUNCATED, Ending.FILTERED], strict=True):
        reader = read(api, stream(events(reason), newline), size)
        assert (reader.ending, reader.tokens(), reader.model) == (ending, tokens, "m")


@pytest.mark.parametrize("api", APIS)
def test_a_stream_without_its_last_event_has_no_ending_and_one_with_an_error_is_broken(api):
    events, reasons = APIS[api]
    assert read(api, stream(events(reasons[0])[:-1])).ending is None
    assert read(api, stream(events(reasons[0]))[:-10]).ending is None
    reader = read(api, stream([*events(reasons[0])[:-1], {"error": {"message": "oops"}}]))
    assert (reader.ending, reader.error) == (Ending.BROKEN, {"message": "oops"})


def test_a_cut_reply_keeps_the_usage_that_it_had_reported():
    assert read("anthropic-messages", stream(messages("end_turn")[:2])).tokens() == Tokens(100, 1, 40, 50)


def test_a_gateways_own_charge_is_taken_and_zeros_are_no_usage():
    usage = {"prompt_tokens": 3, "cost": 0.25}
    assert read("openai-chat", json.dumps({"usage": usage}, indent=1).encode()).tokens().cost_usd == 0.25
    assert read("openai-chat", stream([{"usage": {"prompt_tokens": 0}}])).tokens() is None


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    "body", [b"", b"<html>", b"[1]", b'{"usage": "\xff', b'data: {"usage": {"input_tokens": NaN}}\n\n']
)
def test_nonsense_is_no_reply(api, body):
    reader = read(api, body)
    assert (reader.ending, reader.tokens()) == (None, None)
