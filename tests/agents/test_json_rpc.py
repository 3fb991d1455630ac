import pytest

from sandlot_server.agents.json_rpc import METHOD_NOT_FOUND, JsonRpcPeer


class Calls:
    def __init__(self, *methods):
        self.sent, self.results, self.errors = [], [], []
        self.peer = JsonRpcPeer(self.sent.append)
        for method in methods:
            self.peer.request(
                method, {}, lambda got, m=method: self.results.append((m, got)), self.errors.append
            )


def test_responses_find_their_requests_in_any_order_and_once():
    calls = Calls("first", "second")
    first, second = (message["id"] for message in calls.sent)
    assert calls.peer.deliver({"id": second, "result": {"n": 2}})
    assert calls.peer.deliver({"id": first, "result": None})
    assert not calls.peer.deliver({"id": first, "result": {}})
    assert calls.results == [("second", {"n": 2}), ("first", {})]


@pytest.mark.parametrize(("error", "given"), [({"code": 1}, {"code": 1}), ("broke", {"message": "broke"})])
def test_an_error_is_always_an_object(error, given):
    calls = Calls("method")
    calls.peer.deliver({"id": calls.sent[0]["id"], "error": error})
    assert (calls.results, calls.errors) == ([], [given])


@pytest.mark.parametrize("request_id", [None, 99, "1", [1], {}])
def test_a_response_to_nothing_is_not_delivered(request_id):
    calls = Calls("method")
    assert not calls.peer.deliver({"id": request_id, "result": {}})
    assert calls.results == []


def test_what_goes_on_the_wire():
    calls = Calls()
    calls.peer.notify("note", {"a": 1})
    calls.peer.respond("x", {"b": 2})
    calls.peer.refuse(7, "odd")
    assert calls.sent == [
        {"jsonrpc": "2.0", "method": "note", "params": {"a": 1}},
        {"jsonrpc": "2.0", "id": "x", "result": {"b": 2}},
        {"jsonrpc": "2.0", "id": 7, "error": {"code": METHOD_NOT_FOUND, "message": "odd is not supported"}},
    ]
