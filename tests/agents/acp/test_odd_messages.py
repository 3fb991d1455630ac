"""Well-formed messages with any value in any field: the translators read what they can."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandlot_server.agents import acp, cursor, gemini
from tests.agents.acp.driver import Driver

NAMES = """
content text type kind status title name toolCallId toolCall rawInput rawOutput command locations path oldText
newText entries options optionId cost amount currency used state sessionId messageId configOptions id
requestedSchema properties items enum oneOf const questions todos usage inputTokens stopReason _meta
"""
FIELDS = NAMES.split()
WORDS = ["", "s", "x", "diff", "execute", "edit", "completed", "USD", "idle", "model", "array"]
UPDATES = ["agent_message_chunk", "agent_thought_chunk", "tool_call", "tool_call_update", "plan"]
UPDATES += ["usage_update", "subagent_update", "config_option_update", "notice"]
METHODS = ["session/request_permission", "elicitation/create", "$/cancel_request"]
METHODS += ["cursor/ask_question", "cursor/create_plan", "cursor/update_todos"]

values = st.recursive(
    st.sampled_from([None, True, -1, 3, 2**70, 0.5, *WORDS]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(FIELDS), inner, max_size=6),
    max_leaves=10,
)
tables = st.dictionaries(st.sampled_from(FIELDS), values, max_size=8)


@pytest.mark.parametrize("adapter", [acp.ADAPTER, cursor.ADAPTER, gemini.ADAPTER], ids=lambda a: a.id)
@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(bodies=st.lists(tables, max_size=3), result=tables)
def test_odd_fields_raise_nothing_and_every_request_is_answered(adapter, bodies, result):
    agent = Driver(adapter).in_turn()
    asked = 0
    for body in bodies:
        for kind in UPDATES:
            agent.update(kind, **body)
        for method in METHODS:
            asked += 1
            agent.translator.receive({"id": asked, "method": method, "params": body})
    agent.reply(result | {"stopReason": "cancelled"})
    assert len(agent.all("finish")) == 1
    assert sorted(sent["id"] for sent in agent.sent if "method" not in sent) == list(range(1, asked + 1))
