"""Gives agents a Python function as a tool. Needs no key: the model is scripted."""

import sys

import sandlot


def stock(part: str) -> int:
    """How many of a part are in stock."""
    return {"bolt": 120, "nut": 75}[part]


with sandlot.embedded() as client:
    for agent in sys.argv[1:] or ["claude", "codex", "builtin"]:
        session = client.create_session(agent, endpoint="scripted", tools=[stock])
        for part in ("bolt", "sprocket"):  # the second raises, and the model is told so
            turn = session.run(f'TOOL mcp__sandlot__stock {{"part": "{part}"}}').result()
            print(f"{agent}: {turn.output_text}")
