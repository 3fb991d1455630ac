"""Claude Code hands tasks to Codex and the builtin agent at once. Needs no key: the model is scripted."""

import json
from pathlib import Path

import sandlot

TASKS = [
    {"profile": "coder", "prompt": "WRITE hello.py print('hello')\nSAY The code is written."},
    {"profile": "writer", "prompt": "WRITE README.md Run hello.py.\nSAY The README is written."},
]

with sandlot.embedded(config=Path(__file__).with_suffix(".toml")) as client:
    session = client.create_session(
        "claude", endpoint="scripted", delegation={"profiles": ["coder", "writer"]}
    )
    prompt = f"TOOL mcp__sandlot__delegate {json.dumps({'tasks': TASKS, 'parallel': True})}"
    turn = session.run(prompt, on_permission=lambda request: True).result()  # the children ask here too
    for child in client.sessions(parent_session_id=session.id):
        print(f"{child.agent} used {child.usage.input_tokens} input tokens")
    print(f"together: {turn.usage.input_tokens}; changed: {[change.path for change in turn.file_changes]}")
