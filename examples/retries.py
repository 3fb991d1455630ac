"""One turn that is retried, falls back to another agent, and mends what its check finds.

Needs no key. The scripted model fails twice, then claims to be done, and does the work only when told off.
"""

import sandlot

with sandlot.embedded() as client:
    session = client.create_session(
        agent="codex",
        endpoint="scripted",
        permission_policy={"default_action": "ALLOW"},
        retry_policy={"max_retries": 1, "fallbacks": [{"agent": "claude", "endpoint": "scripted"}]},
    )
    run = session.run(
        "FLAKY 2 429\nSAY Done.\nNEXT\nRUN touch report.txt\nSAY Done now.", check="ls report.txt"
    )
    for event in run:
        if event.notice.HasField("detail"):
            print(event.notice.message)
    print(run.result().output_text)
