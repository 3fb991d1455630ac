"""The HTTP routes are part of the contract, and `buf breaking` does not see them."""

from pathlib import Path

from google.api.httpbody_pb2 import HttpBody

from tests.support.http import VARIABLE, http_rule, methods

RULES = {name: rule for name, method in methods().items() if (rule := http_rule(method))}


def test_the_routes_are_those_that_were_published():
    """Add a new route to routes.txt. Changing or removing a line there breaks HTTP callers."""
    pinned = Path(__file__).with_name("routes.txt").read_text().splitlines()
    assert {" ".join((name, *rule)).strip() for name, rule in RULES.items()} == set(pinned)


def test_every_route_reaches_its_call(front):
    front.upstream.replies = [HttpBody()]  # no bytes, which is also every other message, empty
    for verb, template, _ in RULES.values():
        front.http.request(verb, VARIABLE.sub("x", template)).raise_for_status()
    assert [call.name for call in front.upstream.calls] == list(RULES)
