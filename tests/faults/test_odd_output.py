"""Output that is huge, broken, split oddly, out of order, untimely or of an unknown kind."""

import json

import pytest

from sandlot import v1 as pb
from tests.support.driver import select


def raw(**message):
    return "RAW " + json.dumps({"jsonrpc": "2.0", **message}).replace('"$PROMPT"', "$PROMPT")


def update(kind, session="$SESSION", /, **fields):
    return raw(
        method="session/update", params={"sessionId": session, "update": {"sessionUpdate": kind, **fields}}
    )


def chunk(text):
    return update("agent_message_chunk", content={"type": "text", "text": text})


END = raw(id="$PROMPT", result={"stopReason": "end_turn"})


@pytest.mark.parametrize("via", ["grpc", "http"])
def test_a_default_client_gets_past_a_20_mb_line(server, via):
    session = server.session(via=via)
    result = session.run("BIG 20000000\nRUN true\nSAY after")
    huge, after = result.items("agent_message")
    assert after.agent_message.text == "after"
    assert (
        sum(len(delta.text) for delta in result.all("item_delta") if delta.item_id == huge.id) == 20_000_000
    )
    assert session.content(huge.truncated[0].content_id) == b"x" * 20_000_000


def test_what_cannot_be_understood_is_kept_as_unmapped(server):
    session = server.session(env={"ACP_AGENT": "garbage"})
    session.wait_for("unmapped", lambda banner: banner.text.startswith("Welcome"))
    for line, kept in [
        ("GARBAGE", "this is not JSON"),
        ("GARBAGE binary", "\ufffd\ufffd is not UTF-8"),
        ("RAW [1, 2]", "[1, 2]"),
        ("RAW null", "null"),
        ("RAW {}", "{}"),
        ('RAW {"method": "session/upd', "session/upd"),
        ("RAW " + "[" * 100_000, "[[["),
        (raw(method="never/seen"), "never/seen"),
        (raw(id=999, result={}), "999"),
        (raw(id=[1], error=None), "[1]"),
        (raw(method="session/update", params=7), "7"),
        (update("hologram"), "hologram"),
        (update("agent_message_chunk", content={"type": "smell"}), "smell"),
        (update("agent_message_chunk", "stranger", content={"type": "text", "text": "psst"}), "psst"),
    ]:
        result = session.run(f"SAY a\n{line}\nSAY b")
        assert (result.outcome, result.text) == ("COMPLETED", "ab"), line[:100]
        [unmapped] = result.all("unmapped")
        assert kept in unmapped.text


def test_an_unknown_request_is_refused_so_that_the_agent_goes_on(server):
    assert json.loads(server.session().ask("REQUEST never/seen"))["error"]["code"] == -32601


def test_text_survives_odd_splits_and_odd_characters(server):
    session = server.session()
    assert session.ask("SPLIT é漢🙂") == "é漢🙂"
    assert session.ask(chunk("nul\0 esc\x1b line\u2028 cr\r")) == "nul\0 esc\x1b line\u2028 cr\r"
    assert session.ask(chunk("half \ud83d")) == "half \ufffd"


def test_tool_calls_out_of_order(server):
    def call(kind, call_id, status):
        return update(kind, toolCallId=call_id, title=call_id, status=status)

    script = [
        call("tool_call_update", "never started", "completed"),
        call("tool_call", "ends twice", "pending"),
        call("tool_call", "ends twice", "pending"),
        call("tool_call_update", "ends twice", "failed"),
        call("tool_call_update", "ends twice", "completed"),
        call("tool_call", "never ends", "in_progress"),
    ]
    result = server.session().run("\n".join(script))
    assert [(item.tool_call.title, item.status) for item in result.items("tool_call")] == [
        ("never started", pb.Item.COMPLETED),
        ("ends twice", pb.Item.FAILED),
        ("never ends", pb.Item.CANCELLED),
    ]


def test_output_after_the_end_is_kept_outside_any_turn(server):
    session = server.session()
    failure = raw(id="$PROMPT", error={"code": 500, "message": "too late"})
    result = session.run("\n".join(["SAY early", END, "SAY late", failure, "SAY  and later"]))
    assert (result.outcome, result.text) == ("COMPLETED", "early")
    session.wait_for("unmapped", lambda second_end: "end_turn" in second_end.text)
    assert session.ask("SAY next") == "next"
    outside = [event for event in session.events() if not event.turn_id]
    assert [item.agent_message.text for item in select(outside, "item_completed")] == ["late and later"]


def test_absurd_numbers_do_not_end_the_session(server):
    session = server.session()
    for tokens in (-5, 2**63 - 1, 2**63 - 1, 10**30, 1.5, "many"):
        usage = {"inputTokens": tokens, "outputTokens": tokens}
        cost = update("usage_update", cost={"amount": tokens, "currency": "USD"})
        end = raw(id="$PROMPT", result={"stopReason": "end_turn", "usage": usage})
        assert session.ask(f"SAY hi\n{cost}\n{end}") == "hi"


def test_events_with_many_or_long_parts_are_cut_to_size(server):
    session = server.session(include_raw=True)
    steps = [{"content": f"step {number} " + "s" * 60} for number in range(20_000)]
    [plan] = session.run(update("plan", entries=steps)).items("plan")
    assert 0 < len(plan.plan.steps) < 20_000
    assert len(json.loads(session.content(plan.truncated[0].content_id))) == 20_000

    failed = session.run("FAIL 500 " + "e" * 2_000_000)
    assert failed.outcome == "FAILED PROVIDER"
    died = session.run("RAW " + "g" * 2_000_000 + "\nDIE")
    [garbage] = [event for event in died.events if event.HasField("unmapped")]
    assert session.content(garbage.truncated[0].content_id) == b"g" * 2_000_000
