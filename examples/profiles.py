"""Uses a profile's template and examples, and teaches it one more. Needs no key: the model is scripted."""

from pathlib import Path

import sandlot

with sandlot.embedded(config=Path(__file__).with_name("profiles.toml")) as client:
    session = client.create_session(profile="reviewer", labels={"team": "payments"})
    prompt = "Review the refund query.\nSAY refund.py:7: the query lacks a limit."
    turn = session.run(prompt, variables={"language": "Python"}).result()
    print(turn.output_text)

    session.mark(turn.id)
    print(f"The profile now has {len(list(client.examples('reviewer')))} examples.")
