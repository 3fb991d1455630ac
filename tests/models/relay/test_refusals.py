import email.utils
import json
import time

import pytest

from sandlot import v1 as pb
from sandlot_server.models.endpoint import Endpoint
from sandlot_server.models.relay import refusals

ENDPOINT = Endpoint("office", "gemini", "http://127.0.0.1:9", "key", key_source="the variable OFFICE_KEY")


def refusal(status, headers=None, **error):
    body = json.dumps({"error": {"message": "Their words."} | error})
    return refusals.of_answer(ENDPOINT, status, list((headers or {}).items()), body)


@pytest.mark.parametrize(
    ("status", "error", "kind", "retryable"),
    [
        (503, {}, "PROVIDER", True),
        (529, {}, "PROVIDER", True),
        (404, {}, "PROVIDER", False),
        (429, {"details": [{"quotaId": "RequestsPerMinute"}]}, "RATE_LIMIT", True),
        (429, {"details": [{"quotaId": "RequestsPerDayPerModel"}]}, "RATE_LIMIT", False),
        (429, {"code": "insufficient_quota"}, "RATE_LIMIT", False),
        (400, {"message": "Your credit balance is too low."}, "RATE_LIMIT", False),
        (402, {}, "RATE_LIMIT", False),
        (400, {"message": "API key not valid."}, "AUTH", False),
        (400, {"message": "prompt is too long"}, "CONTEXT_OVERFLOW", False),
    ],
)
def test_only_what_may_pass_is_tried_again(status, error, kind, retryable):
    found = refusal(status, **error)
    assert (pb.TurnError.Kind.Name(found.error.kind), found.error.retryable) == (kind, retryable)
    assert (refusals.pause(found, 1, 120) is not None) == retryable


def test_a_refused_key_is_named_by_its_variable():
    expected = "The endpoint office refused the key from the variable OFFICE_KEY (HTTP 401): Their words."
    assert refusal(401).error.message == expected


def test_the_wait_that_a_provider_asks_for_is_kept_in_any_spelling():
    date = email.utils.formatdate(time.time() + 40.5, usegmt=True)
    for found in (
        refusal(429, {"Retry-After": "40"}),
        refusal(429, {"retry-after-ms": "40000", "retry-after": "1"}),
        refusal(503, {"Retry-After": date}),
        refusal(429, details=[{"retryDelay": "40s"}]),
    ):
        assert refusals.pause(found, 1, 120) == pytest.approx(40, abs=3)
        assert refusals.pause(found, 1, 30) is None
        assert found.error.retry_after.ToSeconds() == pytest.approx(40, abs=3)


@pytest.mark.parametrize("value", ["soon", "-5", "nan", "0", ""])
def test_a_wait_that_makes_no_sense_is_left_out(value):
    found = refusal(503, {"retry-after": value})
    assert not found.error.HasField("retry_after")
    assert 0.3 < refusals.pause(found, 1, 120) <= 0.5


def test_pauses_grow_and_fill_the_whole_time():
    pauses = []
    while (seconds := refusals.pause(refusal(503), len(pauses) + 1, round(120 - sum(pauses), 6))) is not None:
        pauses.append(seconds)
    assert sum(pauses) == pytest.approx(120) and 10 < max(pauses) <= 15 and len(pauses) < 20
