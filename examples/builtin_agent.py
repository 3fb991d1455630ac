"""The builtin agent changes its model between turns, and remembers. Needs no key: the model is scripted."""

import sandlot

with sandlot.embedded() as client:
    session = client.create_session(
        "builtin", endpoint="scripted", permission_policy={"default_action": "ALLOW"}
    )
    print(session.run("WRITE notes.txt one small step\nRUN wc -w notes.txt").result().output_text)
    session.update(model="another-model")  # `endpoint` changes the provider in the same way
    print(session.run("MODEL\nRECALL").result().output_text)
